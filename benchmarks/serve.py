"""Times the server beside `generate` on the same requests, and the cost of a schema.

python benchmarks/serve.py TOKENIZER [--shape llama-3.1-8b] [--streams 256] [--tokens 256]

The weights are random. TOKENIZER is a small checkpoint that lends them its tokenizer.
"""

import argparse
import asyncio
import dataclasses
import json
import multiprocessing
import os
import signal
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2
import jax
import numpy as np

import jaxllm
from jaxllm.entrypoints.server.run import run

CLIENTS = 4  # processes

# Random weights never close this array within a run.
ITEM: dict[str, Any] = {
    "properties": {"name": {"type": "string", "maxLength": 20}, "ok": {"type": "boolean"}}
}
ITEM |= {"type": "object", "required": ["name", "ok"], "additionalProperties": False}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 200}


def rate(engine: jaxllm.Engine, batches: list[list[list[int]]], **asked: Any) -> float:
    """The median over the batches after the first, which compiles."""
    rates = []
    for prompts in batches:
        start = time.perf_counter()
        found = engine.generate(prompts, temperature=0, **asked)
        rates.append(sum(len(done.token_ids) for done in found) / (time.perf_counter() - start))
    return statistics.median(rates[1:])


async def stream(http: httpx2.AsyncClient, prompt: list[int], tokens: int) -> list[float]:
    """When the request was sent, and when each chunk came."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    times, chunks = [time.perf_counter()], []
    async with http.stream("POST", "/v1/completions", json=body) as events:
        async for line in events.aiter_lines():
            if line.startswith("data: {"):
                times.append(time.perf_counter())
                chunks.append(json.loads(line[6:]))
    if chunks[-1]["usage"]["completion_tokens"] != tokens:
        raise AssertionError("a request was cut short")
    return times[:-1]  # the last chunk has only the usage


def client(port: int, prompts: list[list[int]], tokens: int) -> list[list[float]]:
    async def crowd() -> list[list[float]]:
        options: dict[str, Any] = {"limits": httpx2.Limits(), "timeout": None, "trust_env": False}
        async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", **options) as http:
            return await asyncio.gather(*(stream(http, prompt, tokens) for prompt in prompts))

    return asyncio.run(crowd())


def clients(port: int, batches: list[list[list[int]]], tokens: int) -> list[list[float]]:
    """The last batch's times. The clients run in several processes, since one would fall behind."""
    with multiprocessing.get_context("spawn").Pool(CLIENTS) as pool:
        for prompts in batches:
            shares = [(port, prompts[first::CLIENTS], tokens) for first in range(CLIENTS)]
            times = pool.starmap(client, shares, chunksize=1)
    return [own for share in times for own in share]


def served(
    params: jaxllm.Params, batches: list[list[list[int]]], tokens: int, **sizes: int
) -> list[list[float]]:
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        results = []

        def start() -> None:
            results.append(pool.submit(clients, listener.getsockname()[1], batches, tokens))
            results[0].add_done_callback(lambda _: os.kill(os.getpid(), signal.SIGTERM))

        run(
            params,
            listener,
            name="model",
            api_key=None,
            tool_format=None,
            max_queued=4096,
            on_ready=start,
            **sizes,
        )
        return results[0].result()


def with_tokenizer(params: jaxllm.Params, lender: jaxllm.Params) -> jaxllm.Params:
    """Zeroes the head's rows beyond the tokenizer's vocabulary, so that greedy decoding picks only
    tokens that have text. The others would get no chunk."""
    assert lender.tokenizer
    name = "embedding" if params.config.tie_word_embeddings else "head"
    head = params.weights[name].at[lender.tokenizer.vocab_size :].set(0)
    lent: dict[str, Any] = {
        "tokenizer": lender.tokenizer,
        "generation_config": lender.generation_config,
    }
    return dataclasses.replace(params, weights=params.weights | {name: head}, **lent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer")
    parser.add_argument("--shape", default="llama-3.1-8b", help="'own' keeps TOKENIZER's weights")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256, help="in each prompt and each output")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    params = lender = jaxllm.load(args.tokenizer)
    if args.shape != "own":
        params = with_tokenizer(
            jaxllm.init(jaxllm.Config.named(args.shape), jax.random.key(0)), lender
        )
    print(f"{args.shape} on {jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)

    def batches(count: int, size: int) -> list[list[list[int]]]:
        return rng.integers(lender.config.vocab_size, size=(count, size, args.tokens)).tolist()

    sizes = {"max_batch_size": args.streams, "max_seq_len": 2 * args.tokens}
    engine = jaxllm.Engine(params, **sizes)
    requests, some = batches(2, args.streams), min(args.streams, 64)
    offline = rate(engine, requests, max_new_tokens=args.tokens, ignore_eos=True)
    free = rate(engine, batches(4, some), max_new_tokens=args.tokens, ignore_eos=True)
    bound = rate(engine, batches(4, some), max_new_tokens=args.tokens, json_schema=SCHEMA)
    print(f"batch {some}: {free:,.0f} tokens/s, with a schema {bound:,.0f} ({bound / free:.1%})")
    engine.sleep()

    times = served(params, requests, args.tokens, **sizes)
    online = args.streams * args.tokens / np.ptp(np.concatenate(times))
    print(f"{args.streams} streams: {online:,.0f} tokens/s, {online / offline:.1%} of generate's")
    print(f"{args.streams * args.tokens / sum(len(own) - 1 for own in times):.1f} tokens a chunk")
    waits: dict[str, Any] = {
        "first token": [own[1] - own[0] for own in times],
        "between chunks": np.concatenate([np.diff(own[1:]) for own in times]),
        "a stream's mean between tokens": [np.ptp(own[1:]) / (args.tokens - 1) for own in times],
    }
    for name, seconds in waits.items():
        median, worst = 1000 * np.percentile(seconds, [50, 99])
        print(f"{name}: median {median:,.1f} ms, 99th percentile {worst:,.1f} ms")


if __name__ == "__main__":
    main()
