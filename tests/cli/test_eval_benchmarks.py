"""RULER's and LongBench's rows in `jaxllm eval`. The scores are worked out in the comments."""

import json
import re
import sys

import pytest

import jaxllm
from jaxllm.evaluation import quality
from jaxllm.evaluation.question_files import read_questions
from jaxllm.evaluation.questions import is_full

RULER = {"index": 0, "input": "Text. Codes?", "outputs": ["12", "Ab", "56"], "length": 140}
CLASSES = ["City", "Other", "location", "Other location"]


def longbench(dataset, answers=("Paragraph 7",), **changes):
    row = {"input": "Who {0}?", "context": "A {text}.", "answers": answers, "length": 5}
    return row | {"dataset": dataset, "language": "en", "all_classes": None, "_id": "f0"} | changes


@pytest.fixture
def write(tmp_path):
    def write(*rows, name="in.jsonl"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text("\n".join(map(json.dumps, rows)))
        return path

    return write


@pytest.mark.parametrize(
    ("name", "fields", "task", "tokens", "score"),
    [
        ("niah_multivalue/validation.jsonl", {}, "niah_multivalue", 128, 2 / 3),
        ("qa_1/validation.jsonl", {}, "qa_1", 32, 1),
        ("qa_1/vt.jsonl", {}, "vt", 30, 2 / 3),
        ("fwe_4096.jsonl", {}, "fwe_4096", 50, 2 / 3),
        ("qa_2.jsonl", {"task": "cwe"}, "cwe", 120, 2 / 3),
    ],
)
def test_ruler(write, name, fields, task, tokens, score):
    rows = RULER | fields, RULER | fields | {"answer_prefix": " They are: "}
    older, newer = read_questions(write(*rows, name=name))
    assert (older.prompt, newer.prompt) == ("Text. Codes?", "Text. Codes? They are: ")
    assert (newer.task, newer.max_new_tokens, newer.chat) == (task, tokens, False)
    assert newer.score("aB and 123") == pytest.approx(score) and newer.score("5 6") == 0
    assert is_full(newer.score("aB and 123")) == (score == 1)


@pytest.mark.parametrize(
    ("dataset", "answers", "reply", "score"),
    [
        # Two words are shared, of three and of two: 2 * 2 / (3 + 2).
        ("hotpotqa", ["Rome", "the Eiffel Tower"], "An EIFFEL tower, Paris.", 0.8),
        ("qasper", ["no no yes"], "no no no", 2 / 3),
        ("musique", ["the"], "", 0),
        ("narrativeqa", ["Paris"], "\nParis\nin France", 0.5),
        ("triviaqa", ["Paris"], "\nParis\nin France", 1),
        ("trec", ["City"], "City or Other\nlocation", 0.5),
        ("trec", ["City"], "city", 0),
        # Other is dropped as a part of the answer, and location, which follows it, is not.
        ("trec", ["Other location"], "Other location", 0.5),
        ("passage_count", ["7"], "7, not 17 or 8", 1 / 3),
        ("passage_retrieval_en", ["Paragraph 12"], "Paragraph 12 or 1", 0.5),
        ("passage_retrieval_zh", ["段落3"], "段落3", 1),
        # Six characters match, of 7 and of 9: 2 * 6 / 16.
        ("lcc", ["  x = f(a"], "\n```\n# set x\nx = f(b\nx = f(a", 0.75),
        ("repobench-p", ["abc"], "abd", 0.67),
        ("lcc", ["abc"], "// abc", 0),
        # The longest common subsequence has three words, of four and of five: 2 * 3 / 9.
        ("gov_report", ["we saw one red fox"], "we saw fox red", 2 / 3),
        ("samsum", ["we met"], "we met\nDialogue: more", 1),
        ("qmsum", ["we met"], "...", 0),
        # The words are 我, 爱, 北京 and 北京: 2 * 1 / (3 + 1).
        ("multifieldqa_zh", ["北京"], "我爱北京。", 0.5),
        ("dureader", ["北京"], "我爱北京", 0.5),
    ],
)
def test_longbench_metrics(write, dataset, answers, reply, score):
    if dataset in ("gov_report", "samsum", "qmsum", "dureader"):
        pytest.importorskip("rouge")
    if dataset in ("multifieldqa_zh", "dureader"):
        pytest.importorskip("jieba")
    (question,) = read_questions(write(longbench(dataset, answers, all_classes=CLASSES)))
    assert question.score(reply) == pytest.approx(score)
    assert is_full(question.score(reply)) == (score == 1)


def test_longbench_prompts(write):
    rows = longbench("lcc", input=""), longbench("multifieldqa_en")
    code, asked = read_questions(write(*rows))
    assert code.prompt == "Please complete the code given below. \nA {text}.Next line of code:\n"
    assert asked.prompt.endswith("Question: Who {0}?\nAnswer:")
    assert [(q.max_new_tokens, q.chat) for q in (code, asked)] == [(64, False), (64, True)]


def test_longbench_e_is_scored_by_length(write):
    found = read_questions(write(*(longbench("qasper_e", length=n) for n in (3999, 4000, 8000))))
    assert [q.task for q in found] == ["qasper_e 0-4k", "qasper_e 4-8k", "qasper_e 8k+"]


def test_a_row_with_a_prompt_is_no_benchmarks(write):
    (question,) = read_questions(write(longbench("lcc") | RULER | {"prompt": "Mine"}))
    assert (question.prompt, question.score("12 ab")) == ("Mine", 0)


def test_the_chat_template_is_for_models_that_have_one(write, params):
    questions = read_questions(write(longbench("multifieldqa_en", context="a" * 99)))
    size = 1 + len(questions[0].prompt)
    files = params.tokenizer.files | {"tokenizer_config.json": b"{}"}
    base = params.replace(tokenizer=type(params.tokenizer)(files))
    for model, tokens in ((base, size), (params, size + len("[user][assistant]"))):
        with pytest.raises(ValueError, match=f"line 1 has {tokens} tokens"):
            quality.Examination(model, questions, {}, {})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (RULER, "no task is named 'in' or"),
        (RULER | {"task": "vt", "input": 7}, "input must be a string"),
        (RULER | {"task": "vt", "outputs": []}, "outputs must list"),
        (longbench("squad"), "no metric for the dataset 'squad'"),
        (longbench("hotpotqa", input=None), "the row has no input"),
        (longbench("hotpotqa", context=None), "the row has no context"),
        ({"task": "vt", "outputs": ["a"], "answer_prefix": "b"}, "the row has no input"),
        (longbench("hotpotqa", []), "answers must list"),
        (longbench("trec"), "all_classes must list"),
        (longbench("passage_retrieval_en", ["7"]), "must be like 'Paragraph 7'"),
        (longbench("lcc_e", length="long"), "length must be a number"),
        (longbench("gov_report"), "needs rouge: install jaxllm with its longbench extra"),
        (longbench("multifieldqa_zh"), "needs jieba"),
        ({"context": "a", "question": "b", "choice_A": "c", "answer": "A"}, "LongBench v2"),
        (longbench("lcc", context="a" * 150), "has 209 tokens and max_new_tokens is 64"),
    ],
)
def test_refusals(cli, folder, write, monkeypatch, row, message):
    for library in ("rouge", "jieba"):
        monkeypatch.setitem(sys.modules, library, None)
    result = cli("eval", folder, "--input", write(longbench("lcc"), row), "-q")
    assert (result.status, result.out) == (2, "")
    assert "in.jsonl, line 2" in result.err and message in result.err


@pytest.mark.slow
def test_a_file_of_rulers(cli, folder, params, write, tmp_path):
    prompts = ["a" * 40 + " Answer:", "b" * 140 + " Answer:"]
    short, long = (done.text for done in jaxllm.generate(params, prompts, max_new_tokens=30))
    first, second = (max(re.findall("[!-~]+", text), key=len) for text in (short, long))
    rows = [
        {"input": "a" * 40, "answer_prefix": " Answer:", "outputs": [first]},
        {"input": "b" * 140, "answer_prefix": " Answer:", "outputs": [second, "never said"]},
    ]
    source, out = write(*rows, name="vt/validation.jsonl"), tmp_path / "o.json"
    result = cli("eval", folder, "--input", source, "--policy", "dense", "-o", out, "-q")
    assert re.search(r"vt +\| 256 +\| dense +\| 1/2 .* string_match_all \| 75.00", result.out)
    report = json.loads(out.read_text())
    assert [(a["text"], a["score"]) for a in report["answers"]] == [(short, 1), (long, 0.5)]
    (summary,) = report["summaries"]
    assert summary["score_low"] < summary["score"] == 0.75 < summary["score_high"]
