"""The arrays of the ops that merge and quantise results."""

from typing import Any

from pallas_kernels.checks import FLOATS, check_float, check_rank, static_int


def check_partials(outs: Any, lses: Any) -> None:
    for name, parts in (("outs", outs), ("lses", lses)):
        listed = isinstance(parts, list | tuple) and all(hasattr(x, "shape") for x in parts)
        if not (listed or bool(getattr(parts, "shape", ()))) or not len(parts):
            raise TypeError(f"{name} must be a list of arrays, or an array, with an entry per part")
    shapes = [
        [x.shape for x in p] if isinstance(p, list | tuple) else [p.shape[1:]] * len(p)
        for p in (outs, lses)
    ]
    if len(set(shapes[0])) > 1 or not shapes[0][0] or [s[:-1] for s in shapes[0]] != shapes[1]:
        raise ValueError(
            "the outs must be alike, and each needs an LSE of its shape less the last axis, but "
            f"their shapes are {shapes[0]} and {shapes[1]}"
        )
    for out in outs if isinstance(outs, list | tuple) else [outs]:
        check_float("outs", out, FLOATS)


def check_nvfp4(x: Any, start_row: int | None) -> None:
    if getattr(x, "ndim", 0) < 3:
        check_rank("x", x, "tokens, heads, d")
    check_float("x", x, FLOATS)
    if x.shape[-1] % 2 or x.shape[-2] * x.shape[-1] % 16 or 0 in x.shape[-2:]:
        raise ValueError(
            "NVFP4 needs an even head size, and a multiple of 16 values in a token's heads, "
            f"not {x.shape[-2]} x {x.shape[-1]}"
        )
    if start_row is not None:
        static_int("the start row of NVFP4's scales", start_row, least=0)
