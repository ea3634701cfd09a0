"""The Llama model. It knows nothing of caches: attention is a callable that it is handed.

Matrices are `[outputs, inputs]`, as in Hugging Face checkpoints. The fused ones are laid out so
that a share of the heads, or of the MLP's width, is a plain slice of one axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.model.config import Config
from jaxllm.model.readout import Readout
from jaxllm.model.rope import Rotation
from jaxllm.model.sharding import ONE_DEVICE, Split

# (q, k, v, a layer's state) -> (output, its new state), with arrays [*tokens, heads, d].
# It must be a pytree, such as a `jax.tree_util.Partial`, because each layer is jitted.
type Attend = Callable[[Array, Array, Array, Any], tuple[Array, Any]]

normal = nn.initializers.normal(0.02)


class Linear(nn.Module):
    features: tuple[int, ...]
    use_bias: bool = False
    inputs: Split = ONE_DEVICE

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "..."]:
        weight = self.param("weight", normal, (*self.features, x.shape[-1]))
        # As a matrix, because XLA would otherwise transpose a fused weight at every step.
        y = jnp.tensordot(x, weight.reshape(-1, x.shape[-1]), axes=(-1, -1))
        y = self.inputs.total(y).reshape(*x.shape[:-1], *self.features)
        return y + self.param("bias", nn.initializers.zeros, self.features) if self.use_bias else y


class RMSNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        wide = x.astype(jnp.float32)
        wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (wide * scale).astype(x.dtype)


class Attention(nn.Module):
    config: Config
    split: Split

    @nn.compact
    def __call__(
        self, x: Float[Array, "*tokens hidden"], rotate: Rotation, attend: Attend, state: Any
    ) -> tuple[Float[Array, "*tokens hidden"], Any]:
        config, tokens = self.config, x.shape[:-1]
        kv_heads, d = config.num_key_value_heads, config.head_dim
        group = config.num_attention_heads // kv_heads
        # Each KV head's rows are its group's queries, then its key, then its value.
        qkv = Linear((kv_heads, group + 2, d), config.qkv_bias, name="qkv")(x)
        q = qkv[..., :group, :].reshape(*tokens, kv_heads * group, d)
        k, v = qkv[..., group, :], qkv[..., group + 1, :]
        if config.qk_norm:
            q = RMSNorm(config.rms_norm_eps, name="q_norm")(q)
            k = RMSNorm(config.rms_norm_eps, name="k_norm")(k)
        out, state = attend(rotate(q), rotate(k), v, state)
        out = out.reshape(*tokens, kv_heads * group * d)
        return Linear((config.hidden_size,), config.out_bias, self.split, name="out")(out), state


class MLP(nn.Module):
    config: Config
    split: Split

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens hidden"]:
        config = self.config
        both = Linear((2, config.intermediate_size), config.mlp_bias, name="gate_up")(x)
        gate, up = jnp.unstack(both.astype(jnp.float32), axis=-2)
        inner = (nn.silu(gate) * up).astype(x.dtype)
        return Linear((config.hidden_size,), config.mlp_bias, self.split, name="down")(inner)


class Layer(nn.Module):
    config: Config
    split: Split

    @nn.compact
    def __call__(
        self, x: Float[Array, "*tokens hidden"], rotate: Rotation, attend: Attend, state: Any
    ) -> tuple[Float[Array, "*tokens hidden"], Any]:
        config, split = self.config, self.split
        normed = RMSNorm(config.rms_norm_eps, name="attention_norm")(x)
        out, state = Attention(config, split, name="attention")(normed, rotate, attend, state)
        x += out
        normed = RMSNorm(config.rms_norm_eps, name="mlp_norm")(x)
        return x + MLP(config, split, name="mlp")(normed), state


@jax.jit(static_argnums=0)
def _run_layer(layer: Layer, weights: Any, *inputs: Any) -> Any:
    """All layers share one trace and one lowering; XLA then unrolls them."""
    return layer.apply({"params": weights}, *inputs)


_run_layer_twice = jax.checkpoint(_run_layer, static_argnums=0)


class Llama(nn.Module):
    """On a mesh, `config` gives the sizes of one device's share."""

    config: Config
    split: Split = ONE_DEVICE
    remat: bool = False

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "*tokens"],
        rotate: Rotation,
        attend: Attend,
        states: Sequence[Any],
        rows: Int[Array, " rows"] | None = None,
    ) -> tuple[Readout, tuple[Any, ...]]:
        """Returns the output for every token, or for `rows` alone, and each layer's new state."""
        config = self.config
        table = self.param("embedding", normal, (config.vocab_size, config.hidden_size))
        # An id outside the vocabulary gives NaN, never another token's row.
        x = table.at[tokens].get(mode="fill", wrap_negative_indices=False)

        layer, hidden, new_states = Layer(config, self.split, parent=None), [], []
        run = _run_layer_twice if self.remat else _run_layer
        for index, state in enumerate(states):
            inputs = (x, rotate, attend, state)
            weights = self.variable("params", f"layer_{index}", self._init_layer, layer, inputs)
            hidden.append(x)
            x, state = run(layer, weights.value, *inputs)
            new_states.append(state)

        x = RMSNorm(config.rms_norm_eps, name="norm")(x if rows is None else x[rows])
        parts = self.split.head_parts(config)
        shape = (config.vocab_size // parts, config.hidden_size)
        head = table if config.tie_word_embeddings else self.param("head", normal, shape)
        return Readout((*hidden, x), head, Split(parts=parts)), tuple(new_states)

    def _init_layer(self, layer: Layer, inputs: tuple[Any, ...]) -> Any:
        return _init_layer(layer, self.make_rng("params"), *inputs)


@jax.jit(static_argnums=0)
def _init_layer(layer: Layer, key: Array, *inputs: Any) -> Any:
    return layer.init(key, *inputs)["params"]
