"""Paged attention for JAX: Pallas Mosaic GPU kernels, each with a twin in plain XLA."""

from pallas_kernels.attention import paged_decode, paged_prefill
from pallas_kernels.drafts import rewind
from pallas_kernels.sparse import score_summaries, sparse_decode, top_k

__all__ = ["paged_decode", "paged_prefill", "rewind", "score_summaries", "sparse_decode", "top_k"]
