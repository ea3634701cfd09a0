"""A short causal convolution over packed sequences. XLA fuses it with the ops around it."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import checks
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.recurrent.states import StateSlots, checked_slots, read_states, write_states
from pallas_kernels.slots import sequence_of_rows


@standard_promotion()
@jax.named_scope("causal_conv")
def causal_conv(
    x: Float[Array, "tokens channels"],
    kernel: Float[Array, "size channels"],
    starts: Int[Array, " batch+1"],
    *,
    states: Float[Array, "slots size-1 channels"] | None = None,
    slots: StateSlots | None = None,
) -> Any:
    """Row t is the sum of `kernel[i] * x[t - size + 1 + i]` within its sequence, in x's type.

    Rows `starts[b]:starts[b + 1]` are sequence b's, and the others mean nothing. A state is the
    sequence's last inputs. With `states`, it returns `(out, states)`.
    """
    checks.check_rank("x", x, "tokens, channels")
    checks.check_rank("kernel", kernel, "size, channels")
    checks.check_shape("kernel", kernel, (max(len(kernel), 2), x.shape[1]), "two rows or more")
    checks.check_indices("starts", starts, "batch + 1")
    x, kernel, starts = jnp.asarray(x), jnp.asarray(kernel, jnp.float32), jnp.asarray(starts, "i4")
    slots, reach = checked_slots(states, slots, jnp.diff(starts)), len(kernel) - 1
    owners = sequence_of_rows(starts, len(x))
    offsets = jnp.arange(len(x), dtype=jnp.int32) - starts[owners]
    before = None
    if states is not None and slots:
        checks.check_shape("states", states, (len(states), reach, x.shape[1]), "the last inputs")
        before = read_states(jnp.asarray(states), slots.read).astype(x.dtype)

    def earlier(lag: int) -> Float[Array, "tokens channels"]:
        old = 0 if before is None else before[owners, (reach + offsets - lag).clip(0, reach - 1)]
        return jnp.where((offsets >= lag)[:, None], jnp.roll(x, lag, axis=0), old)

    out = sum(kernel[reach - lag] * earlier(lag) for lag in range(reach, 0, -1)) + kernel[-1] * x
    if states is None or before is None or not slots:
        return out.astype(x.dtype)
    return out.astype(x.dtype), with_last_inputs(jnp.asarray(states), slots, before, x, starts)


def with_last_inputs(
    states: Float[Array, "slots size-1 channels"],
    slots: StateSlots,
    before: Float[Array, "batch size-1 channels"],
    x: Float[Array, "tokens channels"],
    starts: Int[Array, " batch+1"],
) -> Float[Array, "slots size-1 channels"]:
    """Writes the snapshots and the last states. `before` has those that were read."""
    reach = before.shape[1]

    def after(counts: Int[Array, " batch"]) -> Float[Array, "batch size-1 channels"]:
        places = counts[:, None] + jnp.arange(-reach, 0)
        old = jnp.take_along_axis(before, (places + reach)[..., None], axis=1, mode="clip")
        return jnp.where(places[..., None] < 0, old, x[starts[:-1, None] + places.clip(0)])

    assert slots.snapshot is not None and slots.snapshot_lens is not None
    states = write_states(states, slots.snapshot, after(slots.snapshot_lens))
    return write_states(states, slots.write, after(jnp.diff(starts)))
