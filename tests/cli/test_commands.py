import gzip
import importlib.metadata
import os
import re
import runpy
import sys
from unittest import mock

import click
import jax
import pytest

import jaxllm
from jaxllm import devices, memory
from jaxllm.entrypoints.cli import app
from jaxllm.entrypoints.cli.terminal import printable
from jaxllm.evaluation import ceilings, speed

FLAGS = ("--dtype", "float32", "--max-new-tokens", 12)
BENCH = ("--prompt-len", 9, "--batch-size", 8, "--repeats", 1)


@pytest.fixture
def quick_ceilings(monkeypatch):
    """The ceilings are not timed, and the array that they would read is small."""
    monkeypatch.setattr(ceilings, "_seconds", lambda *args: 1.0)
    small = mock.Mock(wraps=devices, memory_bytes=lambda: 2**20, CUBLAS=devices.CUBLAS)
    monkeypatch.setattr(ceilings, "devices", small)


def test_generate(cli, folder, params):
    chat = [{"role": "user", "content": "hi"}]
    plain, answer = jaxllm.generate(params, ["hi", chat], max_new_tokens=12)
    run = cli("generate", folder, "hi", *FLAGS)
    assert (run.status, run.out) == (0, plain.text + "\n")
    assert "Loading" in run.err and "Compiling" in run.err
    run = cli("generate", folder, "-", "--chat", "-q", *FLAGS, stdin="hi")
    assert (run.out, run.err) == (answer.text + "\n", "")


@pytest.mark.slow
def test_chat_keeps_its_history_and_reuses_its_pages(cli, folder, params):
    history, replies = [], []
    for line in ("first", "second"):
        history.append({"role": "user", "content": line})
        replies.append(jaxllm.generate(params, [history], max_new_tokens=12)[0].text)
        history.append({"role": "assistant", "content": replies[-1]})
    lines = f"first\n\n{'long' * 99}\nsecond\n/reset\nfirst\n"
    pool = ("--page-size", 8, "--num-pages", 128, "--max-batch-size", 8)
    run = cli("chat", folder, *FLAGS, *pool, stdin=lines)
    assert run.out == "".join(printable(reply) + "\n" for reply in [*replies, replies[0]])
    assert re.findall(r"(\d+) reused", run.err) == ["0", "32", "16"]
    assert "The message was not sent" in run.err


@pytest.mark.parametrize(("flags", "page_size"), [((), 16), (("--batch-invariant",), None)])
@pytest.mark.slow
def test_chat_takes_small_pages_unless_it_must_be_invariant(cli, folder, flags, page_size):
    """With a window, the invariant kernels need pages of whole blocks."""
    with mock.patch("jaxllm.entrypoints.cli.chat.Engine") as engine:
        assert cli("chat", folder, "-q", "--num-pages", 8, *flags).status == 0
    assert engine.call_args.kwargs.get("page_size") == page_size


def test_help_in_a_chat_is_not_sent_to_the_model(cli, folder):
    run = cli("chat", folder, "-q", "--num-pages", 8, stdin="/help\n")
    assert run.out == "" and "/reset forgets" in run.err


def test_version(cli):
    run = cli("--version")
    assert run.status == 0 and run.out.split()[-1] == importlib.metadata.version("jaxllm")


@pytest.mark.parametrize("name", sorted(app.commands.keys() - {"lm-eval"}))  # its help is lm-eval's
def test_help(cli, name):
    run = cli(name, "--help")
    assert run.status == 0 and name in run.out


def test_the_package_runs_as_a_module(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jaxllm", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("jaxllm", run_name="__main__")
    assert "generate" in capsys.readouterr().out


@pytest.mark.parametrize(("to", "file"), [("jaxllm", "jaxllm.json"), ("hf", "config.json")])
def test_the_formats_of_convert(cli, folder, tmp_path, to, file):
    assert cli("convert", folder, tmp_path / to, "--to", to).status == 0
    assert (tmp_path / to / file).exists()


def test_escape_codes_are_spelled_out():
    text = "[bold]é\x1b[2J\r\x9b\u202e\n\t"
    assert printable(text) == "[bold]é\\x1b[2J\\r\\x9b\\u202e\n\t"


@pytest.mark.exhaustive
def test_bench_checks_before_it_times(cli, folder, monkeypatch, quick_ceilings):
    flags = (*FLAGS, *BENCH)
    run = cli("bench", folder, *flags)
    assert run.status == 0 and len(re.findall(r"tokens/s, \d+% of the ceiling", run.out)) == 2
    monkeypatch.setattr(speed, "forward", lambda *args: -jaxllm.forward(*args))
    run = cli("bench", folder, *flags)
    assert run.status == 2 and "nothing was timed" in run.err and "tokens/s" not in run.out


def test_bench_takes_a_shape_in_any_case(cli, monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 2**30)
    assert "8.0 billion weights take" in cli("bench", "Llama-3.1-8B").err


@pytest.mark.exhaustive
def test_bench_writes_a_profile(cli, folder, monkeypatch, tmp_path, quick_ceilings):
    flags = (*FLAGS, *BENCH)
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=")
    assert cli("bench", folder, *flags, "--profile", tmp_path / "new").status == 0
    assert os.environ["XLA_FLAGS"] == "--xla_dump_to= --xla_gpu_enable_command_buffer="
    (trace,) = (tmp_path / "new").rglob("perfetto_trace.json.gz")
    assert b"_step" in gzip.decompress(trace.read_bytes())
    run = cli("bench", folder, *flags, "--profile", trace)
    assert run.status == 2 and "--profile cannot write" in run.err and not run.out


@pytest.mark.exhaustive
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_tensor_parallel_size(cli, folder):
    run = lambda size: cli("generate", folder, "hi", *FLAGS, "--tensor-parallel-size", size)  # noqa: E731
    assert run(2).out == run(1).out != ""
    for size, message in {0: "at least 1", 4: "cannot be split evenly", 99: "JAX sees"}.items():
        assert (done := run(size)).status == 2 and message in done.err


@pytest.mark.exhaustive
def test_a_draft_model_keeps_the_text_and_bench_reports_its_acceptance(cli, folder, quick_ceilings):
    draft = ("--draft", folder, "--num-drafts", 2)
    plain = cli("generate", folder, "abcabc", *FLAGS).out
    assert cli("generate", folder, "abcabc", *FLAGS, *draft).out == plain
    run = cli("bench", folder, *FLAGS, *BENCH, *draft)
    assert re.search(r"drafts +[1-9]\d* of \d+ accepted", run.out)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["generate", "./missing", "hi", "--num-drafts", "2"], "needs --draft"),
        (["generate", "MODEL", "hi", "--draft", "./missing"], "there is no folder"),
        (["generate", "./missing", "hi"], "there is no folder"),
        (["generate", "./missing", "hi", "--top-p", "2"], "top_p must be"),
        (["generate", "MODEL", ""], "the prompt is empty"),
        (["generate", "MODEL", "long" * 99], "the context"),
        (["generate", "MODEL", "hi", "--dtype", "int8"], "dtype must be one of"),
        (["generate", "MODEL", "hi", "--kv-scales", "1;2"], "--kv-scales must be like"),
        (["generate", "MODEL", "hi", "--tensor-parallel-size", "64"], "but JAX sees"),
        (["generate", "MODEL", "hi", "--colour"], "No such option"),
        (["generate", "MODEL", "hi", "--sparse", "tova:prompt_budget=8,prompt-budget=9"], "twice"),
        (["generate", "MODEL", "hi", "--prefix-cache", "--no-prefix-cache"], "give it once"),
        (["batch", "MODEL", "in", "-o", "a", "--output=b"], "--output / -o is given 2 times"),
        (["convert", "MODEL", "MODEL"], "--overwrite"),
        (["bench", "MODEL", "--prompt-len", "200"], "--prompt-len 200 and 128 new tokens exceed"),
        (["bench", "MODEL", "--profile", __file__], "it is a file"),
    ],
)
def test_mistakes_get_a_message(cli, folder, monkeypatch, args, message):
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))  # which --profile changes
    run = cli(*(folder if arg == "MODEL" else arg for arg in args))
    assert run.status == 2 and message in run.err and run.out == ""


@pytest.mark.parametrize("name", app.commands)
def test_only_a_flag_that_collects_values_may_repeat(cli, name):
    for flag in (p for p in app.commands[name].params if isinstance(p, click.Option)):
        once = [flag.opts[0]] if flag.is_flag else [flag.opts[0], "1"]
        run = cli(name, *once, *once)  # without a model, so that nothing runs
        assert run.status == 2
        assert ("Missing argument" if flag.multiple else f"error: {flag.opts[0]} ") in run.err


def test_a_full_device_gets_a_remedy(cli, folder, monkeypatch):
    full = mock.Mock(side_effect=jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 2 GiB"))
    monkeypatch.setattr(jaxllm.engine.runner.Runner, "_allocate", full)
    run = cli("generate", folder, "a")
    assert run.status == 2 and "2 GiB" in run.err and "--kv-cache-fraction" in run.err


@pytest.mark.parametrize("bug", [lambda *_: len(1), lambda *_: 1 / 0])
def test_a_bug_keeps_its_traceback(cli, folder, monkeypatch, bug):
    monkeypatch.setattr(jaxllm.engine.scheduler.Scheduler, "schedule", bug)
    with pytest.raises((TypeError, ZeroDivisionError)):
        cli("generate", folder, "a")


@pytest.mark.slow
def test_fp8_weights(cli, folder, tmp_path):
    assert cli("convert", folder, tmp_path, "--quantize", "fp8").status == 0
    asked = ("hello", "--max-new-tokens", 4)
    converted = cli("generate", tmp_path, *asked)
    assert len(converted.out) == 5
    assert converted.out == cli("generate", folder, *asked, "--quantize", "fp8").out
    assert "quantize must be one of" in cli("generate", folder, *asked, "--quantize", "int3").err
