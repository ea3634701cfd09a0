"""Times the same requests through each interface, at batch sizes that nothing is tuned for.

python benchmarks/interfaces.py [--shape qwen3-1.7b] [INTERFACE...]

Each interface gets a new process, its default settings and an empty cache of programs.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx2
import jax
import numpy as np
from starting import write_checkpoint

import jaxllm

BATCHES, PROMPT_LEN, NEW_TOKENS = (3, 12, 48), 300, 200
SAMPLING: dict[str, Any] = {"temperature": 1.0, "ignore_eos": True}
COMMAND = [sys.executable, "-m", "jaxllm"]

# Takes the prompts, and returns the length of each output.
type Run = Callable[[list[str]], list[int]]


def generate(checkpoint: Path) -> Iterator[Run]:
    params = jaxllm.load(checkpoint)
    yield lambda prompts: [
        len(done.token_ids)
        for done in jaxllm.generate(params, prompts, max_new_tokens=NEW_TOKENS, **SAMPLING)
    ]


def engine(checkpoint: Path) -> Iterator[Run]:
    engine = jaxllm.Engine(jaxllm.load(checkpoint))

    def run(prompts: list[str]) -> list[int]:
        for prompt in prompts:
            engine.add(prompt, max_new_tokens=NEW_TOKENS, **SAMPLING)
        lengths: list[int] = []
        while engine.busy:
            lengths += [len(x.completion.token_ids) for x in engine.step() if x.completion]
        return lengths

    yield run


def rollout(checkpoint: Path) -> Iterator[Run]:
    params = jaxllm.load(checkpoint)

    def run(prompts: list[str]) -> list[int]:
        assert params.tokenizer
        tokens = np.array([params.tokenizer.encode(prompt) for prompt in prompts])
        inputs = tokens, np.full(len(prompts), PROMPT_LEN), jax.random.key(0)
        return jaxllm.rollout(
            params, *inputs, max_new_tokens=NEW_TOKENS, **SAMPLING
        ).lengths.tolist()

    yield run


def lm_eval(checkpoint: Path) -> Iterator[Run]:
    from lm_eval.api.instance import Instance

    from jaxllm.entrypoints.lm_eval import JaxLLM

    model, asked = JaxLLM(checkpoint), {"max_gen_toks": NEW_TOKENS, "do_sample": True, **SAMPLING}

    def run(prompts: list[str]) -> list[int]:
        before = model.engine.stats.generated_tokens
        model.generate_until([Instance("generate_until", {}, (x, asked), 0) for x in prompts])
        return [(model.engine.stats.generated_tokens - before) // len(prompts)] * len(prompts)

    yield run


def serve(checkpoint: Path) -> Iterator[Run]:
    command = [*COMMAND, "serve", str(checkpoint), "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        said = ""
        while "Ready." not in said:
            assert server.stderr and server.poll() is None, said
            said += server.stderr.readline()
        (url,) = set(re.findall(r"http://[\d.]+:\d+", said))
        http = httpx2.Client(base_url=url, timeout=None, trust_env=False)

        def ask(prompt: str) -> int:
            body = {"prompt": prompt, "max_tokens": NEW_TOKENS, **SAMPLING}
            return http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"]

        with contextlib.ExitStack() as stack:
            stack.callback(server.terminate)
            clients = stack.enter_context(ThreadPoolExecutor(max(BATCHES)))
            yield lambda prompts: list(clients.map(ask, prompts))


def batch(checkpoint: Path) -> Iterator[Run]:
    """Each call is a whole command, which imports JAX and loads the weights."""
    rows, results = checkpoint.with_name("rows.jsonl"), checkpoint.with_name("results.jsonl")

    def run(prompts: list[str]) -> list[int]:
        each = ({"prompt": x, "max_new_tokens": NEW_TOKENS, **SAMPLING} for x in prompts)
        rows.write_text("\n".join(map(json.dumps, each)))
        command = [*COMMAND, "batch", str(checkpoint), str(rows), "-o", str(results), "--overwrite"]
        subprocess.run([*command, "-q"], check=True)
        return [json.loads(line)["completion_tokens"] for line in results.read_text().splitlines()]

    yield run


INTERFACES = {f.__name__: f for f in (generate, engine, rollout, lm_eval, serve, batch)}


def seconds(run: Run, count: int) -> float:
    """Every call has new prompts, in which each letter is a token."""
    letters = np.random.default_rng().choice(list(string.ascii_letters), (count, PROMPT_LEN))
    prompts = list(map("".join, letters))
    start = time.perf_counter()
    if run(prompts) != [NEW_TOKENS] * count:
        raise AssertionError("a request was cut short")
    return time.perf_counter() - start


def measure(name: str, checkpoint: Path) -> None:
    os.environ["XDG_CACHE_HOME"], start = str(checkpoint.with_name(name)), time.perf_counter()
    for run in INTERFACES[name](checkpoint):
        for count in BATCHES:
            seconds(run, count)
        first = time.perf_counter() - start
        later = [min(seconds(run, count) for _ in range(2)) for count in BATCHES]
        print(f"| {name} |", *(f"{x:.3f} s |" for x in later), f"{first:.0f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("interfaces", nargs="*", help=", ".join(INTERFACES))
    parser.add_argument("--shape", default="qwen3-1.7b")
    args, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes,
    ):
        processes.submit(write_checkpoint, args.shape, model := Path(folder, "model")).result()
        print("| Interface |", *(f"{n} requests |" for n in BATCHES), "Starting and first calls |")
        for name in args.interfaces or INTERFACES:
            processes.submit(measure, name, model).result()


if __name__ == "__main__":
    main()
