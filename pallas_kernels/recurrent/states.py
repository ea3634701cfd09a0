"""A pool of states, and which of them each sequence reads and writes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from pallas_kernels import checks


class StateSlots(NamedTuple):
    """Indices into a pool. No sequence may write a slot that another reads or writes.

    Attributes:
        read: Where a sequence's state is, or -1 if it starts from zeros.
        write: Where its last state goes, or -1 for nowhere.
        snapshot: Where its state after the first `snapshot_lens` of its tokens goes too, or -1.
    """

    read: Int[Array, " batch"]
    write: Int[Array, " batch"]
    snapshot: Int[Array, " batch"] | None = None
    snapshot_lens: Int[Array, " batch"] | None = None


def checked_slots(
    states: Shaped[Array, "slots ..."] | None,
    slots: StateSlots | None,
    lengths: Int[Array, " batch"],
) -> StateSlots | None:
    """With all four arrays as int32, -1 for a slot outside the pool, and each snapshot within its
    sequence."""
    if states is None and slots is None:
        return None
    if states is None or not isinstance(slots, StateSlots):
        raise TypeError("states and slots go together, and slots must be a StateSlots")
    if (slots.snapshot is None) != (slots.snapshot_lens is None):
        raise ValueError("snapshot and snapshot_lens go together")
    batch = len(lengths)
    given = [jnp.full(batch, -1) if x is None else jnp.asarray(x) for x in slots]
    for name, array in zip(slots._fields, given, strict=True):
        checks.check_indices(name, array, "batch")
        checks.check_shape(name, array, (batch,), "one for each sequence")
    *places, lens = (array.astype(jnp.int32) for array in given)
    places = [jnp.where(x < len(states), x, -1) for x in places]
    return StateSlots._make([*places, lens.clip(0, lengths)])


def read_states(
    pool: Shaped[Array, "slots ..."], slots: Int[Array, "*batch"]
) -> Shaped[Array, "..."]:
    found = pool.at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    # If XLA fused this read into the write that follows, it would copy the whole pool.
    return lax.optimization_barrier(found)


def write_states(
    pool: Shaped[Array, "slots ..."],
    slots: Int[Array, "*batch"],
    new: Shaped[Array, "..."],
) -> Shaped[Array, "slots ..."]:
    where = jnp.where(slots < 0, len(pool), slots)
    return pool.at[where].set(new.astype(pool.dtype), mode="drop", unique_indices=True)
