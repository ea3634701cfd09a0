"""Runs `jaxllm batch` on more and more rows. Time should follow them, and memory should not.

python benchmarks/batch_scaling.py MODEL
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Otherwise only the first job would compile, and the others would seem quicker and smaller.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

for rows in (1000, 10_000, 100_000):
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            for row in range(rows):
                tokens = [row // 50**place % 50 for place in range(8)]
                print(json.dumps({"id": row, "token_ids": tokens}), file=file)
        flags = ["-q", "--max-new-tokens", "8", "--ignore-eos"]
        start = time.perf_counter()
        command = [
            sys.executable,
            "-m",
            "jaxllm",
            "batch",
            sys.argv[1],
            str(source),
            "-o",
            str(out),
        ]
        _, status, usage = os.wait4(subprocess.Popen(command + flags).pid, 0)
        seconds = time.perf_counter() - start
        with out.open() as file:
            if status or [json.loads(line)["id"] for line in file] != list(range(rows)):
                raise AssertionError("the job failed")
    print(f"{rows} rows: {seconds:.1f} s, peak memory {usage.ru_maxrss / 1e3:.0f} MB", flush=True)
