import errno
import gc
import itertools
import json
import shutil
import subprocess
import sys
import time

import pytest

import jaxllm
from jaxllm.entrypoints.batch import job
from jaxllm.entrypoints.batch.output import open_output
from jaxllm.prompt_files.rows import Row
from tests import models

pytestmark = pytest.mark.slow

FLAGS = ("--dtype", "float32", "--max-new-tokens", "8", "--max-batch-size", "8")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def seeded(count):
    return [
        {"id": f"r{i}", "prompt": f"row {i}", "temperature": 1, "seed": i} for i in range(count)
    ]


@pytest.fixture
def batch(cli, folder, tmp_path):
    def run(rows, *flags):
        source = write_rows(tmp_path / "in.jsonl", rows)
        return cli("batch", folder, source, "-o", run.out, *FLAGS, *flags)

    run.out = tmp_path / "out.jsonl"
    return run


def test_rows_and_errors(batch, params):
    chat = [{"role": "user", "content": "hi"}]
    rows = [
        {"id": "a", "prompt": "hi", "max_new_tokens": 30},
        {"id": "b", "token_ids": [999]},
        {"messages": chat, "n": 2, "logprobs": True},
        {"prompt": "hi", "top_p": 7},
        {"prompt": "long" * 99},
    ]
    run = batch(rows)
    assert run.status == 1 and "3 of 5 rows failed" in run.err and "tokens/s" in run.err
    first, bad_token, several, bad_setting, long = results(batch.out)
    (expected,) = jaxllm.generate(params, "hi", max_new_tokens=30)
    assert first.pop("digest") and first == {
        "id": "a",
        "text": expected.text,
        "token_ids": expected.token_ids,
        "finish_reason": "length",
        "prompt_tokens": 3,
        "completion_tokens": 30,
    }
    assert several["id"] == 2 and [len(s["logprobs"]) for s in several["samples"]] == [8, 8]
    assert bad_token["id"] == "b" and "line 2: the prompt: token id 999" in bad_token["error"]
    assert "line 4: top_p" in bad_setting["error"] and "the context" in long["error"]
    assert batch(rows, "--resume").status == 1
    assert "not the result of line 4" in batch([*rows[:3], rows[4], rows[4]], "--resume").err


def test_an_output_is_never_lost(batch, cli, tmp_path):
    assert batch(seeded(3)).status == 0
    before = batch.out.read_bytes()
    for rows, flags, message in [
        (seeded(3), [], "pass --resume"),
        (seeded(2), ["--resume"], "has no row in the input"),
        (seeded(3)[::-1], ["--resume"], "is not the result of line 1"),
        ([row | {"seed": 9} for row in seeded(3)], ["--resume"], "is not the result of line 1"),
        (seeded(3), ["--resume", "--top-k", "5"], "same input, model, sampling flags and policy"),
        (seeded(3), ["--resume", "--sparse", "snapkv"], "is not the result of line 1"),
        (seeded(3), ["--overwrite", "--backend", "mosaic"], "cannot run the Mosaic kernels"),
        ([], ["--overwrite"], "holds no rows"),
    ]:
        run = batch(rows, *flags)
        assert run.status == 2 and message in run.err
        assert batch.out.read_bytes() == before
    with open_output(batch.out, may_exist=True):
        assert "another job is writing" in batch(seeded(3), "--resume").err
    assert "is the input file" in cli("batch", "model", batch.out, "-o", batch.out).err
    batch.out.write_text("my notes")
    assert "is not a result" in batch(seeded(3), "--resume").err
    assert batch(seeded(3), "--overwrite").status == 0 and batch.out.read_bytes() == before


def test_resuming_with_other_weights_is_refused(batch):
    batch(seeded(2))
    before = batch.out.read_bytes()
    assert batch(seeded(3), "--resume", "--quantize", "fp8").status == 2
    assert batch.out.read_bytes() == before


def test_resuming_follows_the_weights_and_not_their_folder(batch, cli, folder, params, tmp_path):
    batch(seeded(2))
    before, source = batch.out.read_bytes(), write_rows(tmp_path / "more.jsonl", seeded(3))
    jaxllm.save(models.similar(params), other := tmp_path / folder.name, format="hf")
    run = cli("batch", other, source, "-o", batch.out, *FLAGS, "--resume")
    assert run.status == 2 and batch.out.read_bytes() == before
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert cli("batch", moved, source, "-o", batch.out, *FLAGS, "--resume").status == 0
    assert len(results(batch.out)) == 3


def test_an_output_that_version_0_1_began_is_resumed(cli, tmp_path):
    """That version wrote the whole file, and the test cuts it in its fourth line."""
    saved, out = models.REFERENCE / "batch_output", tmp_path / "out.jsonl"
    whole = (saved / "out.jsonl").read_text().splitlines(keepends=True)
    out.write_text("".join(whole[:3]) + whole[3][:20])
    model = models.REFERENCE / "format_1"
    assert cli("batch", model, saved / "in.jsonl", "-o", out, *FLAGS, "--resume").status == 1
    assert out.read_text().splitlines(keepends=True)[:3] == whole[:3]
    for found, expected in zip(results(out), results(saved / "out.jsonl"), strict=True):
        assert found | {"digest": ""} == expected | {"digest": ""}


@pytest.mark.parametrize("version", ["0.1", "0.2"])
def test_a_releases_output_is_resumed_only_for_its_own_rows(cli, tmp_path, version):
    """The release wrote it with these flags. It is whole, so no model has to run."""
    saved = models.REFERENCE / "batch_output"
    flags = ("--max-new-tokens=4", "--stop=;", "--top-k=5", "--sparse=snapkv:prompt_budget=64")
    rows, before = ((saved / f"mixed{end}.jsonl").read_text() for end in ("", f"_{version}"))
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def resume(rows, *more, output=before):
        source.write_text(rows)
        out.write_text(output)
        run = cli("batch", saved / "model", source, "-o", out, "--resume", *flags, *more)
        assert out.read_text() == output
        return run.err

    assert "of 6 rows failed" in resume(rows, "--ignore-unknown")
    assert "--ignore-unknown skips such fields" in resume(rows)
    other = rows.replace('"01"', '"02"')
    broken = rows.replace("[5, 6]", "[5, 6")
    assert "not the result of line 1" in resume(other)
    assert "not the result of line 1" in resume(other, "--ignore-unknown")
    assert "not the result of line 3" in resume(broken, "--ignore-unknown")
    unsigned = before.replace('"digest"', '"other"')
    assert "not the result of line 1" in resume(other, "--ignore-unknown", output=unsigned)


def test_a_full_disk_is_explained(batch, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        run = batch(seeded(2))
    assert run.status == 2 and str(batch.out) in run.err and "--resume" in run.err
    assert batch(seeded(3), "--resume").status == 0 and len(results(batch.out)) == 3


def test_template_options_in_a_row(batch, params):
    chat = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    options = {
        "chat_template_kwargs": {"add_generation_prompt": False},
        "skip_special_tokens": False,
    }
    run = batch([{"messages": chat, "tools": [{"name": "add"}], **options}])
    assert run.status == 0 and "warning: The chat template ignores tools" in run.err
    assert results(batch.out)[0]["prompt_tokens"] == 1 + len("[user]hi")


def test_resuming_from_any_cut(batch):
    batch(seeded(5))
    whole = batch.out.read_bytes()
    line = whole.index(b"\n")
    for size in (0, 3, line, line + 1, line + 40, len(whole) - 1, len(whole)):
        batch.out.write_bytes(whole[:size])
        assert batch(seeded(5), "--resume").status == 0
        assert batch.out.read_bytes() == whole


@pytest.mark.all_shapes
def test_kill_and_resume(batch, folder, tmp_path):
    rows = seeded(300)
    batch(rows)
    unbroken = results(batch.out)
    batch.out.unlink()
    command = ["-m", "jaxllm", "batch", folder, tmp_path / "in.jsonl", "-o", batch.out, *FLAGS]
    with subprocess.Popen([sys.executable, *command]) as process:
        while process.poll() is None and not (batch.out.exists() and batch.out.stat().st_size):
            time.sleep(0.01)
        process.kill()
    assert 0 < batch.out.read_bytes().count(b"\n") < len(rows)
    assert batch(rows, "--resume").status == 0
    assert results(batch.out) == unbroken
    assert [row["id"] for row in unbroken] == [row["id"] for row in rows]


def test_a_job_holds_a_bounded_number_of_rows(params):
    """The input never ends, and its first row is slow."""
    engine, read = jaxllm.Engine(params, **models.SMALL_POOL), itertools.count()
    rows = (Row(i, i, [i % 99], {"max_new_tokens": 2 if i else 100}) for i in read)
    written = 0
    for ready in job.run_rows(engine, rows, {}, batch_size=2):
        if (written := written + len(ready)) > 300:
            break
    assert next(read) - written <= 2 * job.BATCHES_HELD
    gc.collect()
    alive = sum(type(item) is jaxllm.engine.request.Request for item in gc.get_objects())
    assert alive <= 10
