"""Appends a token or drafts to every row of a `KVCache`, and takes rejected drafts back."""

import dataclasses
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxllm import arguments, devices, inputs
from jaxllm.core import eviction
from jaxllm.core.checks import check_cache, check_model, check_room, with_overflow
from jaxllm.core.outputs import Outputs, Result, ResultWithHidden, result, run_for_outputs
from jaxllm.inputs import check_tokens, concrete, integers
from jaxllm.kv_cache import recurrent
from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.cache import KVCache, advanced, longest_step
from jaxllm.kv_cache.rewind import keep_accepted
from jaxllm.models.params import Params
from pallas_kernels.promotion import standard_promotion


@overload
def decode_step(params: Params, cache: KVCache, tokens: Any) -> Result: ...
@overload
def decode_step(
    params: Params, cache: KVCache, tokens: Any, *, hidden_layers: Sequence[int]
) -> ResultWithHidden: ...
@standard_promotion()
def decode_step(
    params: Params,
    cache: KVCache,
    tokens: Int[Array | np.ndarray, " batch"],
    *,
    hidden_layers: Sequence[int] = (),
) -> Result | ResultWithHidden:
    """Appends one token to each sequence, and returns what `prefill` does."""
    check_model(params, cache)
    tokens = integers("tokens", tokens, batch=cache.batch_size)
    check_tokens(tokens, params.config.vocab_size)
    _check_decodable(cache, 1)
    layers = inputs.hidden_layers(hidden_layers, params.config.num_hidden_layers)
    return result(*_decode(params, cache, tokens, layers))


@overload
def verify(params: Params, cache: KVCache, tokens: Any, parents: Any = None) -> Result: ...
@overload
def verify(
    params: Params,
    cache: KVCache,
    tokens: Any,
    parents: Any = None,
    *,
    hidden_layers: Sequence[int],
) -> ResultWithHidden: ...
@standard_promotion()
def verify(
    params: Params,
    cache: KVCache,
    tokens: Int[Array | np.ndarray, "batch nodes"],
    parents: Int[Array | np.ndarray, " nodes"] | None = None,
    *,
    hidden_layers: Sequence[int] = (),
) -> Result | ResultWithHidden:
    """Appends a chain or a tree of drafts in one pass, and returns the logits after each node.

    Node 0 is normally the last sampled token, which is not cached yet. Call `rewind` next.

    Args:
        parents: Each node's parent, which comes before it, or -1 for a node that follows the
            cached text. By default the nodes form a chain.
        hidden_layers: As in `prefill`.
    """
    check_model(params, cache)
    tokens = integers("tokens", tokens, batch=cache.batch_size, nodes=None)
    check_tokens(tokens, params.config.vocab_size)
    nodes = np.arange(tokens.shape[1])
    if parents is not None:
        parents = integers("parents", parents, nodes=len(nodes))
        if concrete(parents) and ((parents < -1) | (parents >= nodes)).any():
            raise ValueError(f"each parent must be an earlier node or -1, not {parents.tolist()}")
        if concrete(parents) and (parents == nodes - 1).all():
            parents = None
        else:
            cache.spec.check_trees()
    _check_max_drafts(cache, len(nodes))
    _check_decodable(cache, len(nodes))
    layers = inputs.hidden_layers(hidden_layers, params.config.num_hidden_layers)
    return result(*_append(params, cache, tokens, parents, layers, drafts=True))


@standard_promotion()
def rewind(
    cache: KVCache,
    num_drafts: int,
    accepted: Int[Array | np.ndarray, "batch nodes"],
    num_accepted: Int[Array | np.ndarray, " batch"],
) -> KVCache:
    """Of the `num_drafts` nodes that `verify` appended, keeps `accepted[b, :num_accepted[b]]`.

    Those must be a path from a root. The cache is then as if only they had been appended.
    Under `evict_every`, they may be no more than `steps_until_eviction` was before `verify`.
    """
    check_cache(cache)
    num_drafts = arguments.integer("num_drafts", num_drafts)
    _check_max_drafts(cache, num_drafts)
    if cache.spec.recurrent and num_drafts != (waiting := recurrent.num_drafts(cache)):
        raise ValueError(
            f"recurrent layers can take back only the nodes of the verify that came just before, "
            f"and {waiting} of those wait, not {num_drafts}"
        )
    accepted = integers("accepted", accepted, batch=cache.batch_size, nodes=None)
    counts = integers("num_accepted", num_accepted, batch=cache.batch_size)
    most = min(num_drafts, accepted.shape[1])
    if concrete(counts) and (counts.min() < 0 or counts.max() > most):
        raise ValueError(f"num_accepted must lie in 0..{most}, not {counts.tolist()}")
    if concrete(counts, accepted):
        for row, count in enumerate(counts.tolist()):
            path = accepted[row, :count].tolist()
            if path != list(range(count)):
                cache.spec.check_trees()
            if (np.diff([-1, *path, num_drafts]) <= 0).any():
                raise ValueError(
                    f"accepted[{row}] must be a path, of rising nodes below {num_drafts}: {path}"
                )
    if concrete(cache.kv_lens, cache.overflowed):
        held = np.where(cache.overflowed, num_drafts, cache.kv_lens)
        if held.min() < num_drafts:
            raise ValueError(
                f"sequence {held.argmin()} holds {held.min()} tokens, not {num_drafts} drafts"
            )
        if not devices.tracing() and _in_shared_pages(cache, num_drafts).any():
            raise ValueError(
                "the drafts came before a fork, and lie in shared pages; rewind first, or fork "
                "without max_new_tokens"
            )
    checks = cache.evicts_again and concrete(cache.kv_lens, counts) and not devices.tracing()
    if checks and (late := np.asarray(_past_eviction(cache, num_drafts, counts))).any():
        raise ValueError(
            f"sequence {late.argmax()} would keep drafts from beyond its next eviction, which "
            "saw too many tokens; accept at most the cache's steps_until_eviction before verify"
        )
    return _rewind(cache, num_drafts, accepted[:, :most], counts)


@jax.jit(static_argnames="layers")
def _decode(
    params: Params, cache: KVCache, tokens: Int[Array, " batch"], layers: tuple[int, ...]
) -> tuple[Outputs, KVCache]:
    outputs, cache = _append(params, cache, tokens[:, None], None, layers, drafts=False)
    return jax.tree.map(lambda x: x[:, 0], outputs), eviction.evict_when_full(cache)


@jax.jit(static_argnames=("layers", "drafts"))
def _append(
    params: Params,
    cache: KVCache,
    tokens: Int[Array, "batch nodes"],
    parents: Int[Array, " nodes"] | None,
    layers: tuple[int, ...],
    drafts: bool,
) -> tuple[Outputs, KVCache]:
    cache, nodes = with_overflow(cache, tokens.shape[1]), tokens.shape[1]
    batch = Batch.decode(cache.sequences(), cache.spec.parallel.place(tokens), parents)
    batch = dataclasses.replace(batch, has_drafts=drafts)
    outputs, cache = run_for_outputs(params, cache, batch, ~cache.overflowed.repeat(nodes), layers)
    outputs = jax.tree.map(lambda x: x.reshape(*tokens.shape, -1), outputs)
    return outputs, advanced(cache, jnp.where(cache.overflowed, 0, nodes))


@jax.jit(static_argnames="num_drafts")
def _rewind(
    cache: KVCache,
    num_drafts: int,
    accepted: Int[Array, "batch most"],
    counts: Int[Array, " batch"],
) -> KVCache:
    accepted, counts = cache.spec.parallel.place((accepted, counts))
    bad = _in_shared_pages(cache, num_drafts)
    bad |= cache.evicts_again and _past_eviction(cache, num_drafts, counts)
    cache = dataclasses.replace(cache, overflowed=cache.overflowed | bad)
    tables = cache.sequences().advanced(0).tables  # a row that has overflowed took no drafts
    cache = keep_accepted(cache, tables, num_drafts, accepted, counts)
    dropped = tables[0].kv_lens.clip(0, num_drafts) - counts.clip(0, accepted.shape[1])
    return eviction.evict_when_full(advanced(cache, -dropped.clip(0)))


def _check_decodable(cache: KVCache, count: int) -> None:
    if cache.awaits_eviction:
        raise ValueError(
            "the cache's policy evicts when the prompt is complete, and it is not yet: "
            "call prefill with final=True first"
        )
    check_room(cache, count)


def _in_shared_pages(cache: KVCache, num_drafts: int) -> Bool[Array, " batch"]:
    first_own = cache.branch.starts if cache.branch else -num_drafts
    return (cache.kv_lens - num_drafts < first_own) & ~cache.overflowed


def _check_max_drafts(cache: KVCache, count: int) -> None:
    if count > (most := longest_step(cache) or count):
        raise ValueError(f"the windowed layers have room for {most} drafts, not {count}")
    if cache.evicts_again and count > cache.spec.max_drafts:
        raise ValueError(
            f"under evict_every, {count} drafts need a cache that was created with "
            f"max_drafts={count}, and this one has {cache.spec.max_drafts}"
        )


def _past_eviction(
    cache: KVCache, num_drafts: int, counts: Int[Array, " batch"]
) -> Bool[Array, " batch"]:
    return (counts > cache.steps_until_eviction + num_drafts) & ~cache.overflowed
