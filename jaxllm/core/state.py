"""What the step knows of the requests that it runs."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int32
from numpy.typing import ArrayLike

from jaxllm.core.wants import Wants
from jaxllm.kv_cache.batch import GroupTable, Sequences
from jaxllm.kv_cache.paged_cache import Caches
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.models.params import Params
from jaxllm.sampling.metadata import SamplingMetadata
from jaxllm.sparse.policy import Policy, PolicyArrays
from jaxllm.speculative.drafter import Drafter


class Model(NamedTuple):
    """What no step changes."""

    params: Params
    drafter: Drafter | None = None
    logits_processor: jax.tree_util.Partial | None = None
    policy_arrays: PolicyArrays = None  # from which the cache gets its own


class Requests(NamedTuple):
    """A row for each request. One has ended when its `length` is its `max_length`."""

    text_row: Int32[Array, " rows"]  # its row of `State.tokens`
    length: Int32[Array, " rows"]  # of the prompt and the output so far
    max_length: Int32[Array, " rows"]
    num_computed: Int32[Array, " rows"]  # positions whose keys and values are cached
    prompt_len: Int32[Array, " rows"]
    cut_len: Int32[Array, " rows"]  # the tokens that its first eviction cuts: usually its prompt
    output_start: Int32[Array, " rows"]  # for the sampler; within the prompt, for a resumed sample
    num_evicted: Int32[Array, "rows groups"]  # tokens, as they count once those have been cut
    query_buffer: Int32[Array, " rows"]  # where the request leaves its last queries, or -1
    page_tables: tuple[Int32[Array, "rows width"], ...]  # one for each cache group
    sampling: SamplingMetadata

    @property
    def live(self) -> Bool[Array, " rows"]:
        return self.length < self.max_length

    @property
    def past_prompt(self) -> Bool[Array, " rows"]:
        return self.num_computed >= self.prompt_len

    @property
    def past_cut(self) -> Bool[Array, " rows"]:
        return self.num_computed >= self.cut_len

    def take(self, rows: Int32[Array | np.ndarray, " some"]) -> Self:
        return jax.tree.map(lambda field: field[rows], self)

    def sequences(self, spec: CacheSpec, decode_only: bool, wants: Wants) -> Sequences:
        """A request that decodes under `evict_every` uses only the first entries of its page table,
        and both attention and eviction are faster without the others."""
        tables, computed = [], jnp.where(self.live, self.num_computed, 0)
        for index, (group, table) in enumerate(zip(spec.groups, self.page_tables, strict=True)):
            if decode_only and group.evict_every:
                table = table[:, : group.table_width(0, table.shape[1] * group.page_size)]
            evicted = (self.live & self.past_cut) * self.num_evicted[:, index]
            tables.append(GroupTable(table, computed - evicted))
        buffers: Array | None = self.query_buffer
        if not spec.evict_every:  # a request gives its buffer up once it has been cut
            buffers = None if decode_only else jnp.where(self.past_cut, -1, self.query_buffer)
        static = wants.decode_width, wants.decode_slots, wants.cascade
        return Sequences(tuple(tables), computed, computed, self.live, buffers, *static)


class State(NamedTuple):
    caches: Caches  # the target's, and then a drafter's
    tokens: Int32[Array, "texts positions"]
    requests: Requests


def cache_specs(
    params: Params,
    drafter: Drafter | None,
    dtype: DTypeLike | None,
    scales: ArrayLike | None,
    policy: Policy | None,
    batch_invariant: bool,
) -> tuple[CacheSpec, ...]:
    """Those of `State.caches`, for a drafter that is ready for this target."""
    max_drafts = drafter.shape.size - 1 if drafter else 0
    target = CacheSpec.create(params, dtype, scales, policy, max_drafts, batch_invariant)
    if drafter and not drafter.shape.is_chain:
        target.check_trees()
    return target, *(drafter.cache_specs(target, dtype) if drafter else ())
