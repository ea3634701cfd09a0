"""Attention and matmuls for JAX: Pallas Mosaic GPU kernels, with twins in Triton and in XLA."""

from pallas_kernels.attention import (
    cascade_decode,
    merge_attention,
    mla_decode,
    paged_attention,
    paged_decode,
    paged_prefill,
    plan_cascade,
    ragged_attention,
    received_attention,
)
from pallas_kernels.gemm import Norm, QuantizedWeight, matmul
from pallas_kernels.kv_cache import apply_rope, paged_append, rewind
from pallas_kernels.moe import fused_experts, route
from pallas_kernels.quantize import quantize_nvfp4
from pallas_kernels.recurrent import StateSlots, causal_conv, gated_delta_decode, gated_delta_rule
from pallas_kernels.sparse import score_summaries, sparse_decode, top_k

__all__ = [
    "Norm",
    "QuantizedWeight",
    "StateSlots",
    "apply_rope",
    "cascade_decode",
    "causal_conv",
    "fused_experts",
    "gated_delta_decode",
    "gated_delta_rule",
    "matmul",
    "merge_attention",
    "mla_decode",
    "paged_append",
    "paged_attention",
    "paged_decode",
    "paged_prefill",
    "plan_cascade",
    "quantize_nvfp4",
    "ragged_attention",
    "received_attention",
    "rewind",
    "route",
    "score_summaries",
    "sparse_decode",
    "top_k",
]
