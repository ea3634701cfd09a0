"""Generated long-context tasks, in the manner of RULER: facts hidden in filler."""

import bisect
import random
import string
from collections.abc import Callable
from typing import NamedTuple

from jaxllm.evaluation.questions import Question
from jaxllm.text.tokenizer import Tokenizer

FACTS = 4  # in each task but the single needle
PLACES = ("harbour", "library", "orchard", "bakery", "museum", "stable", "theatre", "laundry")
SUBJECTS = ("The river", "A cold wind", "The old road", "A thin mist", "The footpath", "Smoke")
VERBS = ("runs past", "winds around", "passes behind", "reaches", "drifts towards", "crosses")
OBJECTS = (
    "the hills",
    "a quiet field",
    "the pine woods",
    "a small farm",
    "the valley",
    "the marsh",
)


class Puzzle(NamedTuple):
    facts: list[str]  # the first stands at the question's depth
    question: str
    lead: str  # how the reply begins
    answers: list[str]
    ordered: bool = False  # whether each fact builds on the one before


def _codes(rng: random.Random, places: list[str]) -> tuple[list[str], list[str]]:
    codes = [str(code) for code in rng.sample(range(10000, 100000), len(places))]
    pairs = zip(places, codes, strict=True)
    return [f"The secret code for the {place} is {code}." for place, code in pairs], codes


def _keys(rng: random.Random, count: int = FACTS) -> Puzzle:
    places = rng.sample(PLACES, count)
    facts, codes = _codes(rng, places)
    asked = f"secret code for the {places[0]}"
    return Puzzle(facts, f"What is the {asked}?", f"The {asked} is", codes[:1])


def _values(rng: random.Random) -> Puzzle:
    place = rng.choice(PLACES)
    facts, codes = _codes(rng, [place] * FACTS)
    asked = f"{FACTS} secret codes for the {place}"
    return Puzzle(facts, f"What are all {asked}?", f"The {asked} are", codes)


def _variables(rng: random.Random) -> Puzzle:
    names = ["".join(rng.sample(string.ascii_uppercase, 4)) for _ in range(FACTS)]
    value = str(rng.randrange(10000, 100000))
    facts = [f"Let {name} = {old}." for name, old in zip(names, [value, *names], strict=False)]
    asked = f"{FACTS} variables that equal {value}"
    return Puzzle(facts, f"Name all {asked}.", f"The {asked} are", names, ordered=True)


TASKS: dict[str, Callable[[random.Random], Puzzle]] = {
    "needle": lambda rng: _keys(rng, 1),
    "keys": _keys,
    "values": _values,
    "variables": _variables,
}


def questions(
    tokenizer: Tokenizer, task: str, length: int, depths: int, seed: int
) -> list[Question]:
    """One for each of `depths` evenly spread depths, with as much filler as `length` allows."""
    spread = [index / (depths - 1) for index in range(depths)] if depths > 1 else [0.5]
    return [_question(tokenizer, task, length, depth, seed) for depth in spread]


def _question(tokenizer: Tokenizer, task: str, length: int, depth: float, seed: int) -> Question:
    rng = random.Random(f"{task} {length} {depth} {seed}")
    puzzle = TASKS[task](rng)
    others = [rng.uniform(depth if puzzle.ordered else 0, 1) for _ in puzzle.facts[1:]]
    depths = [depth, *(sorted(others) if puzzle.ordered else others)]
    placed = sorted(zip(depths, puzzle.facts, strict=True), key=lambda pair: pair[0])
    filler = [
        " ".join(map(rng.choice, (SUBJECTS, VERBS, OBJECTS))) + "." for _ in range(length // 4)
    ]

    def tokens(count: int, question: str = puzzle.question) -> list[int]:
        sentences = filler[:count]
        for where, fact in reversed(placed):
            sentences.insert(round(where * count), fact)
        text = f"Read the text and remember its facts.\n\n{' '.join(sentences)}\n\n{question}"
        if tokenizer.chat_template is None:
            return tokenizer.encode(f"{text}\n{puzzle.lead}")
        chat = tokenizer.render_chat([{"role": "user", "content": text}])
        return tokenizer.encode(chat + puzzle.lead, add_special_tokens=False)

    count = bisect.bisect_right(range(len(filler) + 1), length, key=lambda n: len(tokens(n))) - 1
    if count < 0:
        raise ValueError(f"a length of {length} is too short: {task} takes {len(tokens(0))} tokens")
    name = f"the {task} question of {length} tokens"
    return Question(
        name, task, tokens(count), puzzle.answers, length, depth, context=tokens(count, "")
    )
