"""`jaxllm eval`"""

import dataclasses
import itertools
import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from jaxllm import arguments, progress
from jaxllm.checkpoint.load import load
from jaxllm.entrypoints.cli import flags, policies
from jaxllm.entrypoints.cli.terminal import printable
from jaxllm.evaluation import perplexity, quality, report, tasks
from jaxllm.evaluation.question_files import read_questions
from jaxllm.files import replacing
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.models.params import Params, quantization_of
from jaxllm.sparse.policy import Policy
from jaxllm.text.tokenizer import MISSING
from pallas_kernels.backends import default_device

# The default kernel of 63 suits a budget of 2,048. Here it would keep only three or four spans.
POLICIES = (
    "dense",
    "rocketkv:prompt_budget=256,kernel_size=15,topk=16",
    "snapkv:prompt_budget=256,kernel_size=15",
    "streamingllm:prompt_budget=256",
)
TASKS = (*tasks.TASKS, perplexity.TASK)
LENGTH, DEPTHS = 2048, 10
SAMPLING = flags.without(flags.SAMPLING, "evict_at")
ENGINE = flags.without(flags.ENGINE, "sparse", "max_batch_size", "draft", "num_drafts")

type Writer = Callable[[Path], object]


@flags.add([flags.ENCODING], flags.LOADING, SAMPLING, ENGINE)
@click.command("eval", epilog=flags.MODEL_HELP)
@click.argument("model")
@click.option("--policy", multiple=True, help=f"{policies.HELP} May be repeated.")
@click.option("--task", multiple=True, help=f"{', '.join(TASKS)}. May be repeated.")
@click.option(
    "--length",
    type=flags.POSITIVE,
    multiple=True,
    help=f"Tokens in a prompt, or in a window of text, {LENGTH}. May be repeated.",
)
@click.option(
    "--depths",
    "--windows",
    type=flags.POSITIVE,
    help=f"Questions for each task and length, or the most windows of text, {DEPTHS}.",
)
@click.option(
    "--input",
    "source",
    type=Path,
    help="Your own questions, RULER's or LongBench's. For perplexity, a text file.",
)
@click.option("--hide-question", is_flag=True, help="Evict before the question is read.")
@click.option("--output", "-o", "out", type=Path, help="A JSON file to write.")
@click.option("--plot", type=Path, help="A .png, .svg or .pdf file to write.")
@click.option("--overwrite", is_flag=True, help="Replace those files.")
def evaluate(
    model: str,
    policy: tuple[str, ...],
    task: tuple[str, ...],
    length: tuple[int, ...],
    depths: int | None,
    source: Path | None,
    hide_question: bool,
    out: Path | None,
    plot: Path | None,
    overwrite: bool,
    encoding: str | None,
    quiet: bool,
    **given: Any,
) -> None:
    """Compare sparse policies on long-context questions, or by the perplexity of a text."""
    names = [arguments.choice("--task", name.lower(), TASKS) for name in task or tasks.TASKS]
    if perplexity.TASK in names and hide_question:
        raise ValueError("--task perplexity asks no question, so leave out --hide-question")
    if perplexity.TASK in names:
        _check_perplexity_flags(names, source, plot, given)
    elif source and (task or length or depths):
        raise ValueError(
            "--task, --length and --depths generate questions, so not with --input; "
            "to score a plain text, pass --task perplexity"
        )
    loading, sampling = flags.loading(given), flags.sampling(given)
    engine = flags.engine(given, quiet)
    chosen = {text: policies.parse_policy(text) for text in policy or POLICIES}
    if plot:
        report.check_plot(plot)
    _check_outputs([path for path in (out, plot) if path], source, overwrite)
    if source and perplexity.TASK in names:
        _perplexity(model, loading, chosen, source, encoding, length, depths or DEPTHS, out, quiet)
        return
    questions = read_questions(source, encoding) if source else []

    params = load(model, **loading, progress=not quiet)
    if params.tokenizer is None:
        raise ValueError(f"{model} {MISSING}, and answers are judged as text")
    if not source:
        context = engine.get("max_seq_len") or params.config.context_length
        most = context - sampling.get("max_new_tokens", quality.NEW_TOKENS)
        sizes = [
            arguments.integer("--length, to leave room for a reply,", n, most=most)
            for n in length or [min(LENGTH, most)]
        ]
        for name, size in dict.fromkeys(itertools.product(names, sizes)):
            seed = sampling.get("seed", 0)
            questions += tasks.questions(params.tokenizer, name, size, depths or DEPTHS, seed)
    for text, sparse in chosen.items():
        if hide_question and sparse and sparse.evict_every:
            raise ValueError(f"--hide-question cannot go with the evict_every of --policy {text}")
    runs = {
        text: quality.Examination(
            params, questions, sampling, engine | {"sparse": sparse}, hide_question
        )
        for text, sparse in chosen.items()
    }
    for text, run in runs.items():
        _warn_if_nothing_is_evicted(text, run.cache_spec, run.longest_prompt)

    answers = []
    try:
        with progress.task("Answering", len(runs) * len(questions), not quiet) as advance:
            for text, run in runs.items():
                for answer in run.answers(text):
                    answers.append(answer)
                    advance(1, text)
    finally:  # what was answered before Ctrl-C or an error is still reported
        if summaries := quality.summarise(answers):
            about = {
                "complete": len(answers) == len(runs) * len(questions),
                "hide_question": hide_question,
            }
            files = {
                out: _json(model, params, about, summaries=summaries, answers=answers),
                plot: lambda path: report.plot(answers, path),
            }
            _publish(files, report.table(summaries))


def _perplexity(
    model: str,
    loading: flags.Values,
    chosen: Mapping[str, Policy | None],
    source: Path,
    encoding: str | None,
    lengths: Sequence[int],
    most: int,
    out: Path | None,
    quiet: bool,
) -> None:
    text = perplexity.read_text(source, encoding, most * max(lengths or [LENGTH]))
    params = load(model, **loading, progress=not quiet)
    if params.tokenizer is None:
        raise ValueError(f"{model} {MISSING}, and {source} is text")
    context, cuts = params.config.context_length, []
    for length in dict.fromkeys(lengths or [min(LENGTH, context)]):
        arguments.integer("--length", length, perplexity.SHORTEST, context)
        cuts.append(perplexity.cut(params.tokenizer, text, length, most, str(source)))
    longest = perplexity.prompt_length(max(windows.shape[1] for windows in cuts))
    for name, sparse in chosen.items():
        stored = CacheSpec.create(params, None, None, sparse)  # a bad one fails before any runs
        _warn_if_nothing_is_evicted(name, stored, longest)

    scored, total = [], len(chosen) * sum(map(len, cuts))
    try:
        with progress.task("Scoring", total, not quiet) as advance:
            for windows, (name, sparse) in itertools.product(cuts, chosen.items()):
                for window in perplexity.measure(params, windows, name, sparse):
                    scored.append(window)
                    advance(1, name)
    finally:  # what was scored before Ctrl-C or an error is still reported
        if summaries := perplexity.summarise(scored):
            write = _json(
                model,
                params,
                {"complete": len(scored) == total},
                summaries=summaries,
                windows=scored,
            )
            _publish({out: write}, report.perplexity_table(summaries))


def _warn_if_nothing_is_evicted(policy: str, stored: CacheSpec, longest_prompt: int) -> None:
    """Such a policy would score as well as dense attention, and seem to lose nothing."""
    budgets = [group.budget_of(longest_prompt) for group in stored.groups if group.budget]
    if budgets and min(budgets) >= longest_prompt:
        warnings.warn(
            f"{policy} evicts nothing from these prompts, since the longest has {longest_prompt} "
            f"tokens and it keeps {min(budgets)}. Lower its prompt_budget, or use longer prompts.",
            stacklevel=1,
        )


def _json(model: str, params: Params, about: dict[str, bool], **records: Sequence[Any]) -> Writer:
    found = {
        "model": model,
        "dtype": params.dtype.name,
        "quantize": quantization_of(params),
        "device": default_device().device_kind,
        **about,
        **{name: list(map(dataclasses.asdict, items)) for name, items in records.items()},
    }
    return lambda path: path.write_text(json.dumps(found, indent=1) + "\n")


def _publish(files: Mapping[Path | None, Writer], table: str) -> None:
    try:
        for target, write in files.items():
            if target:
                with replacing(target) as path:
                    write(path)
    finally:  # last, since standard output can fail too
        print(printable(table), flush=True)


def _check_perplexity_flags(
    names: Sequence[str], source: Path | None, plot: Path | None, given: flags.Values
) -> None:
    if len(set(names)) > 1:
        raise ValueError("--task perplexity has a table of its own, so run it without other tasks")
    if not source:
        raise ValueError("--task perplexity needs a text file to score: pass --input FILE")
    if plot:
        raise ValueError("--plot draws accuracy by depth, so not with --task perplexity")
    options = (*SAMPLING, *ENGINE)
    if unused := [o.opts[0] for o in options if given[str(o.name)] not in (None, ())]:
        raise ValueError(
            f"--task perplexity uses no sampler or engine, so leave out {', '.join(unused)}"
        )


def _check_outputs(paths: list[Path], source: Path | None, overwrite: bool) -> None:
    every = [path.resolve() for path in (*paths, source) if path]
    if len(set(every)) < len(every):
        raise ValueError("--input, --output and --plot must be different files")
    for path in paths:
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise OSError(f"{path} cannot be written; name a file in a folder that exists")
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists; pass --overwrite to replace it")
