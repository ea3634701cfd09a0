"""The attention that keys receive. Its scores are transposed, so that a key's lie in one row.

Grid: a few thread blocks for each multiprocessor, one warpgroup each, which take the jobs in turn.
A job holds a block of one KV head's keys, and the queries of each head in the group stream past it
through two stages. No two jobs write the same slots.

The warpgroup waits on a stage's barrier before it reads the stage, and refills it only when those
reads have ended. A job's output has left shared memory before the next job begins.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.attention.mosaic.schedule import padded_rows
from pallas_kernels.attention.operands import AttentionConfig, PagedKV, as_operand
from pallas_kernels.backends import multiprocessors
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import as_one_op, make_kernel
from pallas_kernels.mosaic.pages import TILE_ROWS, Blocks, Ref, Scalar, div, operand, rem, unpack
from pallas_kernels.mosaic.softmax import LOG2_E, ROWS

BLOCK = 64  # queries in a step
STAGES = 2
RESIDENT = 4  # thread blocks of a multiprocessor, which hide each other's waits

type _Tile = Float32[Array, "rows block"]


class _Operands(NamedTuple):
    q: Ref  # [tokens, q_heads, d]
    lse: Ref  # [q_heads, tokens], in base 2
    keys: PagedKV
    q_starts: Int[Array, " batch+1"]
    first_blocks: Int[Array, " batch+1"]  # the sequences' blocks of keys, counted through
    config: AttentionConfig


class _Buffers(NamedTuple):
    keys: Ref
    keys_ready: Ref
    q: Ref
    lse: Ref
    ready: Ref  # for a stage of both
    out: Ref
    unpacked: list[Ref]  # the keys, if they are fp8


@jax.jit(static_argnames=("reduce", "interpret"))
def received_attention(
    q: Float[Array, "tokens q_heads d"],
    keys: PagedKV,
    q_starts: Int[Array, " batch+1"],
    lse: Float32[Array, "tokens q_heads"],
    config: AttentionConfig,
    *,
    reduce: str,
    interpret: bool,
) -> Float32[Array, "pages kv_heads page_size"]:
    keys, q = keys.as_pools(), padded_rows(as_operand(q, keys.k), BLOCK)
    blocks, d = Blocks(ROWS, keys.page_size, keys.pages), q.shape[2]
    counts = jnp.where(jnp.diff(q_starts) > 0, pl.cdiv(keys.lens, jnp.int32(ROWS)), 0)
    lse = jnp.pad(lse.T * LOG2_E, ((0, 0), (0, len(q) - len(lse) + BLOCK)))
    grid = 2 if interpret else RESIDENT * multiprocessors()
    shared = _Buffers(
        keys=blocks.ring(1, keys.k),
        keys_ready=blocks.barriers(1),
        q=operand((STAGES, BLOCK, d), q.dtype),
        lse=plgpu.SMEM((STAGES, BLOCK), jnp.float32),
        ready=plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        out=plgpu.SMEM((ROWS,), jnp.float32),
        unpacked=[operand((ROWS, d), q.dtype)] * blocks.needs_unpacking(keys.k),
    )
    kernel = make_kernel(
        functools.partial(_kernel, blocks, grid, reduce),
        out_type=(),
        scratch_types={"shared": shared},
        grid=(grid,),
        grid_names=("block",),
        name="received_attention",
        interpret=interpret,
    )

    @as_one_op
    def run(operands: _Operands) -> Array:
        out = jax.new_ref(jnp.zeros(keys.k.shape[:3], jnp.float32))
        kernel(operands, out)
        return jax.freeze(out)

    first_blocks = jnp.pad(counts.cumsum(dtype=jnp.int32), (1, 0))
    return run(_Operands(q, lse, keys, q_starts, first_blocks, config))


def _kernel(
    blocks: Blocks, grid: int, reduce: str, refs: _Operands, out_ref: Ref, *, shared: _Buffers
) -> None:
    heads, batch = out_ref.shape[1], refs.keys.lens.shape[0]

    @pl.loop(lax.axis_index("block"), refs.first_blocks[batch] * heads, step=grid)
    def _(job: Scalar) -> None:
        block, head, sequence = div(job, heads), rem(job, heads), jnp.int32(0)
        for bit in reversed(range(batch.bit_length())):  # a binary search
            later = jnp.minimum(sequence + (1 << bit), batch)
            sequence = jnp.where(refs.first_blocks[later] <= block, later, sequence)
        slot, kv_len = (block - refs.first_blocks[sequence]) * ROWS, refs.keys.lens[sequence]
        runs = blocks.locate(refs.keys.table.at[sequence], slot, kv_len)
        blocks.fetch(refs.keys.k, head, runs, shared.keys.at[0], shared.keys_ready.at[0])
        shared.out[...] = _received(refs, shared, reduce, sequence, head, slot)
        plgpu.commit_smem()
        for index, (page, row) in enumerate(runs):
            source = shared.out.at[pl.ds(index * blocks.run, blocks.run)]
            target = out_ref.at[page, head, pl.ds(pl.multiple_of(row, blocks.run), blocks.run)]
            send = functools.partial(plgpu.copy_smem_to_gmem, source, target)
            pl.when(slot + index * blocks.run < kv_len)(send)
        plgpu.wait_smem_to_gmem(0)


def _received(
    refs: _Operands, shared: _Buffers, reduce: str, sequence: Scalar, head: Scalar, slot: Scalar
) -> Float32[Array, " rows"]:
    """By the block of keys from `slot` on."""
    group, causal = refs.q.shape[1] // refs.keys.k.shape[1], refs.config.causal
    start, stop = refs.q_starts[sequence], refs.q_starts[sequence + 1]
    live = refs.keys.lens[sequence] - slot
    own = stop - live  # the row of the query that stands at the block's first key
    first = div(jnp.maximum(start, own) if causal else start, TILE_ROWS) * TILE_ROWS
    steps = div(stop - first + (BLOCK - 1), BLOCK) * group

    def fetch(step: Scalar) -> None:
        @pl.when(step < steps)
        def _() -> None:
            stage, q_head = rem(step, STAGES), head * group + rem(step, group)
            rows = pl.ds(pl.multiple_of(first + div(step, group) * BLOCK, TILE_ROWS), BLOCK)
            ready = shared.ready.at[stage]
            plgpu.copy_gmem_to_smem(refs.q.at[rows, q_head], shared.q.at[stage], ready)
            plgpu.copy_gmem_to_smem(refs.lse.at[q_head, rows], shared.lse.at[stage], ready)

    for step in range(STAGES):
        fetch(jnp.int32(step))
    plgpu.barrier_wait(shared.keys_ready.at[0])
    (keys,) = shared.unpacked or [shared.keys.at[0]]
    if shared.unpacked:
        unpack(shared.keys.at[0], keys)

    def add(step: Scalar, total: _Tile) -> _Tile:
        stage, row = rem(step, STAGES), first + div(step, group) * BLOCK

        def matmul(acc: Ref) -> _Tile:
            plgpu.wgmma(acc, keys, shared.q.at[stage].transpose((1, 0)))
            return acc[...]

        def hide(weights: _Tile) -> _Tile:
            key, query = softmax.indices(0, row, BLOCK)
            earliest = jnp.maximum(own + key, start) if causal else start
            return jnp.where((key < live) & (query >= earliest) & (query < stop), weights, 0.0)

        plgpu.barrier_wait(shared.ready.at[stage])
        scores = pl.run_scoped(matmul, plgpu.ACC((ROWS, BLOCK), jnp.float32))
        lse = plgpu.load(shared.lse.at[stage], layout=plgpu.Layout.WGMMA.reduce(0))
        plgpu.commit_smem()  # that plain read comes before the copy
        fetch(step + STAGES)
        scores *= refs.config.scales()[0] * LOG2_E
        weights = jnp.exp2(scores - lax.broadcast_in_dim(lse, scores.shape, [1]))
        edge = (live < ROWS) | (row < start) | (row + BLOCK > stop)
        weights = lax.cond(
            edge | (row < own + ROWS) if causal else edge, hide, lambda x: x, weights
        )
        return total + weights if reduce == "sum" else jnp.maximum(total, weights)

    return getattr(lax.fori_loop(jnp.int32(0), steps, add, softmax.zeros(BLOCK)), reduce)(axis=1)
