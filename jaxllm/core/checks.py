"""Whether a `KVCache` suits a model, and has room for a step."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxllm import arguments
from jaxllm.config.model import Config
from jaxllm.inputs import concrete
from jaxllm.kv_cache.cache import KVCache, max_slots
from jaxllm.models.params import Params, check_params


def check_cache(cache: object) -> None:
    if not isinstance(cache, KVCache):
        raise arguments.WrongType(f"cache must be a jaxllm.KVCache, not a {type(cache).__name__}")


def check_model(params: Params, cache: KVCache) -> None:
    check_params(params)
    check_cache(cache)
    made_for, config = cache.spec.config, params.config
    found, wanted = ((c.num_hidden_layers, *c.cached_shape[:2]) for c in (made_for, config))
    if found != wanted:
        raise ValueError(
            f"the cache was made for another model: its layers, KV heads and head size are "
            f"{found}, and this model's are {wanted}"
        )
    if _layout(made_for) != _layout(config):
        raise ValueError("the cache was made for a model with other kinds or sizes of layer")
    windows = {(c.windowed_layers, c.sliding_window) for c in (made_for, config)}
    if made_for.windowed_layers and made_for.full_layers and len(windows) > 1:
        raise ValueError("the cache was made for a model with another sliding window")
    if (mesh := cache.spec.parallel.mesh) != params.mesh:
        raise ValueError(f"the cache was made for the mesh {mesh}, and params has {params.mesh}")


def _layout(config: Config) -> tuple[Any, ...]:
    specs = config.layer_specs
    each = ((s.recurrent, s.shares_kv, config.of_layer(s).cached_shape) for s in specs)
    return config.delta_net, *each, *(s.attention for s in specs if s.recurrent)


def check_room(cache: KVCache, lengths: Int[Array, " batch"] | int) -> None:
    for used, most, remedy in _limits(cache):
        if concrete(used, lengths) and (needed := np.add(used, lengths)).max() > most:
            raise ValueError(f"sequence {needed.argmax()} {remedy.format(needed.max(), most)}")


def with_overflow(cache: KVCache, lengths: Int[Array, " batch"] | int) -> KVCache:
    """The traced form of `check_room`. It flags each row that has no room, for good."""
    full = [used + lengths > most for used, most, _ in _limits(cache)]
    return dataclasses.replace(cache, overflowed=cache.overflowed | jnp.stack(full).any(axis=0))


def _limits(cache: KVCache) -> list[tuple[Int[Array, " batch"], int, str]]:
    """What each row has used, the most that it may, and what to say if it wants more."""
    limits = []
    if branch := cache.branch:
        remedy = "would gain {} tokens after its fork, which gave it room for {}; "
        remedy += "fork with a larger max_new_tokens"
        limits.append((cache.kv_lens - branch.starts, branch.room, remedy))
    remedy = "would reach {} tokens, but the cache holds {}; create it with a larger max_len"
    limits.append((cache.positions - cache._skipped, cache.max_len, remedy))
    remedy = "would need {} slots, but the cache has {}; create it with a larger "
    room = "max_prompt_len" if cache.awaits_eviction else "max_len - max_prompt_len"
    for table, most in zip(cache.tables, max_slots(cache), strict=True):
        limits.append(
            (table.kv_lens, most, remedy + ("max_drafts" if cache.evicts_again else room))
        )
    return limits
