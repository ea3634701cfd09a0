"""The kernels' twins in `jax.numpy`, for any device and any float type."""

from pallas_kernels.xla.decode import paged_decode
from pallas_kernels.xla.linear import linear, scaled_linear
from pallas_kernels.xla.move_rows import move_rows
from pallas_kernels.xla.prefill import paged_prefill
from pallas_kernels.xla.summaries import score_summaries
from pallas_kernels.xla.thresholds import thresholds
from pallas_kernels.xla.top_k import top_k

mla_decode = paged_decode  # its keys say that they hold their values

__all__ = [
    "linear",
    "mla_decode",
    "move_rows",
    "paged_decode",
    "paged_prefill",
    "scaled_linear",
    "score_summaries",
    "thresholds",
    "top_k",
]
