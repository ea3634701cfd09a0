"""LongBench's rows, prompts and metrics: https://github.com/THUDM/LongBench

The metrics keep the benchmark's oddities, or their scores would not be comparable with its own.
"""

import collections
import difflib
import functools
import importlib
import json
import logging
import re
import string
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxllm import arguments
from jaxllm.evaluation.questions import Metric, Question, answers_of, text_of

FIELDS = ("input", "context", "answers", "dataset", "all_classes", "length", "choice_a")
DATASETS = {  # by their metric
    "qa_f1": (
        "narrativeqa",
        "qasper",
        "multifieldqa_en",
        "hotpotqa",
        "2wikimqa",
        "musique",
        "triviaqa",
    ),
    "qa_f1_zh": ("multifieldqa_zh",),
    "rouge_l": ("gov_report", "qmsum", "multi_news", "samsum"),
    "rouge_l_zh": ("dureader", "vcsum"),
    "classification": ("trec", "lsht"),
    "retrieval": ("passage_retrieval_en",),
    "retrieval_zh": ("passage_retrieval_zh",),
    "count": ("passage_count",),
    "code_sim": ("lcc", "repobench-p"),
}
METRIC_OF = {dataset: metric for metric, datasets in DATASETS.items() for dataset in datasets}
FEW_SHOT = ("trec", "triviaqa", "samsum", "lsht")  # only a reply's first line counts
WITHOUT_CHAT = (*FEW_SHOT, *DATASETS["code_sim"])


def recognises(fields: dict[str, Any]) -> bool:
    """Two of its fields suffice, so that a row which lacks another is told so."""
    return len(fields.keys() & {"context", "answers", "dataset", "choice_a"}) >= 2


def question(name: str, path: Path, fields: dict[str, Any]) -> Question:
    if "choice_a" in fields:
        raise ValueError("LongBench v2 is not supported, only LongBench and LongBench-E")
    task = text_of(fields, "dataset", path.stem).strip().lower()
    dataset = task.removesuffix("_e")
    if dataset not in METRIC_OF:
        raise ValueError(
            f"there is no metric for the dataset {arguments.brief(task)}; LongBench's datasets "
            f"are {', '.join(METRIC_OF)}"
        )
    if task != dataset:  # LongBench-E has a score for each of three ranges of length
        words = arguments.number("length", fields.get("length"), zero=True)
        task += " 0-4k" if words < 4000 else " 4-8k" if words < 8000 else " 8k+"
    settings = _published()["datasets"][dataset]
    template = settings["prompt"]
    parts = {n: text_of(fields, n) for n in ("context", "input") if f"{{{n}}}" in template}
    answers, metric = answers_of(fields, "answers", blank=True), _metric(dataset, fields)
    metric.score("", answers)  # a missing library or a bad answer fails now, not after a reply
    return Question(
        name,
        task,
        template.format(**parts),
        answers,
        metric=metric,
        max_new_tokens=settings["max_new_tokens"],
        chat=dataset not in WITHOUT_CHAT,
        context="".join(template.partition("{context}")[:2]).format(**parts),
    )


def _metric(dataset: str, fields: dict[str, Any]) -> Metric:
    """A reply gets its best score against any one of the answers."""
    name = METRIC_OF[dataset]
    compare = COMPARISONS[name]
    if name == "classification":
        classes = fields.get("all_classes")
        if not (isinstance(classes, list) and classes and all(type(c) is str for c in classes)):
            raise ValueError(
                f"all_classes must list the classes of {dataset}, not {arguments.brief(classes)}"
            )
        compare = functools.partial(compare, classes=classes)

    def score(reply: str, answers: Sequence[str]) -> float:
        if dataset in FEW_SHOT:
            reply = _lines(reply)[0]
        return max(compare(reply, answer) for answer in answers)

    return Metric(name, score)


def _f1(reply: str, answer: str, words: Callable[[str], list[str]]) -> float:
    given, wanted = (collections.Counter(words(text)) for text in (reply, answer))
    shared = (given & wanted).total()
    return 2 * shared / (given.total() + wanted.total()) if shared else 0.0


def _english_words(text: str) -> list[str]:
    """In lower case, without punctuation or articles."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:an?|the)\b", " ", bare).split()


def _chinese_words(text: str) -> list[str]:
    marks = str.maketrans("", "", string.punctuation + _published()["chinese_punctuation"])
    words = ("".join(word.lower().translate(marks).split()) for word in _segments(text))
    return list(filter(None, words))


def _segments(text: str) -> list[str]:
    jieba = _library("jieba")
    jieba.setLogLevel(logging.WARNING)
    return jieba.lcut(text)


def _rouge_l(reply: str, answer: str) -> float:
    scorer = _library("rouge").Rouge(metrics=["rouge-l"])
    try:
        return scorer.get_scores(reply, answer)[0]["rouge-l"]["f"]
    except (ValueError, RecursionError):  # no sentence, or a huge one: 0 in LongBench too
        return 0.0


def _rouge_l_zh(reply: str, answer: str) -> float:
    return _rouge_l(" ".join(_segments(reply)), " ".join(_segments(answer)))


def _classification(reply: str, answer: str, classes: Sequence[str]) -> float:
    """One over the number of classes that the reply names, if the answer is among them.

    A class that is only a part of the answer's name does not count. But LongBench removes those
    from a list while it loops over it, so the class after a removed one always counts.
    """
    named = [name for name in classes if name in reply]
    count, removed = len(named), False
    for name in named:
        removed = not removed and name != answer and name in answer
        count -= removed
    return 1 / count if answer in named else 0.0


def _count(reply: str, answer: str) -> float:
    """The fraction of the reply's numbers that are the answer."""
    numbers = re.findall(r"\d+", reply)
    return numbers.count(answer) / len(numbers) if numbers else 0.0


def _retrieval(reply: str, answer: str, label: str) -> float:
    if not (number := re.search(rf"{label}(\d+)", answer)):
        raise ValueError(f"an answer must be like '{label}7', not {arguments.brief(answer)}")
    return _count(reply, number[1])


def _code_similarity(reply: str, answer: str) -> float:
    """Of the first line that has no comment or backtick, in whole percent.

    LongBench calls fuzzywuzzy, which with the benchmark's requirements is this call of difflib.
    """
    line = next((line for line in _lines(reply) if not re.search("[`#]|//", line)), "")
    return round(100 * difflib.SequenceMatcher(None, line, answer).ratio()) / 100


def _lines(reply: str) -> list[str]:
    return reply.lstrip("\n").split("\n")


COMPARISONS: dict[str, Callable[..., float]] = {
    "qa_f1": functools.partial(_f1, words=_english_words),
    "qa_f1_zh": functools.partial(_f1, words=_chinese_words),
    "rouge_l": _rouge_l,
    "rouge_l_zh": _rouge_l_zh,
    "classification": _classification,
    "retrieval": functools.partial(_retrieval, label="Paragraph "),
    "retrieval_zh": functools.partial(_retrieval, label="段落"),
    "count": _count,
    "code_sim": _code_similarity,
}


@functools.cache
def _published() -> dict[str, Any]:
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())


def _library(name: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # jieba predates today's Python
            return importlib.import_module(name)
    except ImportError:
        raise ValueError(
            f"this dataset's metric needs {name}: install jaxllm with its longbench extra"
        ) from None
