"""Rotary position embeddings. Angles are float32 whatever the model's type."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.config.rope_scaling import RopeScaling
from pallas_kernels.invariance import by_row


class Rotation(NamedTuple):
    cos: Float32[Array, "*tokens pairs"]
    sin: Float32[Array, "*tokens pairs"]


def rotations(
    config: Config, positions: Int[Array, "*tokens"], prompt_lens: Int[Array, "*#tokens"]
) -> dict[LayerSpec, Rotation]:
    """For each kind of layer. One without RoPE rotates by nothing, in the same kernels."""
    return {
        spec: rotation(own, positions, prompt_lens)
        if spec.rope
        else Rotation(
            *(jnp.full((*positions.shape, own.head_dim // 2), x, "float32") for x in (1, 0))
        )
        for spec in dict.fromkeys(config.layer_specs)
        for own in [config.of_layer(spec)]
    }


def rotation(
    config: Config, positions: Int[Array, "*tokens"], prompt_lens: Int[Array, "*#tokens"]
) -> Rotation:
    """Where the kind follows a length, that is the prompt's, and `position + 1` after it."""

    def of_tokens(
        lengths: Int[Array, "*tokens 1"], positions: Int[Array, "*#tokens 1"]
    ) -> Rotation:
        angles, gain = (
            positions.astype(jnp.float32) * _frequencies(config, lengths),
            _gain(config.rope),
        )
        return Rotation(jnp.cos(angles) * gain, jnp.sin(angles) * gain)

    lengths = jnp.maximum(prompt_lens, positions + 1) if config.rope.follows_length else positions
    return by_row(of_tokens, lengths[..., None], positions[..., None])


def _frequencies(config: Config, lengths: Int[Array, "*tokens 1"]) -> Float32[Array, "... pairs"]:
    rope, dim = config.rope, config.rotary_dim
    original = rope.original_max_position_embeddings
    exponents = np.arange(0, dim, 2, dtype=np.float32) / dim
    plain = 1 / (config.rope_theta ** exponents.astype(np.float64)).astype(np.float32)

    def blend(stretched: Float[np.ndarray, " pairs"]) -> Float32[Array, " pairs"]:
        part = np.clip(stretched, 0, 1).astype(np.float32)
        return jnp.asarray(plain * (1 - part) + plain / rope.factor * part)

    match rope.rope_type:
        case "linear":
            return jnp.asarray(plain / rope.factor)
        case "proportional":  # the whole head is paired, and the slower pairs stand still
            turns = np.arange(dim // 2) < int(config.partial_rotary_factor * dim // 2)
            return jnp.asarray(plain / rope.factor * turns)
        case "llama3":
            rotations = original * plain / (2 * math.pi)
            band = max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
            return blend((rope.high_freq_factor - rotations) / band)
        case "yarn":
            low, high = (
                dim / 2 * math.log(original / (2 * math.pi * rotations), config.rope_theta)
                for rotations in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, dim - 1)
            return blend((np.arange(dim // 2) - low) / (high - low or 1e-3))
        case "dynamic":
            excess = jnp.maximum(lengths - original, 0).astype(jnp.float32) / original
            return jnp.power(1 + rope.factor * excess, -exponents * dim / max(dim - 2, 1)) * plain
        case "longrope":
            short, long = np.array([rope.short_factor, rope.long_factor], np.float32)
            return jnp.where(lengths > original, plain / long, plain / short)
    return jnp.asarray(plain)


def _gain(rope: RopeScaling) -> float:
    """What yarn and longrope multiply queries and keys by."""
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = math.log(max(rope.factor, 1))
    if rope.rope_type == "longrope":
        return math.sqrt(1 + growth / math.log(rope.original_max_position_embeddings))
    if rope.rope_type != "yarn":
        return 1.0
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale / 10) / (1 + growth * rope.mscale_all_dim / 10)
    return 1 + growth / 10
