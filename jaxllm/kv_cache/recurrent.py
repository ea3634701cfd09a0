"""The `attend` of a recurrent layer that runs on a cache, and the rewind of its drafts.

A sequence's page table has one entry here: the slot that holds its states. A state cannot be taken
back, so a step with drafts leaves it as it was. What it saw waits until `accepted` is called.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int, Shaped

import pallas_kernels
from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.layer_cache import LayerStates
from jaxllm.kv_cache.paged_cache import Layers, PagedCache
from jaxllm.layers.recurrence import DeltaNetOp, DeltaRule, Op, Pool
from pallas_kernels.backends import Backend
from pallas_kernels.recurrent import StateSlots, delta_net_decode, read_states, write_states

type Counts = Int[Array, " batch"]


class _Inputs(NamedTuple):
    """A large state is computed again from the drafts' inputs."""

    xs: tuple[Shaped[Array, "batch nodes ..."], ...]
    slots: StateSlots

    def written(self, pool: Pool, counts: Counts, backend: Backend) -> Pool:
        kept = jnp.arange(self.xs[0].shape[1]) < counts[:, None]
        q, k, v, log_decay, beta = (
            jnp.where(jnp.expand_dims(kept, range(2, x.ndim)), x, 0) for x in self.xs
        )
        slots = self.slots._replace(write=jnp.where(counts > 0, self.slots.write, -1))
        return pallas_kernels.gated_delta_decode(
            q, k, v, log_decay, beta, pool, slots, backend=backend
        )[1]


class _States(NamedTuple):
    """A small one is kept after each draft."""

    states: Shaped[Array, "batch nodes ..."]
    slots: StateSlots

    def written(self, pool: Pool, counts: Counts, _: Backend) -> Pool:
        last = self.states[jnp.arange(len(counts)), (counts - 1).clip(0)]
        return write_states(pool, jnp.where(counts > 0, self.slots.write, -1), last)


@flax.struct.dataclass
class PagedRecurrence:
    batch: Batch
    backend: Backend = flax.struct.field(pytree_node=False)

    def __call__(self, op: Op | DeltaNetOp, layer: LayerStates) -> tuple[Array, LayerStates]:
        if isinstance(op, DeltaNetOp):
            return self._net(op, layer)
        batch, slots = self.batch, self._slots
        pool, drafts = layer.states[op.name][:, 0], layer.drafts
        if not batch.decode_only:
            out, pool = self._prompts(op, pool, slots)
        else:
            xs = jax.tree.map(lambda x: x.reshape(len(slots.write), -1, *x.shape[1:]), op.xs)
            out, pool, waiting = self._decodes(op._replace(xs=xs), pool, slots, batch.has_drafts)
            out, drafts = jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), out), drafts | waiting
        return out, LayerStates(layer.states | {op.name: pool[:, None]}, drafts)

    @property
    def _slots(self) -> StateSlots:
        batch, counts = self.batch, jnp.diff(self.batch.q_starts)
        write = jnp.where(batch.sequences.active & (counts > 0), batch.table.page_table[:, 0], -1)
        return StateSlots(jnp.where(batch.table.kv_lens > counts, write, -1), write)

    def _net(self, op: DeltaNetOp, layer: LayerStates) -> tuple[Array, LayerStates]:
        def run(part: Op) -> Array:
            nonlocal layer
            out, layer = self(part, layer)
            return out

        one_token = self.batch.decode_only and not self.batch.has_drafts
        if not (one_token and op.net.has_kernels(self.backend)):
            return op.in_parts(run), layer
        names = op.conv_name, op.name
        last_inputs, states = (layer.states[name][:, 0] for name in names)
        out, pools = delta_net_decode(
            op.net, *op.xs, (last_inputs, states), self._slots, self.backend
        )
        new = {name: pool[:, None] for name, pool in zip(names, pools, strict=True)}
        return out, LayerStates(layer.states | new, layer.drafts)

    def _prompts(self, op: Op, pool: Pool, slots: StateSlots) -> tuple[Array, Pool]:
        """The decodes among them take the kernel that does not work in chunks."""
        batch, decodes = self.batch, self.batch.decodes
        prompts = slots
        if batch.snapshots is not None:
            snapshot, lens = jnp.asarray(batch.snapshots)
            prompts = StateSlots(*slots[:2], jnp.where(slots.write < 0, -1, snapshot), lens)
        if decodes is None or not isinstance(op, DeltaRule):
            return op.over(batch.q_starts, pool, prompts, self.backend)
        prompts = prompts._replace(write=jnp.where(decodes, -1, slots.write))
        out, pool = op.over(batch.q_starts, pool, prompts, self.backend)
        rows = jnp.where(decodes, batch.q_starts[:-1], len(out))
        xs = jax.tree.map(lambda x: x[rows, None], op.xs)
        slots = jax.tree.map(lambda x: jnp.where(decodes, x, -1), slots)
        decoded, pool, _ = self._decodes(op._replace(xs=xs), pool, slots, has_drafts=False)
        return out.at[rows].set(decoded[:, 0], mode="drop", unique_indices=True), pool

    def _decodes(
        self, op: Op, pool: Pool, slots: StateSlots, has_drafts: bool
    ) -> tuple[Array, Pool, dict[str, Any]]:
        if isinstance(op, DeltaRule):
            now = slots._replace(write=jnp.full_like(slots.write, -1)) if has_drafts else slots
            out, pool = pallas_kernels.gated_delta_decode(*op.xs, pool, now, backend=self.backend)
            return out, pool, {op.name: _Inputs(op.xs, slots)} if has_drafts else {}

        def one_token(state: Array, x: Any) -> tuple[Array, tuple[Array, Array]]:
            state, y = op.step(state, x)
            return state, (state, y)

        first = read_states(pool, slots.read).astype(op.like.dtype)
        last, (each, out) = jax.vmap(functools.partial(lax.scan, one_token, unroll=True))(
            first, op.xs
        )
        if has_drafts:
            return out, pool, {op.name: _States(each, slots)}
        return out, write_states(pool, slots.write, last), {}


def without_drafts(pools: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[int, Any] | None]:
    """Takes what waits out of the layers. Each array of it gains an axis for the devices."""
    drafts = {n: x.drafts for n, x in enumerate(pools) if isinstance(x, LayerStates) and x.drafts}
    rest = (LayerStates(x.states, {}) if n in drafts else x for n, x in enumerate(pools))
    return tuple(rest), jax.tree.map(lambda x: x[None], drafts) or None


def num_drafts(cache: PagedCache) -> int:
    """How many wait in each sequence."""
    return jax.tree.leaves(cache.drafts)[0].shape[2] if cache.drafts else 0


@jax.named_scope("rewind")
def accepted[C: PagedCache](cache: C, counts: Counts | None = None) -> C:
    """Advances the states by so many of the drafts that wait, or by all."""
    if not cache.drafts:
        return cache
    backend = cache.spec.groups[-1].backend

    def on_shard(pools: Any, drafts: dict[int, Any], counts: Counts | None) -> Layers:
        pools = list(pools)
        for n, waiting in jax.tree.map(lambda x: x[0], drafts).items():
            states = dict(pools[n].states)
            for name, own in waiting.items():
                kept = (
                    jnp.full(len(own.slots.write), num_drafts(cache)) if counts is None else counts
                )
                states[name] = own.written(states[name][:, 0], kept, backend)[:, None]
            pools[n] = LayerStates(states, {})
        return tuple(pools)

    parallel, layout = cache.spec.parallel, cache.partition_specs()
    arguments, specs = (cache.pools, cache.drafts, counts), (layout, parallel.spec(0), P())
    return dataclasses.replace(
        cache, pools=parallel.run(on_shard, arguments, specs, layout), drafts=None
    )
