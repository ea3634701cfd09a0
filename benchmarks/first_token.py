"""Times a new process from its start to its first token, less the making of its weights.

python benchmarks/first_token.py [--shape llama-3.1-8b]

It runs twice on one cache of programs, which is empty at first.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

PROMPT = 1024


def first_token(shape: str, started: float) -> None:
    """Two tokens are asked for, since a longer call too compiles decode before it shows one."""
    import jax

    import jaxllm

    device = jax.devices()[0]
    ready = time.time() - started
    params = jax.block_until_ready(jaxllm.init(jaxllm.Config.named(shape), jax.random.key(0)))
    start = time.time()
    (result,) = jaxllm.generate(params, [list(range(PROMPT))], max_new_tokens=2)
    spent = time.time() - start
    print(
        f"{ready + spent:.1f} s: {ready:.1f} to import and to open the {device.device_kind}, "
        f"{spent:.1f} to generate {result.token_ids}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--started", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.started:
        return first_token(args.shape, args.started)
    with tempfile.TemporaryDirectory() as folder:
        cache = {"XDG_CACHE_HOME": folder}
        for name in ("empty", "filled"):
            print(f"{name} cache: ", end="", flush=True)
            command = [
                sys.executable,
                __file__,
                f"--shape={args.shape}",
                f"--started={time.time()}",
            ]
            subprocess.run(command, env=os.environ | cache, check=True)


if __name__ == "__main__":
    main()
