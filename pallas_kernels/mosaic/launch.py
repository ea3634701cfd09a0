"""What a launch needs to know of the machine, real or interpreted."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends import multiprocessors

RESIDENT = 2  # blocks of a split kernel whose buffers fit in one multiprocessor, as a rule


def split_count(blocks: int, most: int, resident: int = RESIDENT) -> int:
    """Into how many shares to cut the work of each of `blocks`, so that they fill the GPU once."""
    return max(1, min(resident * multiprocessors() // blocks, most))


def indivisible(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a function that makes references in one piece.

    Under `grad`, `scan` and `checkpoint` would part a reference's making from its use, and fail.
    """
    whole = jax.custom_batching.custom_vmap(function)

    @whole.def_vmap
    def _(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
        out = indivisible(jax.vmap(function, axes, axis_size=size))(*args)
        return out, jax.tree.map(lambda _: True, out)

    return whole


def launch_options(
    name: str, interpret: bool, reduces_across_warps: bool = False
) -> dict[str, Any]:
    """A reduction along a row stays within a warp, and needs no scratch."""
    scratch = 2048 if reduces_across_warps else 0
    return {
        "kernel_name": name,
        "compiler_params": plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=scratch),
        "interpret": plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    }
