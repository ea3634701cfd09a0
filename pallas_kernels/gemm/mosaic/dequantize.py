"""Turns a stage of quantised weights into a 16-bit operand of a wgmma, in registers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Float, Shaped, UInt16

from pallas_kernels.gemm.weight import CODES_PER_WORD, PACKED, SYMMETRIC_ZERO, power_of_two
from pallas_kernels.mosaic.pages import Ref
from pallas_kernels.mosaic.softmax import load_column

RUN = 32  # columns; no group is smaller


def in_unpacked_order(x: Float[Array, "rows inputs"]) -> Float[Array, "rows inputs"]:
    """A thread can take a word's four codes apart only into four different tiles of the operand.

    So each run of int4 columns comes out as 0 4 8 ... 1 5 9 ..., and `x` is reordered to match.
    """
    runs = x.reshape(len(x), -1, RUN // CODES_PER_WORD, CODES_PER_WORD)
    return runs.swapaxes(2, 3).reshape(x.shape)


def dequantize(
    values: Ref, scales: Ref, zeros: Ref, groups: int, dtype: np.dtype, interpret: bool
) -> Float[Array, "width block"]:
    """The first `groups` rows of `scales` and `zeros` count. Without `scales`, it only widens."""
    stored = plgpu.load(values, layout=plgpu.Layout.WGMMA)
    if scales is None:
        return _from_fp8(stored, dtype)
    size, parts = stored.shape[1] // groups, []
    for group in range(groups):
        part = stored[:, group * size : (group + 1) * size]
        scale = load_column(scales.at[group])
        if scale.dtype == jnp.uint8:
            part, scale = _from_e2m1(_codes(part, 0, interpret), dtype), power_of_two(scale)
        elif stored.dtype == PACKED:
            zero = None if zeros is None else load_column(zeros.at[group])
            part = _from_int4(part, zero, dtype, interpret)
        else:
            part = _from_fp8(part, dtype)
        scale = scale.astype(jnp.float32).astype(dtype)
        parts.append(part * lax.broadcast_in_dim(scale, part.shape, [0]))
    return jnp.concatenate(parts, axis=1)


def _from_fp8(
    stored: Float[Array, "width columns"], dtype: np.dtype
) -> Float[Array, "width columns"]:
    """Hopper widens fp8 to float16 alone, and from there to float32."""
    return (stored if dtype == jnp.float16 else stored.astype(jnp.float32)).astype(dtype)


def _from_int4(
    words: UInt16[Array, "width words"],
    zero: Shaped[Array, " width"] | None,
    dtype: np.dtype,
    interpret: bool,
) -> Float[Array, "width 4*words"]:
    """A code becomes the lowest bits of a float whose last bit is worth 1, and so does the zero
    point. Their difference is exact, and needs none of the slow conversions from integers."""
    base = np.array(2 ** jnp.finfo(dtype).nmant, dtype)
    bits = int(base.view(PACKED))
    codes = lax.bitcast_convert_type(_codes(words, bits, interpret), dtype)
    if zero is None:
        return codes - (float(base) + SYMMETRIC_ZERO)
    zero = lax.bitcast_convert_type(zero.astype(PACKED) | bits, dtype)
    return codes - lax.broadcast_in_dim(zero, codes.shape, [0])


def _from_e2m1(
    codes: UInt16[Array, "width columns"], dtype: np.dtype
) -> Float[Array, "width columns"]:
    """From 1 on, a code's bits go on counting from those of 0.5. Codes 0 and 1 are 0 and 0.5."""
    half, shift = int(np.array(0.5, dtype).view(PACKED)), jnp.finfo(dtype).nmant - 1
    size = codes & 7
    bits = jnp.where(size > 1, (size << shift) + half, size * half) | (codes & 8) << 12
    return lax.bitcast_convert_type(bits, dtype)


def _codes(
    words: UInt16[Array, "width words"], high_bits: int, interpret: bool
) -> UInt16[Array, "width 4*words"]:
    """Each code in a word of its own, below `high_bits`, in the order of `in_unpacked_order`."""
    planes = [
        words >> shift & 15 | high_bits if interpret else _in_pairs(words, shift, high_bits)
        for shift in range(0, 16, 4)
    ]
    step = RUN // CODES_PER_WORD
    tiles = [plane[:, at : at + step] for at in range(0, words.shape[1], step) for plane in planes]
    return jnp.concatenate(tiles, axis=1)


def _in_pairs(
    words: UInt16[Array, "width words"], shift: int, high_bits: int
) -> UInt16[Array, "width words"]:
    """`words >> shift & 15 | high_bits`, in two instructions for both words of a register.

    The compiler takes the words apart and needs five, which makes unpacking slower than reading.
    In `lop3`, 0xea is `(a & b) | c`, and the mask drops the bits shifted in from the other word.
    The interpreter cannot run PTX, so only the GPU's tests check this function.
    """
    masks = f"{15 * 0x10001}, {high_bits * 0x10001}"
    ptx = f"{{ .reg .b32 t; shr.b32 t, $1, {shift}; lop3.b32 $0, t, {masks}, 0xea; }}"
    layout = plgpu.Layout.WGMMA

    def of_register(pair: ir.Value) -> ir.Value:
        int32 = ir.IntegerType.get_signless(32)
        result = llvm.inline_asm(int32, [mgpu.utils.bitcast(pair, int32)], ptx, "=r,r")
        return mgpu.utils.bitcast(result, pair.type)

    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(words.shape, PACKED, layout=layout)
    )
    def of_array(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return jax.tree.map(of_register, array)

    return of_array(words)
