"""Attention for Hopper GPUs, in Pallas Mosaic GPU."""

from pallas_kernels.attention.mosaic.backward import ragged_backward
from pallas_kernels.attention.mosaic.decode import paged_decode, plan_cascade
from pallas_kernels.attention.mosaic.mla import mla_decode
from pallas_kernels.attention.mosaic.prefill import paged_prefill
from pallas_kernels.attention.mosaic.received import received_attention

__all__ = [
    "mla_decode",
    "paged_decode",
    "paged_prefill",
    "plan_cascade",
    "ragged_backward",
    "received_attention",
]
