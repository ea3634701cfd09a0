"""The rows that RULER generates, and its two metrics: https://github.com/NVIDIA/RULER"""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxllm import arguments
from jaxllm.evaluation.questions import Metric, Question, answers_of, text_of

FIELDS = ("input", "outputs", "answer_prefix", "task")


def _found(reply: str, answers: Sequence[str]) -> list[float]:
    reply = re.sub("[\x00-\x1f]", "\n", reply).strip().lower()
    return [float(answer.lower() in reply) for answer in answers]


MATCH_ALL = Metric("string_match_all", lambda *pair: statistics.fmean(_found(*pair)))
MATCH_PART = Metric("string_match_part", lambda *pair: max(_found(*pair)))
# By how a task's name begins: its metric, the tokens of a reply, and how its question begins.
TASKS = {
    "niah": (MATCH_ALL, 128, "What "),
    "vt": (MATCH_ALL, 30, "Question:"),
    "cwe": (MATCH_ALL, 120, "Question:"),
    "fwe": (MATCH_ALL, 50, "Question:"),
    "qa": (MATCH_PART, 32, "Answer the question based on"),
}


def recognises(fields: dict[str, Any]) -> bool:
    return len(fields.keys() & {"input", "outputs", "answer_prefix"}) >= 2


def question(name: str, path: Path, fields: dict[str, Any]) -> Question:
    """RULER has already put the model's chat template into `input`.

    Its rows do not name their task. It writes them to TASK/validation.jsonl.
    """
    named = "task" in fields
    names = [text_of(fields, "task").strip()] if named else [path.stem, path.absolute().parent.name]
    for task in names:
        if kind := TASKS.get(re.split("[^a-z]", task.lower())[0]):
            break
    else:
        raise ValueError(
            "a row with input and outputs is RULER's, whose metric depends on the task, but no "
            f"task is named {' or '.join(map(arguments.brief, names))}. Give the task's name, such "
            "as niah_single_1, vt, cwe, fwe or qa_1, in a task field or else to the file or its "
            "folder. For a question of your own, rename input to prompt"
        )
    prompt = text_of(fields, "input") + text_of(fields, "answer_prefix", "")
    answers = answers_of(fields, "outputs")
    metric, new_tokens, opening = kind
    context = text_of(fields, "input").rpartition(opening)[0] or None
    return Question(
        name, task, prompt, answers, metric=metric, max_new_tokens=new_tokens, context=context
    )
