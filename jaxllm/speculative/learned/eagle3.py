"""EAGLE-3: one layer, which runs once for each draft on a token and on the state before it."""

import functools
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxllm.layers.blocks import Hidden
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.models.params import Params
from jaxllm.models.weight_layout import weight_shapes
from jaxllm.speculative.drafter import Taps
from jaxllm.speculative.learned.base import Choose, LearnedDrafter, Logits, static
from jaxllm.speculative.learned.network import Heads, Network, attend_with_drafts
from jaxllm.speculative.learned.past import Past


class Eagle3(LearnedDrafter):
    """
    Attributes:
        norm_before_fc: The taps are normalised together before `fc`, or with `fc_norm` each alone.
        norm_before_residual: The layer adds to the normalised state.
        norm_output: The next draft starts from the normalised output.
    """

    KIND, SHIFT = "eagle3", 1

    norm_before_fc: bool = static(default=False)
    fc_norm: bool = static(default=False)
    norm_before_residual: bool = static(default=False)
    norm_output: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (layers := self.config.num_hidden_layers) != 1:
            raise ValueError(f"an EAGLE-3 drafter must have one layer, not {layers}")
        if self.config.sliding_window == 1:
            raise ValueError("an EAGLE-3 drafter's sliding_window must be at least 2")

    def fitted(self, target: Params) -> Self:
        """A checkpoint that names no taps reads the paper's three."""
        layers = target.config.num_hidden_layers
        return LearnedDrafter.fitted(
            self.replace(taps=self.taps or (2, layers // 2, layers - 3)), target
        )

    def own_shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, count, qkv = (
            self.config.hidden_size,
            len(self.taps) or 3,
            "layer_0.attention.qkv.weight",
        )
        return {
            "fc": (hidden, count * hidden),
            qkv: (*weight_shapes(self.config)[qkv][:-1], 2 * hidden),
            "layer_0.hidden_norm.scale": (hidden,),
            **({"input_norm.scale": (count * hidden,)} if self.norm_before_fc else {}),
            **{f"fc_norm.{index}.scale": (hidden,) for index in range(count * self.fc_norm)},
        }

    def features(self, net: Network, taps: Taps) -> Hidden:
        if self.fc_norm:
            taps = tuple(net.norm("fc_norm", str(index))(x) for index, x in enumerate(taps))
        x = jnp.concatenate(taps, axis=-1)
        return net.linear(net.norm("input_norm")(x) if self.norm_before_fc else x, "fc")

    def context(self, net: Network, features: Hidden, tokens: Int[Array, "*tokens"]) -> Array:
        embedded = net.norm("layer_0", "attention_norm")(net.embed(tokens))
        return jnp.concatenate([embedded, net.norm("layer_0", "hidden_norm")(features)], axis=-1)

    def predict(
        self, net: Network, past: Past, anchors: Int[Array, " anchors"], count: int, choose: Choose
    ) -> tuple[Logits, Int[Array, "anchors drafts"]]:
        # Slot 0 has no token before it. The anchor's own row counts towards the window.
        window = self.config.sliding_window and self.config.sliding_window - 1
        over = functools.partial(attend_with_drafts, past, 0, first=1, window=window)
        keys, values, logits, tokens = list[Heads](), list[Heads](), [], [anchors[:, None]]

        def attend(qkv: FusedQKV) -> Heads:
            q, k, v = net.by_anchor(qkv, rows=1)
            keys.append(k)
            values.append(v)
            return over(q, jnp.concatenate(keys, axis=1), jnp.concatenate(values, axis=1))

        state = past.last_features()
        for index in range(count):
            x = self.context(net, state, tokens[-1][:, 0])
            residual = x[:, state.shape[1] :] if self.norm_before_residual else state
            out = net.layer(0, x, None, residual, past.positions[:, None] + index, attend)
            normalised = net.norm("norm")(out)
            state = normalised if self.norm_output else out
            logits.append(net.in_target_vocabulary(net.logits(normalised))[:, None])
            tokens.append(choose(logits[-1], index))
        return jnp.concatenate(logits, axis=1), jnp.concatenate(tokens[1:], axis=1)
