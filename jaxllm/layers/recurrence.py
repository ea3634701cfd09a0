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
from pallas_kernels.recurrent import StateSlots, read_states, write_states

type Pool = Shaped[Array, "slots ..."]
type Starts = Int[Array, " batch+1"]
type Step = Callable[[Array, Any], tuple[Array, Array]]  # (state, token) -> (state, output)


class Recurrence:
    """A recurrent block's fourth argument. Each call has a state of its own, which starts as zeros.

    The arrays' leading axes are those of the block's input, and hold the tokens of many sequences.
    """

    def __init__(self, run: Callable[["Op"], Array], tokens: tuple[int, ...]) -> None:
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


type Op = Scan | Convolution | DeltaRule
OPS = (Scan, Convolution, DeltaRule)
