"""Accuracy against KV memory for every sparse policy, on the generated tasks of `jaxllm eval`.

python benchmarks/sparse_accuracy.py MODEL

The context is cut before the question. It prints a Markdown table and draws a plot. Each cell
compiles an engine, so the answers are saved as they come, and the same command goes on from where
it was stopped.
"""

import argparse
import dataclasses
import gc
import json
import sys
import time
from pathlib import Path

import jax

import jaxllm
from jaxllm.entrypoints.cli.policies import parse_policy
from jaxllm.evaluation import quality, report, tasks
from jaxllm.files import replacing

POLICIES: tuple[str, ...] = (
    "kvzip",
    "ada-snapkv",
    "h2o",
    "rocketkv",
    "snapkv",
    "pyramidkv",
    "rkv",
    "tova",
)
POLICIES += ("keynorm", "streamingllm", "random")
WINDOW = 32  # of the policies that pool their scores

type Cells = dict[str, list[quality.Answer]]  # by the policy, as the command line spells it


def spelled(name: str, budget: int) -> str:
    """The policy with settings that suit the budget, since the defaults suit one of 2,048."""
    kernel = min(15, ((budget - WINDOW) // 8 - 1) | 1)  # odd, and leaves room for eight spans
    beta = min(20, budget // (2 * WINDOW))  # the last layer keeps two windows at least
    settings = {
        "rocketkv": f",kernel_size={kernel},topk={budget // 16}",  # a step reads a quarter
        "snapkv": f",kernel_size={kernel}",
        "ada-snapkv": f",kernel_size={kernel},adaptive_heads=true",
        "pyramidkv": f",beta={beta},kernel_size=3",
    }
    return f"{name.removeprefix('ada-')}:prompt_budget={budget}{settings.get(name, '')}"


def pooled(answers: list[quality.Answer]) -> quality.Summary:
    return quality.summarise([dataclasses.replace(a, task="all") for a in answers])[0]


def table(cells: Cells) -> str:
    rows = [["policy", "KV MiB", "right", "accuracy", "95% interval", *tasks.TASKS]]
    for policy, answers in cells.items():
        s = pooled(answers)
        figures = [f"{mebibytes(s):.1f}", f"{s.correct}/{s.questions}", f"{s.accuracy:.0%}"]
        by_task = [f"{t.correct}/{t.questions}" for t in quality.summarise(answers)]
        rows.append([f"`{policy}`", *figures, f"{s.low:.0%} to {s.high:.0%}", *by_task])
    return report.markdown(rows)


def mebibytes(summary: quality.Summary) -> float:
    return (summary.kv_bytes or 0) / 2**20


def plot(cells: Cells, title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.transforms import offset_copy

    curves: dict[str, list[quality.Summary]] = {}
    for policy, answers in cells.items():
        name = "ada-" * ("adaptive_heads" in policy) + policy.partition(":")[0]
        curves.setdefault(name, []).append(pooled(answers))
    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log", base=2)
    sizes = [mebibytes(s) for points in curves.values() for s in points]
    axes.set(xlim=(min(sizes) / 1.3, max(sizes) * 1.3), ylim=(-3, 103))
    for index, (name, points) in enumerate(curves.items()):
        # Most policies take the same memory, so each is shifted a little to show its intervals.
        shift = 2 * (index - (len(curves) - 1) / 2)
        axes.errorbar(
            [mebibytes(s) for s in points],
            [100 * s.accuracy for s in points],
            [
                [100 * max(s.accuracy - s.low, 0) for s in points],
                [100 * max(s.high - s.accuracy, 0) for s in points],
            ],
            transform=offset_copy(axes.transData, figure, x=shift, units="points"),
            label=name,
            color="black" if name == "dense" else None,
            marker="*osD^vPXh"[index % 9],
            elinewidth=0.6,
        )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel(
        "KV memory of a sequence, MiB (curves are shifted slightly, to tell them apart)"
    )
    axes.set_ylabel("right answers, %, with 95% intervals")
    axes.set_title(title, size=10, parse_math=False)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype")
    parser.add_argument("--length", type=int, default=4096, help="tokens in a prompt")
    parser.add_argument("--budgets", type=int, nargs="+", default=[256, 512, 1024])
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=POLICIES)
    parser.add_argument("--depths", type=int, default=16, help="questions for each of four tasks")
    parser.add_argument("--show-question", action="store_true", help="evict after the question")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--answers", type=Path, default=Path("logs/sparse-accuracy.json"))
    parser.add_argument("--plot", type=Path, default=Path("logs/sparse-accuracy.png"))
    args = parser.parse_args()
    if min(args.budgets) < 4 * WINDOW or max(args.budgets) >= args.length:
        parser.error(f"a budget must be at least {4 * WINDOW}, and less than --length")
    report.check_plot(args.plot)
    for path in (args.answers, args.plot):
        path.parent.mkdir(parents=True, exist_ok=True)
    names = [
        "dense",
        *(spelled(n, budget) for n in args.policies for budget in sorted(args.budgets)),
    ]
    policies = {name: parse_policy(name) for name in names}

    setup = {
        name: getattr(args, name)
        for name in ("model", "dtype", "length", "depths", "show_question")
    }
    saved = {"setup": setup, "cells": {}}
    if args.answers.exists() and (saved := json.loads(args.answers.read_text()))["setup"] != setup:
        parser.error(f"{args.answers} is from {saved['setup']}; delete it, or name other --answers")
    if missing := [name for name in policies if name not in saved["cells"]]:
        params = jaxllm.load(args.model, dtype=args.dtype)
        if params.tokenizer is None:
            parser.error("the model needs a tokenizer")
        print(f"{args.model} in {params.dtype} on {jax.devices()[0].device_kind}", file=sys.stderr)
        questions = [
            question
            for task in tasks.TASKS
            for question in tasks.questions(params.tokenizer, task, args.length, args.depths, 0)
        ]
        options = {"max_batch_size": args.batch_size}
        runs = {
            name: quality.Examination(
                params,
                questions,
                {},
                options | {"sparse": policies[name]},
                hide_question=not args.show_question,
            )
            for name in missing
        }
        for name, run in runs.items():
            start = time.perf_counter()
            saved["cells"][name] = list(map(dataclasses.asdict, run.answers_in_batches(name)))
            with replacing(args.answers) as path:
                path.write_text(json.dumps(saved))
            print(f"{name}: {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
            gc.collect()  # the next engine needs the memory of this one's pool

    cells = {name: [quality.Answer(**a) for a in saved["cells"][name]] for name in policies}
    title = f"{args.model}, {args.length} tokens, {len(cells['dense'])} questions a cell"
    print(f"{title}\n\n{table(cells)}")
    plot(cells, title, args.plot)


if __name__ == "__main__":
    main()
