"""Puts questions to a model, and sums up the answers."""

import dataclasses
import itertools
import math
import operator
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxllm.engine.engine import Engine
from jaxllm.engine.limits import power_of_two
from jaxllm.engine.new_requests import requests_of
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.sizing import choose_limits
from jaxllm.evaluation.questions import CONTAINS_ALL, Question, is_full
from jaxllm.evaluation.sizes import fixed_sizes
from jaxllm.models.params import Params
from jaxllm.submission import Submission

NEW_TOKENS = 40
Z = statistics.NormalDist().inv_cdf(0.975)


@dataclasses.dataclass(frozen=True)
class Answer:
    """One reply under one policy.

    Attributes:
        length: The question's own or, for one from a file, its tokens up to a power of two. A
            benchmark scores a task as a whole, so its questions all take that of the longest.
        correct: Whether its score is 1.
        kv_bytes: The most that its pages took while it decoded, with their summaries.
        decode_seconds: The median step. Both are None if it ended before any was measured.
    """

    policy: str
    task: str
    length: int
    depth: float | None
    prompt_tokens: int
    expected: Sequence[str]
    text: str
    correct: bool
    kv_bytes: int | None
    decode_seconds: float | None
    metric: str
    score: float


@dataclasses.dataclass(frozen=True)
class Summary:
    """The answers of one task, length and policy.

    Attributes:
        low: With `high`, the accuracy's 95% Wilson interval.
        kv_bytes: The median, as is `decode_seconds`.
        score: The mean, whose 95% interval is from `score_low` to `score_high`.
    """

    task: str
    length: int
    policy: str
    questions: int
    correct: int
    accuracy: float
    low: float
    high: float
    kv_bytes: float | None
    decode_seconds: float | None
    metric: str
    score: float
    score_low: float
    score_high: float


class Examination:
    """One policy's run. Making it checks every question, and allocates nothing."""

    def __init__(
        self,
        params: Params,
        questions: Sequence[Question],
        sampling: Mapping[str, Any],
        options: Mapping[str, Any],
        hide_question: bool = False,
    ) -> None:
        """With `hide_question`, a policy evicts from each context before it sees what is asked."""
        self._params = params
        self._options = {"prefix_cache": False, "max_batch_size": 1, **options}
        chosen = EngineOptions(**self._options).for_target(params)
        longest = chosen.max_seq_len or params.config.context_length
        work = [_submission(params, question, sampling, longest) for question in questions]
        if hide_question:
            for question, item in zip(questions, work, strict=True):
                cut_len = _context_len(question, item)
                if chosen.sparse and chosen.sparse.prompt_budget:
                    item.sampling = dataclasses.replace(item.sampling, evict_at=cut_len)
        limits = choose_limits(params, chosen, [item.lengths[0] for item in work])
        for item in work:
            requests_of(item, limits)
        self._work = list(zip(questions, work, strict=True))
        self._longest: dict[str, int] = {}
        for question, item in self._work:
            self._longest[question.task] = max(
                self._longest.get(question.task, 0), len(item.tokens)
            )
        self.longest_prompt = max(item.sampling.evict_at or len(item.tokens) for item in work)
        self._options |= fixed_sizes(chosen, limits)
        self.cache_spec = chosen.cache_specs(params)[0].resolve(limits.page_size, chosen.backend)
        self._page_bytes = limits.page_size * self.cache_spec.bytes_per_slot

    def answers(self, policy: str) -> Iterator[Answer]:
        """One question at a time, so that each has its own memory and time."""
        engine = Engine(self._params, **self._options)
        for question, item in self._work:
            yield self._answer(policy, question, item, *self._alone(engine, item))

    def answers_in_batches(self, policy: str) -> list[Answer]:
        """Up to `max_batch_size` questions at a time, which is faster and measures no time.

        Every answer gets the `kv_bytes` of the longest prompt, run alone to the token limit.
        """
        engine = Engine(self._params, **self._options)
        items = [item for _, item in self._work]
        longest = max(items, key=lambda item: len(item.tokens))
        _, kv_bytes, _ = self._alone(engine, longest, ignore_eos=True)
        done = engine.generate([i.tokens for i in items], sampling=[i.sampling for i in items])
        return [
            self._answer(policy, question, item, completion.text, kv_bytes, None)
            for (question, item), completion in zip(self._work, done, strict=True)
        ]

    def _alone(
        self, engine: Engine, item: Submission, **changes: Any
    ) -> tuple[str, int | None, float | None]:
        """The reply, its KV bytes and its seconds a step."""
        engine.add(item.tokens, sampling=dataclasses.replace(item.sampling, **changes))
        text, times, pages = "", [], []
        while engine.busy:
            for update in engine.step():
                text += update.text
                times.append(time.perf_counter())
                pages.append(engine.stats.pages_in_use)
        # The last token launches no further step, so it comes early and holds no pages.
        steps = [after - before for before, after in itertools.pairwise(times[:-1])]
        return text, max(pages) * self._page_bytes or None, _median(steps)

    def _answer(
        self,
        policy: str,
        question: Question,
        item: Submission,
        text: str,
        kv_bytes: int | None,
        decode_seconds: float | None,
    ) -> Answer:
        ours, score = question.metric == CONTAINS_ALL, question.score(text)
        tokens = len(item.tokens) if ours else self._longest[question.task]
        return Answer(
            policy=policy,
            task=question.task,
            length=question.length or power_of_two(tokens),
            depth=question.depth,
            prompt_tokens=len(item.tokens),
            expected=question.answers,
            text=text,
            correct=is_full(score),
            kv_bytes=kv_bytes,
            decode_seconds=decode_seconds,
            metric=question.metric.name,
            score=score,
        )


def _submission(
    params: Params, question: Question, sampling: Mapping[str, Any], longest: int
) -> Submission:
    prompt = question.prompt
    if question.chat and params.tokenizer and params.tokenizer.chat_template:
        prompt = [{"role": "user", "content": prompt}]
    defaults = {"temperature": 0, "max_new_tokens": question.max_new_tokens or NEW_TOKENS}
    return Submission(params, prompt, None, {**defaults, **sampling}, longest, question.name)


def _context_len(question: Question, whole: Submission) -> int:
    """The tokens with which the prompt begins whatever is asked."""
    if not question.context:
        raise ValueError(
            f"{question.name}: to hide the question, give input_context and input_query in place "
            "of the prompt"
        )
    alone = dataclasses.replace(question, prompt=question.context)
    tokens = _submission(whole.params, alone, {}, 2**31).tokens
    alike = itertools.takewhile(bool, map(operator.eq, tokens, whole.tokens))
    return max(sum(alike), 1)


def summarise(answers: Sequence[Answer]) -> list[Summary]:
    """One for each task, length and policy. Scores under different metrics are never averaged."""
    groups: dict[tuple[str, int, str, str], list[Answer]] = {}
    for a in answers:
        groups.setdefault((a.task, a.length, a.policy, a.metric), []).append(a)
    tasks = [answer.task for answer in answers]
    ordered = sorted(groups, key=lambda key: (tasks.index(key[0]), key[1]))
    return [_summary(groups[key]) for key in ordered]


def _summary(group: Sequence[Answer]) -> Summary:
    first, count, correct = group[0], len(group), sum(answer.correct for answer in group)
    scores = [answer.score for answer in group]
    (low, high), (score_low, score_high) = wilson(correct, count), interval(scores)
    return Summary(
        task=first.task,
        length=first.length,
        policy=first.policy,
        questions=count,
        correct=correct,
        accuracy=correct / count,
        low=low,
        high=high,
        kv_bytes=_median(answer.kv_bytes for answer in group),
        decode_seconds=_median(answer.decode_seconds for answer in group),
        metric=first.metric,
        score=statistics.fmean(scores),
        score_low=score_low,
        score_high=score_high,
    )


def wilson(correct: int, count: int) -> tuple[float, float]:
    centre = (correct + Z**2 / 2) / (count + Z**2)
    reach = Z * math.sqrt(correct * (count - correct) / count + Z**2 / 4) / (count + Z**2)
    return max(centre - reach, 0), min(centre + reach, 1)


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean of scores from 0 to 1, after Agresti and Coull.

    Two 0s and two 1s are added, or a few scores that are alike would give too narrow an interval.
    """
    padded = [*scores, 0, 0, 1, 1]
    centre, reach = statistics.fmean(padded), Z * statistics.pstdev(padded) / len(padded) ** 0.5
    return max(centre - reach, 0), min(centre + reach, 1)


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
