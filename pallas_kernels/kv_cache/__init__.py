"""Writing to a paged cache and reading it, and the speculative rewind."""

from pallas_kernels.kv_cache.append import paged_append, rope_and_append, write_pages
from pallas_kernels.kv_cache.rope import HeadNorm, apply_rope, split_and_rotate
from pallas_kernels.kv_cache.speculative import rewind
from pallas_kernels.quantize import saturate
from pallas_kernels.slots import gather_pages, sequence_of_rows, write_slots

__all__ = [
    "HeadNorm",
    "apply_rope",
    "gather_pages",
    "paged_append",
    "rewind",
    "rope_and_append",
    "saturate",
    "sequence_of_rows",
    "split_and_rotate",
    "write_pages",
    "write_slots",
]
