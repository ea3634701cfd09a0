"""Sends hard requests to a server, and times them and another client's short requests.

python benchmarks/stalls.py [MODEL]

It starts `jaxllm serve` itself, and kills it if it takes 2 GB more memory than it began with.
"""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2
import psutil

MORE_MEMORY = 2 * 10**9
SIZES = ["--max-batch-size=16", "--max-seq-len=128", "--max-num-tokens=32", "--dtype=float32"]
SHORT = {"prompt": "Hello", "max_tokens": 2, "seed": 0}

LINKS: dict[str, Any] = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(1300)} | {"1300": {}}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/$defs/0", "$defs": LINKS}}}
RULES = "start: r0\n" + "".join(f"r{i}:r{i + 1}\n" for i in range(4000)) + 'r4000: "a"'
AMBIGUOUS = {"grammar": "start: s\ns: s s | s s s | /./", "max_tokens": 16}
GROWING = {"regex": r"(?s).*(foo|e).{0,60}\."}
CASES: dict[str, list[dict[str, Any]]] = {  # a case's requests are sent at once
    "a plain request": [{}],
    "a plain request, n=8": [{"n": 8, "max_tokens": 120, "ignore_eos": True}],
    "1,300 chained $refs": [{"response_format": SCHEMA}],
    "4,000 chained rules": [{"grammar": RULES}],
    "a? x 30,000": [{"regex": "a?" * 30_000}],
    "six of a? x 10,000": [{"regex": "a?" * 10_000 + letter} for letter in "bcdefg"],
    "an ambiguous grammar, n=7": [AMBIGUOUS | {"n": 7}],
    "a regex of many states, n=8": [GROWING | {"n": 8, "max_tokens": 120}],
    "then 32 of it, for one token": [GROWING | {"max_tokens": 1}] * 32,
    "a prompt of a million floats": [{"prompt": [0.5] * 10**6}],
}


def timed(send: Callable[..., httpx2.Response], *args: Any, **options: Any) -> tuple[int, float]:
    start = time.perf_counter()
    return send(*args, **options).status_code, time.perf_counter() - start


def measure(http: httpx2.Client, server: psutil.Process, cap: int, bodies: list[Any]) -> str:
    def post(body: str) -> tuple[int, float]:
        return timed(http.post, "/v1/completions", content=body)

    def other_client() -> float:
        waits = [post(json.dumps(SHORT))[1]]
        while not all(answer.done() for answer in answers):
            waits.append(post(json.dumps(SHORT))[1])
        return max(waits)

    texts = [json.dumps(SHORT | body, separators=(",", ":")) for body in bodies]
    cpu = sum(server.cpu_times()[:2])
    memory = peak = server.memory_info().rss
    with ThreadPoolExecutor(len(texts) + 1) as pool:
        answers = [pool.submit(post, text) for text in texts]
        other = pool.submit(other_client)
        while not other.done():
            if (peak := max(peak, server.memory_info().rss)) > cap:
                server.kill()
            time.sleep(0.01)
    statuses, seconds = zip(*(answer.result() for answer in answers), strict=True)
    return (
        f"{', '.join(map(str, sorted(set(statuses))))} | {max(seconds):.2f} s | "
        f"{other.result():.2f} s | {sum(server.cpu_times()[:2]) - cpu:.2f} s | "
        f"{(peak - memory) / 1e6:.0f} MB"
    )


def wait_until_ready(http: httpx2.Client, server: psutil.Popen) -> None:
    while server.poll() is None:
        with contextlib.suppress(httpx2.TransportError):
            if http.get("/health").is_success:
                return
        time.sleep(1)
    raise subprocess.SubprocessError("the server has ended")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["-m", "jaxllm", "serve", parser.parse_args().model, f"--port={port}", *SIZES]
    options: dict[str, Any] = {"headers": {"content-type": "application/json"}, "timeout": 600}
    with (
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, **options) as http,
        psutil.Popen([sys.executable, *command]) as server,
    ):
        try:
            wait_until_ready(http, server)
            cap = server.memory_info().rss + MORE_MEMORY
            print("| Input | Status | Answered in | Another client's worst | CPU | More memory |")
            print("|---" * 6 + "|")
            for name, bodies in CASES.items():
                print(f"| {name} | {measure(http, server, cap, bodies)} |", flush=True)
            seconds = statistics.median(timed(http.get, "/v1/models")[1] for _ in range(21))
            print(f"\nA whole reply on a kept-alive connection: {1000 * seconds:.1f} ms")
        finally:
            server.kill()


if __name__ == "__main__":
    main()
