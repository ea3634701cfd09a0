"""DFlash: a few layers that fill in a whole block of masked tokens at once."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int

from jaxllm import arguments
from jaxllm.layers.blocks import Hidden
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.speculative.drafter import Taps
from jaxllm.speculative.learned.base import Choose, LearnedDrafter, Logits, static
from jaxllm.speculative.learned.network import Heads, Network, attend_with_drafts
from jaxllm.speculative.learned.past import InPages, Past


class DFlash(LearnedDrafter):
    """
    Attributes:
        block_size: The anchor and the masks. The whole block runs, however few drafts are wanted.
        sample_from_anchor: A place in the block predicts the next token, and not its own.
        sliding_window_non_causal: Layers with a window see the whole block, as the others do.
    """

    KIND = "dflash"

    block_size: int = static(default=8)
    mask_token_id: int = static(default=0)
    sample_from_anchor: bool = static(default=False)
    sliding_window_non_causal: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.integer("mask_token_id", self.mask_token_id, 0, self.config.vocab_size - 1)
        arguments.integer("block_size", self.block_size)
        if self.num_drafts > (most := self.most_drafts):
            raise ValueError(
                f"a block of {self.block_size} gives at most {most} drafts, not {self.num_drafts}"
            )

    @property
    def most_drafts(self) -> int:
        return self.block_size - (not self.sample_from_anchor)

    def own_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = self.config.hidden_size
        return {"fc": (hidden, len(self.taps) * hidden), "hidden_norm.scale": (hidden,)}

    def features(self, net: Network, taps: Taps) -> Hidden:
        return net.norm("hidden_norm")(net.linear(jnp.concatenate(taps, axis=-1), "fc"))

    def predict(
        self, net: Network, past: Past, anchors: Int[Array, " anchors"], count: int, choose: Choose
    ) -> tuple[Logits, Int[Array, "anchors drafts"]]:
        logits = net.in_target_vocabulary(self.block_logits(net, past, anchors, count))
        return logits, choose(logits, 0)

    def block_logits(
        self, net: Network, past: Past, anchors: Int[Array, " anchors"], count: int
    ) -> Float32[Array, "anchors drafts draft_vocab"]:
        places = np.arange(self.block_size, dtype=np.int32)
        x = net.embed(jnp.where(places == 0, anchors[:, None], self.mask_token_id).ravel())
        for index in range(self.config.num_hidden_layers):
            attend = functools.partial(self._attend, net, past, index)
            norm = net.norm(f"layer_{index}", "attention_norm")
            x = net.layer(index, x, norm, x, past.positions[:, None] + places, attend)
        logits = net.logits(net.norm("norm")(x)).reshape(len(anchors), self.block_size, -1)
        return logits[:, int(not self.sample_from_anchor) :][:, :count]

    def _attend(self, net: Network, past: Past, layer: int, qkv: FusedQKV) -> Heads:
        size, windowed = self.block_size, self.config.layer_specs[layer].windowed
        if not windowed and isinstance(past, InPages) and past.can_hold(size):
            return past.append_and_attend(layer, qkv)
        seen = np.tri(size, dtype=bool) | (self.sliding_window_non_causal or not windowed)
        window = self.config.sliding_window if windowed else None
        return attend_with_drafts(past, layer, *net.by_anchor(qkv, size), seen=seen, window=window)
