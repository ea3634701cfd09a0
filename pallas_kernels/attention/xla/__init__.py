"""Attention in `jax.numpy`, for any device and any float type."""

from pallas_kernels.attention.xla.backward import ragged_backward
from pallas_kernels.attention.xla.decode import paged_decode
from pallas_kernels.attention.xla.prefill import paged_prefill
from pallas_kernels.attention.xla.received import received_attention

mla_decode = paged_decode  # its keys say that they hold their values

__all__ = ["mla_decode", "paged_decode", "paged_prefill", "ragged_backward", "received_attention"]
