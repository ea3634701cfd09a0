"""Paged, ragged and latent attention."""

from pallas_kernels.attention.append_and_attend import paged_attention, split_mixed_batch
from pallas_kernels.attention.merge import merge_attention
from pallas_kernels.attention.operands import INVARIANT_BLOCK
from pallas_kernels.attention.ops import (
    cascade_decode,
    mla_decode,
    paged_decode,
    paged_prefill,
    plan_cascade,
    ragged_attention,
)
from pallas_kernels.attention.received import received_attention
from pallas_kernels.attention.score_mod import ScoreMod, TracedScoreMod
from pallas_kernels.attention.support import latent_unsupported, paged_unsupported

__all__ = [
    "INVARIANT_BLOCK",
    "ScoreMod",
    "TracedScoreMod",
    "cascade_decode",
    "latent_unsupported",
    "merge_attention",
    "mla_decode",
    "paged_attention",
    "paged_decode",
    "paged_prefill",
    "paged_unsupported",
    "plan_cascade",
    "ragged_attention",
    "received_attention",
    "split_mixed_batch",
]
