"""Parts the fused heads, with any norms and RoPE, in one kernel, and joins their gradients in one.

Grid: (token, up to four KV heads), one warpgroup each. A block of the backward pass takes `RUN`
tokens in turn, and leaves their part of the gains' gradients for XLA to add up.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.gemm import Norm
from pallas_kernels.kv_cache.mosaic.head_rows import HeadRows, Row, norm_factors, rotated
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar
from pallas_kernels.mosaic.softmax import scale_rows

RUN = 8

type _Norms = tuple[Norm, ...] | None


@functools.partial(jax.custom_vjp, nondiff_argnames=("interpret",))
def split_and_rotate(
    fused: Float[Array, "tokens kv_heads group+2 d"],
    norms: _Norms,
    cos: Float32[Array, "tokens pairs"],
    sin: Float32[Array, "tokens pairs"],
    interpret: bool,
) -> list[Float[Array, "tokens kv_heads _ d"]]:
    tokens, kv_heads, rows, d = fused.shape
    shapes = [(tokens, kv_heads, count, d) for count in (rows - 2, 1, 1)]
    return make_kernel(
        _split,
        out_type=[jax.ShapeDtypeStruct(shape, fused.dtype) for shape in shapes],
        grid=(HeadRows(kv_heads, cos.shape[1]).blocks(tokens),),
        grid_names=("block",),
        name="split_and_rotate",
        interpret=interpret,
    )(fused, norms, cos, sin)


def _each_row(parts: Any, token: Scalar, heads: pl.Slice) -> list[Ref]:
    return [ref.at[token, heads, row] for ref in parts for row in range(ref.shape[2])]


def _split(fused_ref: Ref, norms: _Norms, cos_ref: Ref, sin_ref: Ref, *out_refs: Ref) -> None:
    token, heads = (rows := HeadRows(fused_ref.shape[1], cos_ref.shape[1])).own()
    *queries, key, value = map(rows.load, _each_row([fused_ref], token, heads))
    (q_norm, k_norm, *_), angles = norms or (None, None), (cos_ref.at[token], sin_ref.at[token])
    queries = rows.normed_and_rotated(queries, q_norm, *angles)
    results = *queries, *rows.normed_and_rotated([key], k_norm, *angles), value
    for ref, row in zip(_each_row(out_refs, token, heads), results, strict=True):
        ref[...] = row


def _backward(interpret: bool, saved: Any, d_parts: list[Array]) -> tuple[Any, ...]:
    """The angles have no gradient."""
    fused, norms, cos, sin = saved
    (_, kv_heads, _, d), runs = fused.shape, pl.cdiv(len(fused), RUN)
    by_run = [jax.ShapeDtypeStruct((runs, kv_heads, d), jnp.float32) for _ in norms or ()]
    d_fused, d_gains = make_kernel(
        _join,
        out_type=(jax.ShapeDtypeStruct(fused.shape, fused.dtype), by_run),
        grid=(HeadRows(kv_heads, cos.shape[1]).blocks(runs),),
        grid_names=("block",),
        name="split_and_rotate_gradient",
        interpret=interpret,
    )(d_parts, norms and fused, norms, cos, sin)
    _, pull = jax.vjp(lambda norms: [norm.gain.astype(jnp.float32) for norm in norms or ()], norms)
    (d_norms,) = pull([d_gain.sum(axis=(0, 1)) for d_gain in d_gains])
    return d_fused, d_norms, None, None


def _join(
    d_refs: list[Ref],
    fused_ref: Ref,
    norms: _Norms,
    cos_ref: Ref,
    sin_ref: Ref,
    out_ref: Ref,
    d_gain_refs: list[Ref],
) -> None:
    tokens, kv_heads, count, d = out_ref.shape
    run, heads = (rows := HeadRows(kv_heads, cos_ref.shape[1])).own()
    gains = [rows.gain(norm) for norm in norms or ()]

    def one_token(token: Scalar, d_gains: list[Row]) -> list[Row]:
        *given, d_value = map(rows.load, _each_row(d_refs, token, heads))
        inputs = list(map(rows.load, _each_row([fused_ref], token, heads)[:-1])) if norms else []
        cos, sin = rows.for_all_heads(cos_ref.at[token]), rows.for_all_heads(sin_ref.at[token])
        found, d_gains = [rotated(x.astype(jnp.float32), cos, -sin) for x in given], [*d_gains]
        for row, x in enumerate(y.astype(jnp.float32) for y in inputs):
            which = int(row == count - 2)
            unit = scale_rows(x, factors := norm_factors(x, norms[which]))  # type: ignore[index]
            d_gains[which], d_unit = d_gains[which] + found[row] * unit, found[row] * gains[which]
            along = scale_rows(unit, (d_unit * unit).sum(axis=1) / d)
            found[row] = scale_rows(d_unit - along, factors)
        for ref, x in zip(_each_row([out_ref], token, heads), (*found, d_value), strict=True):
            ref[...] = x.astype(ref.dtype)
        return d_gains

    zeros = [plgpu.layout_cast(jnp.zeros_like(gain), rows.layout) for gain in gains]
    d_gains = jax.lax.fori_loop(run * RUN, jnp.minimum((run + 1) * RUN, tokens), one_token, zeros)
    for ref, d_gain in zip(d_gain_refs, d_gains, strict=True):
        ref[run, heads] = d_gain


split_and_rotate.defvjp(lambda *inputs: (split_and_rotate(*inputs), inputs[:4]), _backward)
