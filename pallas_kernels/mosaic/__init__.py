"""Kernels for Hopper GPUs, in Pallas Mosaic GPU."""

from pallas_kernels.mosaic.decode import paged_decode
from pallas_kernels.mosaic.linear import linear
from pallas_kernels.mosaic.mla import mla_decode
from pallas_kernels.mosaic.move_rows import move_rows
from pallas_kernels.mosaic.prefill import paged_prefill
from pallas_kernels.mosaic.scaled_linear import scaled_linear
from pallas_kernels.mosaic.summaries import score_summaries
from pallas_kernels.mosaic.thresholds import thresholds
from pallas_kernels.mosaic.top_k import top_k
from pallas_kernels.mosaic.turn_and_write import turn_and_write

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
    "turn_and_write",
]
