"""What a recurrent block can do with the state of each sequence, whoever holds that state."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

import pallas_kernels
from pallas_kernels.backends import Backend
from pallas_kernels.kv_cache import sequence_of_rows
from pallas_kernels.recurrent import (
    DeltaNetWeights,
    StateSlots,
    delta_net_conv,
    read_states,
    write_states,
)

type Pool = Shaped[Array, "slots ..."]
type Starts = Int[Array, " batch+1"]
type Step = Callable[[Array, Any], tuple[Array, Array]]  # (state, token) -> (state, output)


class Recurrence:
    """A recurrent block's fourth argument. Each call has a state of its own, which starts as zeros.

    The arrays' leading axes are those of the block's input, and hold the tokens of many sequences.
    """

    def __init__(self, run: Callable[["Op | DeltaNetOp"], Array], tokens: tuple[int, ...]) -> None:
        self._run, self._tokens, self._names = run, tokens, map(str, itertools.count())

    def convolve(
        self, x: Float[Array, "*tokens channels"], kernel: Float[Array, "size channels"]
    ) -> Float[Array, "*tokens channels"]:
        """Each channel alone, and causally: the kernel's last row weighs the token itself."""
        return self._call(Convolution, x, kernel)

    def delta_rule(self, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> Array:
        """As `pallas_kernels.gated_delta_rule`."""
        return self._call(DeltaRule, (q, k, v, log_decay, beta))

    def scan(self, step: Step, like: Shaped[Array, "*state"], xs: Any) -> Array:
        """Runs `step(state, x) -> (state, y)` over each sequence's tokens, one at a time."""
        if not isinstance(like, Array | np.ndarray):
            raise TypeError(
                f"a state must be one array, not a {type(like).__name__}; stack its parts, or "
                "call scan once for each"
            )
        return self._call(Scan, xs, step, like)

    def delta_net(self, net: DeltaNetWeights, x: Array, qkvz: Array) -> Array:
        """For `GatedDeltaNet`. It keeps two states."""
        return self._call(DeltaNetOp, (x, qkvz), net, next(self._names))

    def _call(self, kind: Any, xs: Any, *others: Any) -> Array:
        packed = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(self._tokens) :]), xs)
        out = self._run(kind(next(self._names), packed, *others))
        return jax.tree.map(lambda y: y.reshape(*self._tokens, *y.shape[1:]), out)


class Scan(NamedTuple):
    name: str
    xs: Any
    step: Step
    like: Shaped[Array, "*state"]

    def over(self, starts: Starts, pool: Pool | None, slots: StateSlots | None, _: Backend) -> Any:
        """Packed sequences. With a pool, it returns that too."""
        count = len(jax.tree.leaves(self.xs)[0])
        rows, owners = jnp.arange(count), sequence_of_rows(starts, count)

        def one_token(carry: tuple[Array, Any], token: tuple[Array, Array, Any]) -> Any:
            (state, pool), (row, owner, x) = carry, token
            first = 0 if slots is None else read_states(pool, slots.read[owner])
            state, y = self.step(
                jnp.where(row == starts[owner], first, state).astype(state.dtype), x
            )
            if slots is not None:
                done = row + 1 - starts[owner]
                last = jnp.where(row + 1 == starts[owner + 1], slots.write[owner], -1)
                pool = write_states(pool, last, state)
                if slots.snapshot is not None and slots.snapshot_lens is not None:
                    due = done == slots.snapshot_lens[owner]
                    pool = write_states(pool, jnp.where(due, slots.snapshot[owner], -1), state)
            return (state, pool), y

        (_state, pool), ys = lax.scan(
            one_token, (jnp.zeros_like(self.like), pool), (rows, owners, self.xs)
        )
        return ys if pool is None else (ys, pool)


class Convolution(NamedTuple):
    name: str
    xs: Float[Array, "tokens channels"]
    kernel: Float[Array, "size channels"]

    @property
    def like(self) -> Float[Array, "size-1 channels"]:
        return jnp.zeros_like(self.kernel[1:], self.xs.dtype)

    def step(self, state: Array, x: Float[Array, " channels"]) -> tuple[Array, Array]:
        """As plain additions, its terms join the kernel that XLA makes of the steps after them."""
        rows = zip([*state, x], self.kernel, strict=True)
        out = sum(row.astype(jnp.float32) * weights for row, weights in rows)
        return jnp.vstack([state[1:], x[None]]), jnp.astype(out, x.dtype)

    def over(self, starts: Starts, pool: Pool | None, slots: StateSlots | None, _: Backend) -> Any:
        return pallas_kernels.causal_conv(self.xs, self.kernel, starts, states=pool, slots=slots)


class DeltaRule(NamedTuple):
    name: str
    xs: tuple[Array, Array, Array, Array, Array]

    @property
    def like(self) -> Float[Array, "v_heads value_d d"]:
        q, _, v, *_ = self.xs
        return jnp.zeros((*v.shape[1:], q.shape[2]), jnp.float32)

    def over(
        self, starts: Starts, pool: Pool | None, slots: StateSlots | None, backend: Backend
    ) -> Any:
        return pallas_kernels.gated_delta_rule(
            *self.xs, starts, states=pool, slots=slots, backend=backend
        )


class Mixing(NamedTuple):
    """A delta net's convolution and its SiLU."""

    name: str
    xs: Float[Array, "tokens heads mixed+gates"]
    net: DeltaNetWeights

    @property
    def like(self) -> Float[Array, "size-1 channels"]:
        return jnp.zeros_like(self.net.taps[1:], self.xs.dtype)

    def step(self, state: Array, qkvz: Array) -> tuple[Array, Array]:
        plain = self._plain(qkvz[None])
        state, out = plain.step(state, plain.xs[0])
        return state, jax.nn.silu(out)

    def over(
        self, starts: Starts, pool: Pool | None, slots: StateSlots | None, backend: Backend
    ) -> Any:
        if pool is not None and slots and self.net.has_kernels(backend):
            return delta_net_conv(self.net, self.xs, starts, pool, slots, backend)
        found = self._plain(self.xs).over(starts, pool, slots, backend)
        return jax.nn.silu(found) if pool is None else (jax.nn.silu(found[0]), found[1])

    def _plain(self, qkvz: Array) -> Convolution:
        return Convolution(self.name, self.net.unmixed(qkvz), self.net.taps)


class DeltaNetOp(NamedTuple):
    """A delta net's steps between its two large matmuls. A decode may run them in one kernel."""

    name: str
    xs: tuple[Float[Array, "tokens hidden"], Float[Array, "tokens heads mixed+gates"]]
    net: DeltaNetWeights
    conv_name: str  # of the convolution's state, where `name` is that of the delta rule's

    def in_parts(self, run: Callable[["Op"], Array]) -> Float[Array, "tokens v_heads value_d"]:
        (x, qkvz), net = self.xs, self.net
        q, k, v = net.parted(run(Mixing(self.conv_name, qkvz, net)))
        log_decay, beta = net.log_decay_and_beta(x)
        return net.gated(run(DeltaRule(self.name, (q, k, v, log_decay, beta))), qkvz)


type Op = Scan | Convolution | DeltaRule | Mixing
OPS = (Scan, Convolution, DeltaRule, Mixing, DeltaNetOp)


def from_zeros(op: Op | DeltaNetOp, starts: Starts) -> Array:
    """Runs it without a cache, which has a gradient."""
    if isinstance(op, DeltaNetOp):
        return op.in_parts(lambda part: from_zeros(part, starts))
    return op.over(starts, None, None, "xla")
