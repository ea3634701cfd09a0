"""What EAGLE-3, DFlash and DSpark share.

Each turns the target's taps into a token's *features*, and caches keys and values that follow from
those without any attention. So the cache is written as the target runs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int
from numpy.typing import ArrayLike

from jaxllm import arguments, devices, memory
from jaxllm.config.model import Config
from jaxllm.kv_cache import write
from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.paged_cache import Caches, PagedCache
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.layers.blocks import Hidden
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.models.params import Params
from jaxllm.models.sharding import as_shard, specs, tensor_parallel
from jaxllm.models.weight_layout import weight_shapes
from jaxllm.speculative.drafter import Context, Costs, Drafter, Taps
from jaxllm.speculative.learned.network import Network
from jaxllm.speculative.learned.past import InPages, InRows, Past, features_before
from jaxllm.speculative.tree import DraftTree
from pallas_kernels.kv_cache import write_slots

type Logits = Float32[Array, "anchors drafts vocab"]
type Choose = Callable[[Logits, int], Int[Array, "anchors drafts"]]  # from this draft's index on

static = functools.partial(flax.struct.field, pytree_node=False)


class LearnedDrafter(Drafter):
    """A pytree whose leaves are the weights.

    Attributes:
        config: Of its layers.
        taps: It reads the target's residual stream after these numbers of layers.
        vocabulary: The int32 ids of a smaller one, as bytes, so that they can be static.
    """

    KIND: ClassVar[str]
    SHIFT: ClassVar[int] = 0  # 1 if a slot has the features of the token before it

    weights: dict[str, Any] = flax.struct.field(repr=False)
    config: Config = static()
    taps: tuple[int, ...] = static()
    num_drafts: int = static()
    vocabulary: bytes | None = static(default=None, repr=False)

    def __post_init__(self) -> None:
        DraftTree.chain(self.num_drafts)
        for name in self.options():
            if isinstance(getattr(type(self), name), bool):
                arguments.flag(name, getattr(self, name))

    @classmethod
    def options(cls) -> list[str]:
        """The names of its kind's own fields."""
        return [
            field.name
            for field in dataclasses.fields(cls)[len(dataclasses.fields(LearnedDrafter)) :]
        ]

    def own_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of its weights that a model's layers lack, or have in another shape."""
        raise NotImplementedError

    def features(self, net: Network, taps: Taps) -> Hidden:
        raise NotImplementedError

    def context(self, net: Network, features: Hidden, tokens: Int[Array, "*tokens"]) -> Array:
        """What every layer makes a slot's key and value of."""
        return features

    def predict(
        self, net: Network, past: Past, anchors: Int[Array, " anchors"], count: int, choose: Choose
    ) -> tuple[Logits, Int[Array, "anchors drafts"]]:
        """The logits and the tokens of `count` drafts that follow these tokens."""
        raise NotImplementedError

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all weights, though it may lack the embedding and the head."""
        shapes = weight_shapes(self.config) | self.own_shapes()
        return shapes | {"head": (self.vocab_size, self.config.hidden_size)}

    @property
    def token_ids(self) -> Int[np.ndarray, " draft_vocab"] | None:
        return None if self.vocabulary is None else np.frombuffer(self.vocabulary, np.int32)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size if self.token_ids is None else len(self.token_ids)

    @property
    def tree(self) -> tuple[int, ...]:
        return (1,) * self.num_drafts

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        return self.taps

    def with_vocabulary(self, token_ids: ArrayLike) -> Self:
        ids, size = np.asarray(token_ids), self.config.vocab_size
        if not (
            ids.size and ids.size == len(np.unique(ids)) and 0 <= ids.min() <= ids.max() < size
        ):
            raise ValueError(f"a drafter's vocabulary must have distinct ids below {size}")
        whole = np.array_equal(ids, np.arange(size))
        return self.replace(vocabulary=None if whole else ids.astype(np.int32).tobytes())

    def for_target(self, target: Params) -> Self:
        return self.fitted(target).astype(target.dtype)

    def fitted(self, target: Params) -> Self:
        """It raises if it was not made for a model like this one."""
        for name in ("hidden_size", "vocab_size"):
            if (own := getattr(self.config, name)) != (theirs := getattr(target.config, name)):
                raise ValueError(
                    f"the drafter was made for another model: its {name} is {own}, and the "
                    f"target's is {theirs}"
                )
        for tap in self.taps:
            arguments.integer("each of the drafter's taps", tap, 0, target.config.num_hidden_layers)
        return self

    def astype(self, dtype: np.dtype) -> Self:
        return jax.tree.map(lambda x: x if x.dtype == dtype else x.astype(dtype), self)

    def cache_specs(self, target: CacheSpec, dtype: DTypeLike | None) -> tuple[CacheSpec, ...]:
        return (target.of_learned_drafter(self.config, self.SHIFT * self.config.hidden_size),)

    def estimate_costs(self) -> Costs:
        size, (bandwidth, flops) = memory.nbytes(self), devices.nominal_rates()
        return Costs(size, size / bandwidth, size / flops)

    def observe(self, target: Params, caches: Caches, batch: Batch, taps: Taps) -> Caches:
        return (self._on_each_device(LearnedDrafter._cached, target, caches[0], batch, taps),)

    def draft(self, context: Context, caches: Caches) -> tuple[Int[Array, "batch drafts"], Caches]:
        def drafted(drafter: Self, net: Network, cache: PagedCache, arrays: Any) -> Any:
            own = context._replace(target=net.target, **arrays)

            def choose(logits: Logits, first: int) -> Array:
                depths = first + 1 + jnp.arange(logits.shape[1], dtype=jnp.int32)
                return own.perturbed(logits, depths).argmax(axis=2).astype(jnp.int32)

            past = InPages(cache, own.sequences, room=own.tree.size)
            _, drafts = drafter.predict(net, past, own.newest[:, 0], own.tree.depth, choose)
            return drafts, (past.cache,)

        arrays = {name: getattr(context, name) for name in ("tokens", "sequences", "sampling")}
        return self._on_each_device(drafted, context.target, caches[0], arrays)

    def logits_on_text(
        self,
        target: Params,
        tokens: Int[Array, "batch length"],
        taps: Taps,
        anchors: Int[Array, "batch count"],
    ) -> Float32[Array, "batch count drafts vocab"]:
        """The text's own tokens stand in for earlier drafts. `target` is one device's shard."""
        net = Network(self.weights, self.config, self.token_ids, target)
        features, slots = self.features(net, taps), jnp.arange(tokens.shape[1], dtype=jnp.int32)
        heads = self._heads(net, features[:, (slots - self.SHIFT).clip(0)], tokens, slots[None])
        _, keys, values = map(list, zip(*(qkv.apart() for qkv in heads), strict=True))
        places = anchors[..., None] + jnp.arange(self.num_drafts + 1)
        text = jnp.take_along_axis(tokens[:, None], places, axis=2, mode="clip")
        text = text.reshape(anchors.size, -1)

        def choose(logits: Logits, first: int) -> Array:
            return text[:, 1 + first :][:, : logits.shape[1]]

        reach = len(slots) if target.config.full_layers else target.config.window_left
        past = InRows(anchors, features, keys, values, reach)
        logits, _ = self.predict(net, past, text[:, 0], self.num_drafts, choose)
        return logits.reshape(*anchors.shape, *logits.shape[1:])

    def _cached(self, net: Network, cache: PagedCache, batch: Batch, taps: Taps) -> PagedCache:
        """With a `SHIFT`, a slot depends on no later token, and so its page can be shared."""
        features, (first, *others) = self.features(net, taps), cache.pools
        slots = batch.slot_mapping(first.page_size)
        if first.features is not None:
            first = dataclasses.replace(
                first, features=write_slots(first.features, features[:, None], slots)
            )
            where = batch.table.page_table, batch.owners, batch.positions
            features = features_before(dataclasses.replace(cache, pools=(first,)), *where)
        heads = self._heads(net, features, batch.tokens, batch.positions)
        each, backend = zip((first, *others), heads, strict=True), cache.spec.groups[0].backend
        return dataclasses.replace(
            cache, pools=tuple(write.append(pool, qkv, slots, backend)[1] for pool, qkv in each)
        )

    def _heads(
        self, net: Network, features: Hidden, tokens: Array, positions: Array
    ) -> list[FusedQKV]:
        x = self.context(net, features, tokens)
        return [net.heads(layer, x, positions) for layer in range(self.config.num_hidden_layers)]

    def _on_each_device(
        self, function: Callable[..., Any], target: Params, cache: PagedCache, *inputs: Any
    ) -> Any:
        """Each runs the whole drafter, but for its shard of the target's head."""

        def on_shard(drafter: Self, target: Params, *inputs: Any) -> Any:
            parts = drafter.weights, self.config, self.token_ids, as_shard(target)
            return function(drafter, Network(*parts, cache.spec.backend), *inputs)

        arguments = self, target, cache, *inputs
        layout = specs(arguments) if target.mesh else P()
        return tensor_parallel(target).run(on_shard, arguments, layout, P())
