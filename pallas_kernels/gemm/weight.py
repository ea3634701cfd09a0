"""A matrix in fp8, int4 or MXFP4, and the real numbers that it stands for."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int, Shaped, UInt8, UInt16

from pallas_kernels.promotion import standard_promotion

FP8 = jnp.dtype(jnp.float8_e4m3fn)
PACKED = jnp.dtype(jnp.uint16)
CODES_PER_WORD = 4
SYMMETRIC_ZERO = 8
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)  # codes 8 to 15 are their negatives
SHIFTS = np.array([0, 4, 8, 12], PACKED)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizedWeight:
    """The matrix `(values - zeros) * scales`, of shape `[*outputs, inputs]`.

    A *group* is a run of neighbouring columns that share a scale and a zero point in each row.

    Attributes:
        values: e4m3 `[*outputs, inputs]`, or uint16 `[*outputs, inputs / 4]` with four codes from
            0 to 15 in each word, the first in the lowest bits.
        scales: `[groups, *outputs]`. For fp8 they may also be `[*outputs]`, one for each row.
            uint8 scales make the matrix MXFP4: a scale is `2 ** (byte - 127)`, and a code is e2m1.
        zeros: For int4, the code that stands for 0, shaped like `scales`. `None` means 8.
        order: The input that each stored column multiplies, if the columns were sorted into their
            groups (GPTQ's activation order). It is `[inputs]`, or has axes that broadcast against
            `outputs` if the rows differ in their order.
        round_activations: Lets `matmul` round 16-bit activations to fp8, with a scale for each
            token. It has an effect only on fp8 values with a scale for each row.
    """

    values: Shaped[Array, "*outputs words"]
    scales: Shaped[Array, "*groups_and_outputs"]
    zeros: UInt8[Array, "*groups_and_outputs"] | None = None
    order: Int[Array, "*#outputs inputs"] | None = None
    round_activations: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        """That of `values`."""
        return self.values.dtype

    @property
    def is_int4(self) -> bool:
        """Whether the values have four bits, as in MXFP4 too."""
        return self.dtype == PACKED

    @property
    def is_mxfp4(self) -> bool:
        return self.is_int4 and self.scales.dtype == np.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the real matrix."""
        *outputs, words = self.values.shape
        return (*outputs, words * CODES_PER_WORD if self.is_int4 else words)

    @property
    def group_size(self) -> int | None:
        """`None` if the scales have no axis of groups."""
        grouped = len(self.scales.shape) == len(self.shape)
        return self.shape[-1] // self.scales.shape[0] if grouped else None

    @standard_promotion()
    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "*outputs inputs"]:
        """The real matrix, with its columns in the order of the inputs."""

        def beside_values(x: Any) -> Float32[Array, "*outputs groups 1"]:
            by_group = jnp.asarray(x, jnp.float32).reshape(-1, *self.shape[:-1])
            return jnp.moveaxis(by_group, 0, -1)[..., None]

        scales = beside_values(power_of_two(self.scales) if self.is_mxfp4 else self.scales)
        values = unpack_int4(jnp.asarray(self.values)) if self.is_int4 else jnp.asarray(self.values)
        values = jnp.asarray(np.r_[E2M1, -E2M1])[values] if self.is_mxfp4 else values
        groups = values.astype(jnp.float32).reshape(*scales.shape[:-1], -1)
        if self.is_int4 and not self.is_mxfp4:
            groups -= SYMMETRIC_ZERO if self.zeros is None else beside_values(self.zeros)
        matrix = (groups * scales).astype(dtype).reshape(self.shape)
        if self.order is None:
            return matrix
        columns = jnp.broadcast_to(jnp.argsort(self.order, axis=-1), self.shape)
        return jnp.take_along_axis(matrix, columns, axis=-1, mode="promise_in_bounds")

    def _at(self, index: Int[Array, ""]) -> Self:
        """One entry of the first axis of outputs."""
        where, order = (slice(None), index) if self.group_size else index, self.order
        scales, zeros = jax.tree.map(lambda x: x[where], (self.scales, self.zeros))
        if order is not None and order.ndim > 1:
            order = order.at[index].get(mode="clip")
        return type(self)(self.values[index], scales, zeros, order)

    def _as_matrix(self) -> Self:
        """With one axis of outputs, and no order."""
        shape = (-1,) if self.group_size is None else (len(self.scales), -1)
        return dataclasses.replace(
            self,
            values=self.values.reshape(-1, self.values.shape[-1]),
            scales=self.scales.reshape(shape),
            zeros=None if self.zeros is None else self.zeros.reshape(shape),
            order=None,
        )


type Weight = Float[Array, "*outputs inputs"] | QuantizedWeight


def power_of_two(exponents: UInt8[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """MXFP4's scales. The least, 2 ** -127, becomes 0."""
    return jax.lax.bitcast_convert_type(exponents.astype(jnp.uint32) << 23, jnp.float32)


def pack_int4(codes: Int[Any, "*rows columns"]) -> UInt16[Any, "*rows columns/4"]:
    """Like `unpack_int4`, it takes a NumPy or a JAX array, and returns the same kind."""
    fours = codes.astype(PACKED).reshape(*codes.shape[:-1], -1, CODES_PER_WORD)
    return (fours << SHIFTS).sum(axis=-1, dtype=PACKED)


def unpack_int4(words: UInt16[Any, "*rows words"]) -> UInt8[Any, "*rows 4*words"]:
    return (words[..., None] >> SHIFTS & 15).astype(np.uint8).reshape(*words.shape[:-1], -1)
