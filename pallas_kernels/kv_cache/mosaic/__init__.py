"""Cache writes for Hopper GPUs, in Pallas Mosaic GPU."""

from pallas_kernels.kv_cache.mosaic.move_rows import move_rows
from pallas_kernels.kv_cache.mosaic.rope_and_append import rope_and_append
from pallas_kernels.kv_cache.mosaic.split_and_rotate import split_and_rotate
from pallas_kernels.kv_cache.mosaic.write_pages import write_pages

__all__ = ["move_rows", "rope_and_append", "split_and_rotate", "write_pages"]
