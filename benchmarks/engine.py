"""Loads the engine with two kinds of work, on random weights of a named shape.

python benchmarks/engine.py [--shape llama-3.1-8b] [--only starved|prefix]
"""

import argparse
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxllm

rng = np.random.default_rng(0)


def random_tokens(params: jaxllm.Params, count: int) -> list[int]:
    return rng.integers(params.config.vocab_size, size=count).tolist()


def starved(params: jaxllm.Params, requests: int = 2000) -> None:
    """The pool holds about half of the 128 requests that may run at once."""
    engine = jaxllm.Engine(
        params,
        max_batch_size=128,
        max_seq_len=2048,
        max_num_tokens=512,
        page_size=16,
        num_pages=1200,
    )
    prompt_lens = np.geomspace(8, 1024, requests).astype(int)[rng.permutation(requests)]
    lengths = rng.integers(1, 160, requests).tolist()
    # A first wave that starts small and grows, so that requests must be preempted.
    prompt_lens[:128], lengths[:128] = 16, [256] * 128
    prompts = [random_tokens(params, count) for count in prompt_lens]
    start = time.perf_counter()
    results = engine.generate(
        prompts, sampling=[jaxllm.Sampling(max_new_tokens=n) for n in lengths]
    )
    seconds, stats = time.perf_counter() - start, engine.stats
    if [len(result.token_ids) for result in results] != lengths or stats.pages_in_use:
        raise AssertionError(f"a request was cut short, or a page leaked: {stats}")
    print(f"starved: {requests} requests finished in {seconds:.0f} s, compiling included; {stats}")


@contextlib.contextmanager
def nothing_compiles() -> Iterator[None]:
    events: list[str] = []

    def listen(event: str, duration_secs: float, **_: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield
    jax.monitoring.unregister_event_duration_listener(listen)
    if any("/compile/" in event for event in events):
        raise AssertionError("a timed call compiled something")


def prefix(params: jaxllm.Params, questions: int = 64, document_len: int = 16384) -> None:
    """Each timed call meets a cold cache: a new engine, and a new document."""

    def run(prefix_cache: bool) -> tuple[float, int]:
        engine = jaxllm.Engine(
            params,
            max_batch_size=questions,
            max_seq_len=2 * document_len,
            prefix_cache=prefix_cache,
        )
        document = random_tokens(params, document_len)
        prompts = [document + random_tokens(params, 32) for _ in range(questions)]
        start = time.perf_counter()
        results = engine.generate(prompts, max_new_tokens=32)
        seconds = time.perf_counter() - start
        if any(len(result.token_ids) != 32 for result in results):
            raise AssertionError("a request was cut short")
        return seconds, engine.stats.prefix_hit_tokens

    for prefix_cache in (True, False):  # these compile
        run(prefix_cache=prefix_cache)
    with nothing_compiles():
        fast, hits = run(prefix_cache=True)
        slow, _ = run(prefix_cache=False)
    print(
        f"prefix: {fast:.2f} s with the cache ({hits} tokens reused), {slow:.1f} s without, "
        f"{slow / fast:.1f} times as fast"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--only", choices=["starved", "prefix"])
    args = parser.parse_args()
    params = jaxllm.init(jaxllm.Config.named(args.shape), jax.random.key(0))
    print(f"{args.shape} on {jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)
    for work in (starved, prefix):
        if args.only in (None, work.__name__):
            work(params)


if __name__ == "__main__":
    main()
