"""Runs `jaxllm convert` and reports its time and its peak anonymous memory. Linux only.

python benchmarks/convert.py SOURCE DEST [flags of jaxllm convert]
"""

import re
import subprocess
import sys
import time
from pathlib import Path

start, peak = time.perf_counter(), 0
with subprocess.Popen([sys.executable, "-m", "jaxllm", "convert", *sys.argv[1:]]) as process:
    while process.poll() is None:
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = max(peak, int(found[1]) * 1024)
        time.sleep(0.005)
if process.returncode:
    sys.exit(process.returncode)
print(f"{time.perf_counter() - start:.1f} s, peak anonymous memory {peak / 1e9:.2f} GB")
