"""A gated delta net's steps between its two large matmuls, and the ops that fuse them on Hopper.

The first matmul gives `qkvz`: for each key head its query, its key, its value heads' values, and
their gates. All but the gates are *mixed* with those of earlier tokens, by the convolution.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels import backends
from pallas_kernels.backends import MOSAIC, Backend, Unsupported
from pallas_kernels.dispatch import implementation
from pallas_kernels.gemm import Norm, matmul
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.recurrent.convolution import with_last_inputs
from pallas_kernels.recurrent.operands import States
from pallas_kernels.recurrent.states import StateSlots, checked_slots, read_states

HEAD_SIZE = 128  # of the keys and the values, for the kernels

type Hidden = Float[Array, "tokens hidden"]
type QKVZ = Float[Array, "tokens heads mixed+gates"]
type Mixed = Float[Array, "tokens heads*mixed"]
type Values = Float[Array, "tokens v_heads value_d"]
type LastInputs = Float[Array, "slots size-1 heads*mixed"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeltaNetWeights:
    """The small ones. Inside a kernel, the arrays are references."""

    norm: Norm | None  # of the layer's input
    ba: Float[Array, "heads 2*group hidden"]  # for the betas, and then for the decays
    a_log: Float[Array, " v_heads"]
    dt_bias: Float[Array, " v_heads"]
    conv_kernel: Float[Array, "heads mixed size"]
    out_norm: Norm  # of each value head

    @property
    def group(self) -> int:
        return self.ba.shape[1] // 2

    @property
    def sizes(self) -> tuple[int, int]:
        """Those of a key and of a value."""
        value_d = self.out_norm.scale.shape[0]
        return (self.conv_kernel.shape[1] - self.group * value_d) // 2, value_d

    @property
    def taps(self) -> Float[Array, "size heads*mixed"]:
        return self.conv_kernel.reshape(-1, self.conv_kernel.shape[2]).T

    def unmixed(self, qkvz: QKVZ) -> Float[Array, "tokens heads*mixed"]:
        return qkvz[..., : self.conv_kernel.shape[1]].reshape(len(qkvz), -1)

    def parted(self, mixed: Mixed) -> tuple[Array, Array, Values]:
        d, value_d = self.sizes
        q, k, v = jnp.split(mixed.reshape(len(mixed), len(self.ba), -1), [d, 2 * d], axis=2)
        return q, k, v.reshape(len(v), -1, value_d)

    def log_decay_and_beta(self, x: Hidden) -> tuple[Float32[Array, "tokens v_heads"], ...]:
        ba = matmul(x, self.ba, norm=self.norm, out_dtype=self.ba.dtype, backend="xla")
        ba = ba.astype(jnp.float32)
        b, a = (y.reshape(len(x), -1) for y in jnp.split(ba.reshape(-1, 2 * self.group), 2, 1))
        rate = jnp.exp(self.a_log.astype(jnp.float32))
        return -rate * jax.nn.softplus(a + self.dt_bias), jax.nn.sigmoid(b)

    def gated(self, y: Values, qkvz: QKVZ) -> Values:
        z = qkvz[..., self.conv_kernel.shape[1] :]
        shape = *z.shape[:2], self.group, -1  # in which XLA fuses the norm and the gate
        return (self.out_norm(y.reshape(shape)) * jax.nn.silu(z.reshape(shape))).reshape(y.shape)

    def has_kernels(self, backend: Backend) -> bool:
        on_hopper = backend == "auto" and backends.is_hopper(backends.default_device())
        fits = self.sizes == (HEAD_SIZE, HEAD_SIZE) and self.ba.shape[2] % 128 == 0
        typed = not backends.unsupported_type(self.conv_kernel.dtype)
        return (on_hopper or backend in MOSAIC) and fits and typed


@standard_promotion()
@jax.named_scope("causal_conv")
def delta_net_conv(
    net: DeltaNetWeights,
    qkvz: QKVZ,
    starts: Int[Array, " batch+1"],
    states: LastInputs,
    slots: StateSlots,
    backend: Backend,
) -> tuple[Mixed, LastInputs]:
    """`causal_conv` and SiLU on packed sequences, for a net that `has_kernels`."""
    run = implementation("recurrent.delta_net_conv", backend, Unsupported(), qkvz)
    checked: Any = checked_slots(states, slots, jnp.diff(starts))
    before = read_states(states, checked.read)
    mixed = run(qkvz, net.taps, starts, before).reshape(len(qkvz), -1)
    return mixed, with_last_inputs(states, checked, before, net.unmixed(qkvz), starts)


@standard_promotion()
@jax.named_scope("gated_delta_decode")
def delta_net_decode(
    net: DeltaNetWeights,
    x: Hidden,
    qkvz: QKVZ,
    pools: tuple[LastInputs, States],
    slots: StateSlots,
    backend: Backend,
) -> tuple[Values, tuple[LastInputs, States]]:
    """All the steps for one token of each sequence, for a net that `has_kernels`.

    A sequence that has no slot to write is skipped, and gives zeros.
    """
    run = implementation("recurrent.delta_net_decode", backend, Unsupported(), qkvz)
    checked: Any = checked_slots(pools[1], slots, jnp.ones(len(x), jnp.int32))
    return run(net, x, qkvz, pools, StateSlots(checked.read, checked.write))
