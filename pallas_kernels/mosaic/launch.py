"""What a launch needs to know of the machine, real or interpreted."""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends import multiprocessors

RESIDENT = 2  # blocks of a split kernel whose buffers fit in one multiprocessor, as a rule


def split_count(blocks: int, most: int, resident: int = RESIDENT) -> int:
    """Into how many shares to cut the work of each of `blocks`, so that they fill the GPU once."""
    return max(1, min(resident * multiprocessors() // blocks, most))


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
