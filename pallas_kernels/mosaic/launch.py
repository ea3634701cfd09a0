"""How a kernel is launched, on a GPU or in the interpreter."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backends import multiprocessors

RESIDENT = 2  # blocks of a split kernel whose buffers fit in one multiprocessor, as a rule


def split_count(blocks: int, most: int, resident: int = RESIDENT) -> int:
    """Into how many shares to cut the work of each of `blocks`, so that they fill the GPU once."""
    return max(1, min(resident * multiprocessors() // blocks, most))


def as_one_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a function that makes mutable arrays (`jax.new_ref`) in one piece.

    Under `grad`, `scan` and `checkpoint` would part such an array's making from its use, and fail.
    They treat a `custom_vmap` as one operation, so the function is wrapped in one.
    """
    whole = jax.custom_batching.custom_vmap(function)

    @whole.def_vmap
    def _(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
        out = as_one_op(jax.vmap(function, axes, axis_size=size))(*args)
        return out, jax.tree.map(lambda _: True, out)

    return whole


def make_kernel(
    body: Callable[..., None],
    *,
    name: str,
    interpret: bool,
    prefetch: Callable[..., None] | None = None,
    reduces_across_warps: bool = False,
    **options: Any,
) -> Callable[..., Any]:
    """`plgpu.kernel`, with a programmatic dependent launch.

    Its blocks may start while the kernel before still runs. They then wait until that one has ended
    and its writes can be seen. Since every kernel waits, all earlier ones have ended too.

    Args:
        prefetch: Is called before that wait, with the arguments of `body`. It may only bring data
            into L2, which is coherent, so no stale value can be read from there later.
        reduces_across_warps: Sets scratch aside for that. A reduction along a row needs none.
    """

    def started_early(*refs: Any, **named: Any) -> None:
        plgpu.griddepcontrol_launch_dependents()
        if prefetch:
            prefetch(*refs, **named)
        plgpu.griddepcontrol_wait()
        body(*refs, **named)

    scratch = 2048 if reduces_across_warps else 0
    return plgpu.kernel(
        body if interpret else started_early,  # the interpreter runs one kernel at a time
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=scratch),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        **options,
    )
