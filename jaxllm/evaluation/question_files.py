"""Files of questions: a user's own, RULER's and LongBench's."""

from pathlib import Path
from typing import Any

from jaxllm import arguments
from jaxllm.evaluation import longbench, ruler
from jaxllm.evaluation.questions import Question, answers_of
from jaxllm.prompt_files import other_formats, rows
from jaxllm.prompt_files.fields import named
from jaxllm.prompt_files.records import read_records, uncompressed

HALVES = ("input_context", "input_query")
FIELDS = (*rows.PROMPT_FIELDS, *HALVES, "outputs", "task", "depth")


def read_questions(path: Path, encoding: str | None = None) -> list[Question]:
    """The first bad row stops it, since a figure over the other rows would mislead."""
    questions = []
    for record in read_records(path, FIELDS, encoding, plain_text=False):
        name = f"{path}, line {record.line}"
        try:
            if record.error:
                raise ValueError(record.error)
            questions.append(_question(name, uncompressed(path), record.fields))
        except (arguments.WrongType, ValueError) as error:
            raise ValueError(f"{name}: {error}") from None
    if not questions:
        raise ValueError(f"{path} holds no rows")
    return questions


def _question(name: str, path: Path, fields: dict[str, Any]) -> Question:
    """A row with a prompt of ours is never a benchmark's, whatever other fields it has."""
    if not fields.keys() & {*rows.PROMPT_FIELDS, *HALVES}:
        theirs = named(fields.items(), (*longbench.FIELDS, *ruler.FIELDS))
        if longbench.recognises(theirs):
            return longbench.question(name, path, theirs)
        if ruler.recognises(theirs):
            return ruler.question(name, path, theirs)
    halves = [fields.get(half) for half in HALVES]
    if halves != [None, None]:
        if "prompt" in fields or not all(isinstance(half, str) for half in halves):
            raise ValueError("input_context and input_query are two strings, in place of prompt")
        fields["prompt"] = "".join(map(str, halves))
    answers = [answer.strip() for answer in answers_of(fields, "outputs")]
    if (depth := fields.get("depth")) is not None:
        depth = arguments.number("depth", depth, zero=True, most=1)
    task = str(fields.get("task", path.stem)).strip()
    other_formats.explain_training_chat(prompt := rows.prompt_of(fields))
    return Question(name, task, prompt, answers, depth=depth, context=halves[0])
