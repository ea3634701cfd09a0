"""`jaxllm eval`, and the questions that it asks."""

import errno
import json
import re

import pytest

import jaxllm
from benchmarks import sparse_accuracy
from jaxllm.entrypoints.cli import evaluate
from jaxllm.entrypoints.cli.policies import parse_policy
from jaxllm.evaluation import quality, tasks
from jaxllm.evaluation.question_files import read_questions
from jaxllm.evaluation.questions import Question, is_full
from tests import models

SNAP = "snapkv:prompt_budget=40,window-size=8"


@pytest.mark.parametrize("task", tasks.TASKS)
def test_generated_questions_hold_their_answers_at_their_depth(params, task):
    first, middle, last = tasks.questions(params.tokenizer, task, 3000, 3, seed=0)
    assert [first, middle, last] == tasks.questions(params.tokenizer, task, 3000, 3, seed=0)
    for question in (first, middle, last):
        text = params.tokenizer.decode(question.prompt)
        assert 2950 < len(question.prompt) <= 3000
        assert abs(text.index(question.answers[0]) / len(text) - question.depth) < 0.12
        _, body, asked = text.split("\n\n")
        assert is_full(question.score(body)) and not any(a in asked for a in question.answers)
        if task == "variables":
            chain = re.findall(r"Let (\w+) = (\w+)", body)
            assert [old for _, old in chain[1:]] == question.answers[:-1]


def test_wilson_intervals():
    assert quality.wilson(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert quality.wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_the_interval_of_fractional_scores():
    # With 0, 0, 1 and 1, the mean is 0.5 and the squared deviations sum to 1.2: 1.96 √1.2 / 8.
    assert quality.interval([0.2, 0.4, 0.6, 0.8]) == pytest.approx((0.2316, 0.7684), abs=1e-4)
    assert quality.interval([1.0] * 6) == pytest.approx((0.8 - 1.96 * 1.6**0.5 / 10, 1), abs=1e-4)


@pytest.mark.filterwarnings("error")
def test_the_chosen_settings_suit_their_budgets():
    names, budgets = sparse_accuracy.POLICIES, (128, 256, 512, 1024, 4096)
    measured = [sparse_accuracy.spelled(name, budget) for name in names for budget in budgets]
    for text in (*evaluate.POLICIES, *measured):
        parse_policy(text)


def test_policies_by_name(tmp_path):
    assert parse_policy("Dense") is None
    found = parse_policy("RocketKV: prompt_budget=None, topk=16,kt_cache_dtype=fp8")
    assert found == jaxllm.RocketKV(prompt_budget=None, topk=16, kt_cache_dtype="fp8")
    (tmp_path / "mine.py").write_text("import jaxllm\nbest = jaxllm.SnapKV()")
    assert parse_policy(f"{tmp_path}/mine.py:best") == jaxllm.SnapKV()


@pytest.mark.slow
def test_a_file_of_questions(cli, folder, params, tmp_path):
    (prompt,) = models.prompts(150)
    (dense,) = jaxllm.generate(params, [prompt], max_new_tokens=6)
    rows = [
        {"token_ids": prompt, "outputs": [dense.text.upper()], "depth": 0.1},
        {"Input Context": "a" * 140, "input_query": "?", "outputs": "never said", "index": 7},
    ]
    (tmp_path / "mine.jsonl").write_text("\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    files = ["--input", tmp_path / "mine.jsonl", "-o", tmp_path / "o.json"]
    flags = ["--policy", "dense", "--policy", SNAP, "--max-new-tokens", 6, "-q"]
    result = cli("eval", folder, *files, *flags, "--plot", tmp_path / "o.png")
    assert result.status == 0 and re.search(
        r"mine +\| 256 +\| dense +\| 1/2 +\| 9% to 91%", result.out
    )
    report = json.loads((tmp_path / "o.json").read_text())
    assert [a["correct"] for a in report["answers"]] == [True, False, False, False]
    assert [s["score"] for s in report["summaries"]] == [0.5, 0] and "score" not in result.out
    page = 64 * 2 * 2 * 2 * 8 * 4
    assert [s["kv_bytes"] for s in report["summaries"]] == [3 * page, page]
    assert report["complete"] and (tmp_path / "o.png").read_bytes().startswith(b"\x89PNG")
    assert "pass --overwrite" in cli("eval", folder, *files, *flags).err


def test_where_a_hidden_question_begins(params, tmp_path):
    rows = [
        {"input_context": "The code is 7. ", "input_query": "Which code?", "outputs": "7"},
        {"task": "niah_1", "input": "What a day. 7.\nWhat is it?", "outputs": ["7"]},
        {"dataset": "hotpotqa", "context": "Some {text}.", "input": "Why?", "answers": ["7"]},
        {"prompt": "All in one", "outputs": "7"},
    ]
    (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    *questions, whole = read_questions(tmp_path / "mine.jsonl")
    questions += tasks.questions(params.tokenizer, "needle", 200, 1, seed=0)
    options = {"sparse": parse_policy(SNAP), "max_seq_len": 1024}
    run = quality.Examination(params, questions, {}, options, hide_question=True)
    hidden = [
        params.tokenizer.decode(item.tokens[item.sampling.evict_at :]) for _, item in run._work
    ]
    assert hidden[:2] == ["Which code?", "What is it?"]
    assert hidden[2].startswith("\n\nAnswer the question") and hidden[3].startswith("What is the")
    with pytest.raises(ValueError, match="line 4: to hide the question, give input_context"):
        quality.Examination(params, [whole], {}, {}, hide_question=True)


@pytest.mark.exhaustive
def test_the_command_hides_the_question(cli, folder, tmp_path):
    flags = ["--task", "needle", "--length", 240, "--depths", 2, "--max-new-tokens", 6, "-q"]
    policies = ["--policy", "dense", "--policy", "kvzip:prompt_budget=0.25"]
    result = cli("eval", folder, *policies, *flags, "--hide-question", "-o", tmp_path / "o.json")
    assert result.status == 0 and json.loads((tmp_path / "o.json").read_text())["hide_question"]


@pytest.mark.slow
def test_questions_in_batches(params):
    prompts = models.prompts(20, 125, 70)
    texts = [done.text for done in jaxllm.generate(params, prompts, max_new_tokens=6)]
    questions = [Question("q", "mine", prompt, texts[1:2]) for prompt in prompts]
    run = quality.Examination(params, questions, {"max_new_tokens": 6}, models.DEFAULT_SIZES)
    answers = run.answers_in_batches("dense")
    assert [(a.text, a.correct) for a in answers] == list(zip(texts, [0, 1, 0], strict=True))
    assert {a.kv_bytes for a in answers} == {3 * 64 * 2 * 2 * 2 * 8 * 4}


@pytest.mark.slow
def test_a_report_survives_a_closed_pipe_and_a_full_disk(cli, folder, tmp_path, monkeypatch):
    def failing(code):
        def fail(*args, **options):
            raise OSError(code, "it failed")

        return fail

    source, out = tmp_path / "mine.csv", tmp_path / "o.json"
    source.write_text(f"Questions;\r\nPrompt;Outputs\r\n{'a' * 149};never\r\n", "utf-8-sig")
    flags = ["--input", source, "-o", out, "--policy", "dense", "--max-new-tokens", 6, "-q"]
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout.write", failing(errno.EIO))
        assert cli("eval", folder, *flags).status == 2
    before = out.read_bytes()
    assert len(json.loads(before)["answers"]) == 1
    monkeypatch.setattr("os.fsync", failing(errno.ENOSPC))
    run = cli("eval", folder, *flags, "--overwrite")
    assert f"could not write {out}" in run.err and "0/1" in run.out
    assert out.read_bytes() == before and set(tmp_path.iterdir()) == {source, out}


@pytest.mark.slow
def test_generated_tasks(cli, folder):
    flags = ["--task", "needle", "--length", 240, "--depths", 2, "--max-new-tokens", 6]
    result = cli("eval", folder, "--policy", SNAP, *flags, "-q")
    assert re.search(rf"needle \| 240 +\| {SNAP} \| 0/2", result.out)
    assert "evicts nothing" not in result.err


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "warns"), [(149, False), (150, True)])
def test_a_budget_that_holds_every_prompt(cli, folder, tmp_path, budget, warns):
    rows = [{"token_ids": prompt, "outputs": "a"} for prompt in models.prompts(20, 150)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--policy", f"streamingllm:prompt_budget={budget}", "--max-new-tokens", 1, "-q"]
    result = cli("eval", folder, "--input", tmp_path / "in.jsonl", *flags)
    assert result.status == 0 and ("since the longest has 150 tokens" in result.err) == warns


@pytest.mark.parametrize(
    ("flags", "row", "message"),
    [
        (["--policy", "rocket"], None, "a policy must be one of"),
        (["--policy", "snapkv:budget=9"], None, "did you mean 'prompt_budget'"),
        (["--policy", "rocketkv:kernel_size=4"], None, "must be odd"),
        (["--policy", "absent.py:x"], None, "no policy file"),
        (["--task", "haystack"], None, "--task must be one of"),
        (["--length", 20], None, "too short"),
        (["--length", 256], None, "room for a reply, must be at most 216"),
        (
            ["--task", "needle", "--policy", "dense", "--policy", "rocketkv:page_size=3"],
            None,
            "must divide",
        ),
        (["--plot", "out.txt"], None, "must end in"),
        (["-o", "absent/out.json"], None, "cannot be written"),
        ([], {"prompt": "a"}, "line 1: outputs must list"),
        ([], {"input_context": "a", "outputs": ["b"]}, "line 1: input_context and input_query"),
        ([], {"prompt": "a" * 300, "outputs": ["b"]}, "line 1 has 301 tokens"),
        (["--depths", 2], {}, "not with --input"),
    ],
)
def test_refusals(cli, folder, tmp_path, flags, row, message):
    if row is not None:
        (tmp_path / "in.jsonl").write_text(json.dumps(row))
        flags = [*flags, "--input", tmp_path / "in.jsonl"]
    result = cli("eval", folder, *flags, "-q")
    assert (result.status, result.out) == (2, "") and message in result.err
