"""A delta net's convolution and its SiLU, for packed prompts.

Grid: (run of tokens, key head), one warpgroup each. It slides a window of the last inputs along its
tokens, and replaces the window where a sequence begins. So it starts a window's length early.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, div, load_vector, rem
from pallas_kernels.recurrent.delta_net import QKVZ
from pallas_kernels.slots import sequence_of_rows

RUN = 8

type _Channels = Float32[Array, " channels"]


@jax.jit(static_argnames="interpret")
def delta_net_conv(
    qkvz: QKVZ,
    taps: Float[Array, "size heads*mixed"],
    starts: Int[Array, " batch+1"],
    before: Float[Array, "batch size-1 heads*mixed"],
    *,
    interpret: bool,
) -> Float[Array, "tokens heads mixed"]:
    (count, heads, _), runs = qkvz.shape, pl.cdiv(len(qkvz), RUN)
    owners = sequence_of_rows(starts, runs * RUN)
    begins = jnp.where(starts[owners] == jnp.arange(runs * RUN), owners, -1)
    begins = jnp.pad(begins, (len(taps) - 1, 0), constant_values=-1)
    return make_kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct((runs * RUN, heads, taps.shape[1] // heads), qkvz.dtype),
        grid=(runs * heads,),
        grid_names=("block",),
        name="delta_net_conv",
        interpret=interpret,
    )(qkvz, taps, begins, before)[:count]


def _kernel(qkvz_ref: Ref, taps_ref: Ref, begins_ref: Ref, before_ref: Ref, out_ref: Ref) -> None:
    """`begins_ref` has the sequence that begins at each row, or -1."""
    (_, heads, width), reach = out_ref.shape, before_ref.shape[1]
    run, head = (f(lax.axis_index("block"), heads) for f in (div, rem))
    own, rows = pl.ds(head * width, width), [run * RUN + i for i in range(-reach, RUN)]

    def state_of(sequence: Int[Array, ""]) -> list[_Channels]:
        return [load_vector(before_ref.at[sequence, lag, own]) for lag in range(reach)]

    # All loads come before the first store, so that they are in flight together.
    inside = (jnp.minimum(jnp.maximum(row, 0), qkvz_ref.shape[0] - 1) for row in rows)
    inputs = [load_vector(qkvz_ref.at[row, head, pl.ds(0, width)]) for row in inside]
    taps = [load_vector(taps_ref.at[tap, own]) for tap in range(reach + 1)]
    begins, window = [begins_ref[row + reach] for row in rows], inputs[:reach]
    for index, (row, x, sequence) in enumerate(zip(rows, inputs, begins, strict=True)):
        window = [*lax.cond(sequence >= 0, functools.partial(state_of, sequence), window.copy), x]
        if index >= reach:
            out_ref[row, head] = convolved(window, taps).astype(out_ref.dtype)
        window = window[1:]


def convolved(window: Sequence[_Channels], taps: Sequence[_Channels]) -> _Channels:
    return silu(functools.reduce(jnp.add, map(jnp.multiply, window, taps)))


def silu(x: _Channels) -> _Channels:
    return x / (1 + jnp.exp(-x))
