"""The grouped matmul on Hopper, for plain and quantised experts, with the bias and the gate.

Grid: (tile of rows, tile of outputs), one warpgroup each, with the outputs running fastest so that
a tile's rows stay in L2. A block whose tile is not in use does nothing. As in the quantised matmul,
the weights are the wgmma's left operand and the rows its right, so that 8 rows waste nothing, and
the sums come out transposed. A block has one or two parts of 64 outputs: the gate's and those that
it gates, or two neighbours.

The warpgroup keeps several stages in flight. It waits on a stage's barrier before reading the
stage, and refills it only after the wgmma that read it has finished, and after a fence behind any
reads into registers. Two blocks share a multiprocessor, so one multiplies as the other waits.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.gemm.mosaic.dequantize import dequantize, in_unpacked_order
from pallas_kernels.gemm.weight import QuantizedWeight, Weight
from pallas_kernels.moe.gate import Gate
from pallas_kernels.moe.tiles import HEIGHTS, Tiles
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar, div, operand, rem
from pallas_kernels.mosaic.softmax import ROWS, load_column, scale_rows

STAGE_BYTES = 104 * 1024  # of all stages together
MOST_STAGES = 4


class _Experts(NamedTuple):
    """As one matrix, with all the experts' outputs in its rows."""

    values: Any
    by_group: tuple[Any, Any]  # the scales and the zero points of groups of inputs
    row_scales: Any
    bias: Any


class _Plan(NamedTuple):
    gate: Gate | None
    parts: int
    block: int  # a stage's inputs
    groups: int  # in a stage
    stages: int
    interpret: bool


@jax.jit(static_argnames="interpret")
def gather_rows(
    x: Float[Array, "tokens hidden"], tiles: Tiles, *, interpret: bool
) -> Float[Array, "tiles height hidden"]:
    """A block copies one row, and leaves it unwritten if its tile is not in use.

    Only tiles of 128 rows, which large steps have, use the kernel. XLA gathers the others.
    """
    (count, height), hidden = tiles.tokens.shape, x.shape[1]
    if height < HEIGHTS[-1] or hidden % 128:
        return x[tiles.tokens]

    def kernel(x_ref: Ref, tokens_ref: Ref, experts_ref: Ref, out_ref: Ref) -> None:
        tile, row = lax.axis_index("tile"), lax.axis_index("row")
        token = tokens_ref[tile, row]

        @pl.when(experts_ref[tile] >= 0)
        def _in_use() -> None:
            out_ref[tile, row] = x_ref[token]

    return make_kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((count, height, hidden), x.dtype),
        grid=(count, height),
        grid_names=("tile", "row"),
        name="gather_rows",
        interpret=interpret,
    )(x, tiles.tokens, tiles.experts)


@jax.jit(static_argnames=("gate", "interpret"))
def grouped_matmul(
    x: Float[Array, "tiles height inputs"],
    weight: Weight,
    bias: Float[Array, "experts ..."] | None,
    experts: Int[Array, " tiles"],
    gate: Gate | None = None,
    *,
    interpret: bool,
) -> Float[Array, "tiles height outputs"]:
    """Without a `gate`, the results have the outputs of both its matrices, one after the other."""
    tiles, height, inputs = x.shape
    outputs = weight.shape[-2] if gate else math.prod(weight.shape[1:-1])
    bias = None if bias is None else bias.ravel().astype(jnp.float32)
    weight = weight._as_matrix() if isinstance(weight, QuantizedWeight) else weight
    group_size = weight.group_size if isinstance(weight, QuantizedWeight) else None
    if not isinstance(weight, QuantizedWeight):
        matrix = _Experts(weight.reshape(-1, inputs), (None, None), None, bias)
    elif group_size:
        matrix = _Experts(weight.values, (weight.scales, weight.zeros), None, bias)
        x = in_unpacked_order(x.reshape(-1, inputs)).reshape(x.shape) if weight.is_int4 else x
    else:
        matrix = _Experts(weight.values, (None, None), weight.scales.astype(jnp.float32), bias)
    parts = 2 if gate or outputs % 128 == 0 else 1
    block = math.gcd(inputs, 128 if height < 64 else 64)
    groups = pl.cdiv(block, group_size) if group_size else 0
    stage_bytes = (parts * ROWS + height) * block * 2
    stages = min(MOST_STAGES, STAGE_BYTES // stage_bytes, inputs // block)
    return make_kernel(
        functools.partial(_kernel, _Plan(gate, parts, block, groups, stages, interpret)),
        out_type=jax.ShapeDtypeStruct((tiles, height, outputs), x.dtype),
        grid=(tiles * outputs // (ROWS if gate else parts * ROWS),),
        grid_names=("block",),
        name="grouped_matmul",
        interpret=interpret,
    )(x, matrix, experts)


def _kernel(plan: _Plan, x_ref: Ref, matrix: _Experts, experts_ref: Ref, out_ref: Ref) -> None:
    (_, height, outputs), width = out_ref.shape, ROWS if plan.gate else plan.parts * ROWS
    tile, column = (f(lax.axis_index("block"), outputs // width) for f in (div, rem))
    expert, first = experts_ref[tile], column * width

    @pl.when(expert >= 0)
    def _in_use() -> None:
        start, step = (2 * expert * outputs, outputs) if plan.gate else (expert * outputs, ROWS)
        starts = (pl.multiple_of(start + first + part * step, ROWS) for part in range(plan.parts))
        spans = [pl.ds(start, ROWS) for start in starts]
        ys = _sums(plan, x_ref.at[tile], matrix, spans)
        if matrix.row_scales is not None:
            ys = list(map(scale_rows, ys, (load_column(matrix.row_scales.at[s]) for s in spans)))
        if matrix.bias is not None:
            biases = (load_column(matrix.bias.at[span]) for span in spans)
            ys = [
                y + lax.broadcast_in_dim(b, y.shape, [0]) for y, b in zip(ys, biases, strict=True)
            ]
        ys = [plan.gate(*ys)] if plan.gate else ys

        def store(staging: Ref) -> None:
            for index, y in enumerate(ys):
                y = plgpu.layout_cast(y.astype(staging.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
                staging.at[index].transpose((1, 0))[...] = y
                plgpu.commit_smem()
                target = out_ref.at[tile, :, pl.ds(first + index * ROWS, ROWS)]
                plgpu.copy_smem_to_gmem(staging.at[index], target)
            plgpu.wait_smem_to_gmem(0)

        pl.run_scoped(store, operand((len(ys), height, ROWS), out_ref.dtype))


def _sums(
    plan: _Plan, x_ref: Ref, matrix: _Experts, spans: list[pl.Slice]
) -> list[Float32[Array, "64 height"]]:
    """The matrix's rows in each of `spans`, times the tile's rows."""
    (height, inputs), (_, parts, block, groups, stages, interpret) = x_ref.shape, plan
    steps, words = inputs // block, matrix.values.shape[1] * block // inputs

    def multiply(accs: list[Ref], xs: Ref, values: Ref, by_group: Any, ready: Ref) -> list[Array]:
        def fetch(step: Scalar | int, stage: Scalar | int) -> None:
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=ready.at[stage])
            copy(x_ref.at[:, pl.ds(step * block, block)], xs.at[stage])
            for part, span in enumerate(spans):
                copy(matrix.values.at[span, pl.ds(step * words, words)], values.at[stage, part])
                for source, target in zip(matrix.by_group, by_group, strict=True):
                    if source is not None:
                        own = pl.ds(div(jnp.int32(step * block), inputs // source.shape[0]), groups)
                        copy(source.at[own, span], target.at[stage, part, pl.ds(0, groups)])

        for stage in range(stages):
            fetch(stage, stage)

        @pl.loop(jnp.int32(0), jnp.int32(steps))
        def _(step: Scalar) -> None:
            stage = rem(step, stages)
            plgpu.barrier_wait(ready.at[stage])
            for part, acc in enumerate(accs):
                left = values.at[stage, part]
                if values.dtype != xs.dtype:
                    scales, zeros = (x if x is None else x.at[stage, part] for x in by_group)
                    left = dequantize(left, scales, zeros, groups, xs.dtype, interpret)
                plgpu.wgmma(acc, left, xs.at[stage].transpose((1, 0)))
            plgpu.commit_smem()
            plgpu.wgmma_wait(0)
            pl.when(step + stages < steps)(functools.partial(fetch, step + stages, stage))

        return [acc[...] for acc in accs]

    def with_accumulators(*buffers: Any) -> list[Array]:
        accs = [plgpu.ACC((ROWS, height), jnp.float32)] * parts
        return pl.run_scoped(lambda accs: multiply(accs, *buffers), accs)

    # Each part starts at a multiple of 128 bytes.
    padded = stages, parts, groups + groups % 2, ROWS
    copies = 1 + parts * (1 + len(jax.tree.leaves(matrix.by_group)))
    return pl.run_scoped(
        with_accumulators,
        operand((stages, height, block), x_ref.dtype),
        operand((stages, parts, ROWS, words), matrix.values.dtype),
        jax.tree.map(lambda ref: plgpu.SMEM(padded, ref.dtype), matrix.by_group),
        plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
    )
