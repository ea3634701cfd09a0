"""Adds up a GPU's trace by the kind of op."""

import re
from collections import defaultdict

from jax.profiler import ProfileData

# Each pattern is matched against a kernel's name and its named scopes. The first that fits counts.
KINDS = {
    "drafting": "drafting",
    "sampling": "sampling",
    # Not the top-k among experts.
    "selection": "score_summaries|(?<!routing)/top_k|eviction|received_attention",
    "cache writes": "cache_write|rewind|input_scatter_fusion",
    "attention": "paged_|sparse_decode|mla_decode|ragged_attention",
    "matmuls": "matmul|routing|experts|dot_general|gemm|gemv|nvjet",
}


def seconds_by_kind(trace: ProfileData) -> dict[str, float]:
    """On the first GPU, from its first kernel to its last. Empty if the trace has no GPU."""
    gpu = next((plane for plane in trace.planes if plane.name.startswith("/device:GPU")), None)
    streams = [line for line in gpu.lines if line.name.startswith("Stream")] if gpu else []
    kernels = sorted((e for line in streams for e in line.events), key=lambda e: e.start_ns)
    nanoseconds, busy_until = defaultdict[str, float](float), kernels[0].start_ns if kernels else 0
    for kernel in kernels:
        nanoseconds["gaps"] += max(kernel.start_ns - busy_until, 0)
        # Where kernels overlap, the time counts once, for the one that began first.
        own = max(kernel.end_ns - max(kernel.start_ns, busy_until), 0)
        nanoseconds[_kind(f"{dict(kernel.stats).get('name', '')}/{kernel.name}")] += own
        busy_until = max(busy_until, kernel.end_ns)
    return {kind: time / 1e9 for kind, time in sorted(nanoseconds.items(), key=lambda x: -x[1])}


def _kind(path: str) -> str:
    return next((kind for kind, pattern in KINDS.items() if re.search(pattern, path)), "other")
