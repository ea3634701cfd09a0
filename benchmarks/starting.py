"""Times what a new process waits for: its first token, the compiler and its weights.

python benchmarks/starting.py [--shape llama-3.1-8b] [PART...]

Each part runs in two processes, one after the other, on a cache of programs that is empty at first.
"""

import argparse
import dataclasses
import itertools
import os
import string
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers
from beside_vllm import BATCHES, WORKLOADS, Workload

import jaxllm
from jaxllm.models.generation_config import GenerationConfig
from jaxllm.text.tokenizer import Tokenizer

CALLS = ("mixed", *BATCHES, "8k-prompt", "32k-prompt", "groups")


def random_model(shape: str) -> jaxllm.Params:
    return jax.block_until_ready(jaxllm.init(jaxllm.Config.named(shape), jax.random.key(0)))


def timed_call(params: jaxllm.Params, work: Workload, seed: int) -> tuple[float, int]:
    """The seconds, and a checksum of the tokens."""
    prompts = work.prompts(np.random.default_rng(seed), params.config.vocab_size)
    each = [jaxllm.Sampling(max_new_tokens=count) for count in work.output_lens]
    shared: dict[str, Any] = {"temperature": work.temperature, "top_p": work.top_p, "n": work.n}
    start = time.perf_counter()
    done = jaxllm.generate(params, prompts, sampling=each, ignore_eos=True, seed=seed, **shared)
    spent = time.perf_counter() - start
    return spent, zlib.crc32(np.concatenate([sample.token_ids for sample in done]).tobytes())


def first_token(shape: str, started: float, folder: Path) -> None:
    """Two tokens are asked for, since a longer call too compiles decode before it shows one."""
    device = jax.devices()[0]
    ready = time.time() - started
    spent, _ = timed_call(random_model(shape), Workload([1024], [2], "output"), seed=0)
    print(f"{ready:.1f} s to import and to open the {device.device_kind}, {spent:.1f} to generate")


def calls(shape: str, started: float, folder: Path) -> None:
    """A call waited for as long as it took beyond a later one, which has other prompts. The first
    calls follow one another, so that the background gains no time between them."""
    params, waited = random_model(shape), 0.0
    firsts = [timed_call(params, WORKLOADS[name], 2 * seed) for seed, name in enumerate(CALLS)]
    for seed, (name, (first, checksum)) in enumerate(zip(CALLS, firsts, strict=True)):
        later, _ = timed_call(params, WORKLOADS[name], 2 * seed + 1)
        waited += first - later
        print(f"{name}: {first:.1f} s, and later {later:.1f}; tokens {checksum:08x}", flush=True)
    print(f"The calls waited {waited:.1f} s in all")


def load(shape: str, started: float, folder: Path) -> None:
    """The first process writes the checkpoint, which leaves it in the page cache."""
    if not (checkpoint := folder / "checkpoint").exists():
        return write_checkpoint(shape, checkpoint)
    jax.devices()
    start = time.perf_counter()
    jax.block_until_ready(jaxllm.load(checkpoint))
    spent = time.perf_counter() - start
    size = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors"))
    print(f"{size / 1e9:.1f} GB were loaded in {spent:.1f} s")


def write_checkpoint(shape: str, checkpoint: Path) -> None:
    params, ends = random_model(shape), GenerationConfig.from_dict({"eos_token_id": 0})
    tokenizer = made_up_tokenizer(params.config.vocab_size)
    params = dataclasses.replace(params, tokenizer=tokenizer, generation_config=ends)
    jaxllm.save(params, checkpoint, format="hf")


def made_up_tokenizer(size: int) -> Tokenizer:
    """The server prepares all its tokens for grammars, so it has as many as a real one."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *map("".join, itertools.product(string.ascii_letters, repeat=3))]
    made = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(words, range(size), strict=False)), [])
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer({"tokenizer.json": made.to_str().encode()})


def serve(shape: str, started: float, folder: Path) -> None:
    """Runs the command, and times it from its line after loading to that which says it is ready."""
    if not (checkpoint := folder / "checkpoint").exists():
        subprocess.run([sys.executable, __file__, "load", *sys.argv[2:]], check=True)
    command = [sys.executable, "-m", "jaxllm", "serve", str(checkpoint), "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        times = {}
        for line in server.stderr or ():
            times[line.split(".")[0]] = time.perf_counter()
            if line.startswith("Ready"):
                server.terminate()
    print(f"The server was ready {times['Ready'] - times['Warming up']:.1f} s after its weights")


PARTS = {"first-token": first_token, "calls": calls, "load": load, "serve": serve}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.started:
        return PARTS[args.parts[0]](args.shape, args.started, Path(os.environ["XDG_CACHE_HOME"]))
    for part in args.parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            for process in ("first", "second"):
                print(f"== {part}, the {process} process", flush=True)
                options = [f"--shape={args.shape}", f"--started={time.time()}"]
                environment = os.environ | {"XDG_CACHE_HOME": folder}
                subprocess.run(
                    [sys.executable, __file__, part, *options], env=environment, check=True
                )


if __name__ == "__main__":
    main()
