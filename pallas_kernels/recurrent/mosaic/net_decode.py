"""A delta net's small steps for one token of each sequence, for which XLA would start six kernels.

Grid: (sequence, key head), one warpgroup each, so no two blocks share a part of either state. While
the first tiles of its value heads' states arrive, it convolves and finds the decays and the betas.

A tile changes in its stage and leaves from there. The warpgroup waits on a stage's barrier before
reading the stage, and refills the stage only after the copy out of it has read it. A fence follows
every store to shared memory.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.backends import multiprocessors
from pallas_kernels.mosaic.launch import as_one_op, make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar, div, load_vector, operand, rem
from pallas_kernels.mosaic.softmax import ROWS, column, load_column
from pallas_kernels.recurrent.delta_net import (
    HEAD_SIZE,
    QKVZ,
    DeltaNetWeights,
    Hidden,
    LastInputs,
    Values,
)
from pallas_kernels.recurrent.mosaic.convolution import convolved, silu
from pallas_kernels.recurrent.mosaic.decode import Direction, advanced
from pallas_kernels.recurrent.operands import States
from pallas_kernels.recurrent.states import StateSlots

PARTS = HEAD_SIZE // ROWS  # the tiles of a value head's state

type _Pools = tuple[LastInputs, States]


class _Buffers(NamedTuple):
    tiles: Ref
    ready: Ref
    mixed: Ref
    out: Ref


class _Place(NamedTuple):
    head: Scalar
    read: Scalar
    write: Scalar

    @property
    def source(self) -> Scalar:
        """A sequence that has no state yet loads from its own slot, which counts as zeros."""
        return jnp.where(self.read < 0, self.write, self.read)

    def or_zeros(self, loaded: Array) -> Array:
        return jnp.where(jnp.full(loaded.shape, self.read) < 0, 0.0, loaded)


@jax.jit(static_argnames="interpret")
def delta_net_decode(
    net: DeltaNetWeights,
    x: Hidden,
    qkvz: QKVZ,
    pools: _Pools,
    slots: StateSlots,
    *,
    interpret: bool,
) -> tuple[Values, _Pools]:
    (batch, heads, _), width = qkvz.shape, net.conv_kernel.shape[1]
    # With many thread blocks, three that share a multiprocessor hide more than further stages do.
    stages = min(net.group * PARTS, 4 if batch * heads <= multiprocessors() else 2)
    shared = _Buffers(
        tiles=operand((stages, ROWS, HEAD_SIZE), jnp.float32),
        ready=plgpu.Barrier(num_barriers=stages),
        mixed=plgpu.SMEM((width,), x.dtype),
        out=plgpu.SMEM((net.group * HEAD_SIZE,), jnp.float32),
    )
    kernel = make_kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct((batch, heads * net.group, HEAD_SIZE), x.dtype),
        scratch_types={"shared": shared},
        grid=(batch * heads,),
        grid_names=("block",),
        name="delta_net_decode",
        interpret=interpret,
        reduces_across_warps=True,
    )

    @as_one_op
    def run(pools: _Pools, *inputs: Array) -> tuple[Values, _Pools]:
        refs = jax.tree.map(jax.new_ref, pools)
        return kernel(*inputs, *refs), jax.tree.map(jax.freeze, refs)

    return run(pools, net, x, qkvz, slots)


def _kernel(
    net: DeltaNetWeights,
    x_ref: Ref,
    qkvz_ref: Ref,
    slots: StateSlots,
    last_inputs_ref: Ref,
    states_ref: Ref,
    out_ref: Ref,
    *,
    shared: _Buffers,
) -> None:
    sequence, head = (f(lax.axis_index("block"), qkvz_ref.shape[1]) for f in (div, rem))
    place = _Place(head, slots.read[sequence], slots.write[sequence])
    qkvz, width = qkvz_ref.at[sequence, head], shared.mixed.shape[0]
    outs = [out_ref.at[sequence, head * net.group + member] for member in range(net.group)]

    @pl.when(place.write < 0)
    def _skip() -> None:
        for out in outs:
            out[...] = jnp.zeros(out.shape, out.dtype)

    @pl.when(place.write >= 0)
    def _step() -> None:
        for tile in range(shared.tiles.shape[0]):
            _fetch(net, place, states_ref, shared, tile)
        zs = [
            load_vector(qkvz.at[pl.ds(width + m * HEAD_SIZE, HEAD_SIZE)]) for m in range(len(outs))
        ]
        gain = load_vector(net.out_norm.scale) + net.out_norm.offset
        gates = _convolve_and_project(net, place, x_ref.at[sequence], qkvz, last_inputs_ref, shared)
        _advance(net, place, gates, states_ref, shared)
        for member, (z, out) in enumerate(zip(zs, outs, strict=True)):
            y = load_vector(shared.out.at[pl.ds(member * HEAD_SIZE, HEAD_SIZE)])
            y *= lax.rsqrt((y * y).sum() / HEAD_SIZE + net.out_norm.epsilon)
            out[...] = (y * gain * silu(z)).astype(out.dtype)
        plgpu.wait_smem_to_gmem(0)


def _convolve_and_project(
    net: DeltaNetWeights, place: _Place, x_ref: Ref, qkvz_ref: Ref, pool: Ref, shared: _Buffers
) -> list[tuple[Float32[Array, " rows"], Float32[Array, " rows"]]]:
    """Leaves the mixed channels in shared memory, and returns each value head's decay and beta.

    All loads come before the first store or sum, so that they are in flight together.
    """
    refs: Ref = net
    head, (_, width, size) = place.head, net.conv_kernel.shape
    own, load = pl.ds(head * width, width), functools.partial(load_vector, vector=1)
    old = [load(pool.at[place.source, lag, own]) for lag in range(size - 1)]
    window = [
        *map(place.or_zeros, old),
        load(qkvz_ref.at[pl.ds(0, width)]),
    ]
    taps = [load(refs.conv_kernel.at[head, :, tap]) for tap in range(size)]
    x, rows = load_vector(x_ref), [load_vector(refs.ba.at[head, i]) for i in range(2 * net.group)]
    scaled = x * (load_vector(net.norm.scale) + net.norm.offset) if net.norm else x
    v_heads = [head * net.group + member for member in range(net.group)]
    constants = [[y[h].astype(jnp.float32) for y in (net.a_log, net.dt_bias)] for h in v_heads]

    shared.mixed[...] = convolved(window, taps).astype(shared.mixed.dtype)
    for lag, last in enumerate(window[1:]):
        pool[place.write, lag, own] = last.astype(pool.dtype)
    plgpu.commit_smem()

    factor = lax.rsqrt((x * x).sum() / len(x) + net.norm.epsilon) if net.norm else 1.0
    ba, gates = [(scaled * row).sum() * factor for row in rows], []
    for b, a, (a_log, dt_bias) in zip(ba, ba[net.group :], constants, strict=False):
        a = column(a + dt_bias)
        softplus = jnp.maximum(a, 0) + jnp.log(1 + jnp.exp(-abs(a)))
        gates.append((jnp.exp(-jnp.exp(column(a_log)) * softplus), 1 / (1 + jnp.exp(column(-b)))))
    return gates


def _advance(
    net: DeltaNetWeights,
    place: _Place,
    gates: list[tuple[Array, Array]],
    pool: Ref,
    shared: _Buffers,
) -> None:
    """Takes each tile of the states through the token, and leaves the outputs in shared memory."""
    q, k = (Direction.of(shared.mixed.at[pl.ds(n * HEAD_SIZE, HEAD_SIZE)]) for n in (0, 1))
    stages, tiles = shared.tiles.shape[0], net.group * PARTS
    for tile in range(tiles):
        stage = shared.tiles.at[tile % stages]
        v = load_column(shared.mixed.at[pl.ds(2 * HEAD_SIZE + tile * ROWS, ROWS)])
        plgpu.barrier_wait(shared.ready.at[tile % stages])
        state = place.or_zeros(plgpu.load(stage, layout=plgpu.Layout.WGMMA))
        state, out = advanced(state, q, k, v, *gates[tile // PARTS])
        stage[...], shared.out[pl.ds(tile * ROWS, ROWS)] = state, out
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(stage, _tile(net, pool, place.write, place.head, tile))
        if tile + stages < tiles:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            _fetch(net, place, pool, shared, tile + stages)


def _fetch(net: DeltaNetWeights, place: _Place, pool: Ref, shared: _Buffers, tile: int) -> None:
    source, stage = _tile(net, pool, place.source, place.head, tile), tile % shared.tiles.shape[0]
    plgpu.copy_gmem_to_smem(source, shared.tiles.at[stage], shared.ready.at[stage])


def _tile(net: DeltaNetWeights, pool: Ref, slot: Scalar, head: Scalar, tile: int) -> Ref:
    return pool.at[slot, head * net.group + tile // PARTS, pl.ds(tile % PARTS * ROWS, ROWS)]
