"""The one decoder, of which every family is a setting.

It knows nothing of caches: attention is a callable that it is handed.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.layers.blocks import MLP, Attention, Block, Heads, Hidden, RMSNorm
from jaxllm.layers.delta_net import GatedDeltaNet
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.layers.latent import LatentAttention, LatentHeads
from jaxllm.layers.layer_embeddings import AddEmbedding, LayerEmbeddings
from jaxllm.layers.linear import matrix, normal
from jaxllm.layers.lm_head import LMHead
from jaxllm.layers.moe import MoE
from jaxllm.layers.recurrence import DeltaNetOp, Op, Recurrence
from jaxllm.layers.rope import Rotation, rotations
from jaxllm.parallel.tensor_parallel import TensorParallel
from pallas_kernels.attention import ScoreMod
from pallas_kernels.gemm import Norm, add_normed
from pallas_kernels.invariance import by_row

# (heads or a recurrent op, a layer's state) -> (the output [*tokens, q_heads, d], its new state).
# It must be a pytree, such as a `jax.tree_util.Partial`, because each layer is jitted.
type Attend = Callable[[Any, Any], tuple[Array, Any]]
type Hook = Callable[[Hidden, Int[Array, "*tokens"]], Hidden]  # of a layer's output and positions
type ModelScoreMod = Callable[[Array, Array, Array, Array, Array], Array]  # its second is the layer


class LayerInputs(NamedTuple):
    """What a layer gets beside the residual stream and its own state."""

    rotate: Rotation
    attend: Attend
    score_mod: ScoreMod | None
    query_factor: Float[Array, "*tokens"] | None  # under `query_scaling`
    embedding: Float[Array, "*tokens size"] | None  # under `layer_embedding_size`
    shared: Any  # under `shares_kv`, the new state of the layer that it reads


class Layer(Block):
    spec: LayerSpec

    @nn.compact
    def __call__(
        self, x: Hidden, inputs: LayerInputs, state: Any, rows: Int[Array, " rows"] | None = None
    ) -> tuple[Hidden, Any]:
        """Returns the output of all tokens or of `rows`, and the new state."""
        config, spec = self.config, self.spec
        attention = attention_block(spec)(config, self.execution, name="attention")
        mlp = (spec.mlp or (MoE if spec.moe else MLP))(config, self.execution, name="mlp")

        def with_state(request: FusedQKV | LatentHeads | Op | DeltaNetOp) -> Array:
            nonlocal state
            out, state = inputs.attend(request, state)
            return out

        def attend(
            heads: Heads | LatentHeads,
            sinks: Array | None = None,
            norms: tuple[Norm, ...] | None = None,
        ) -> Array:
            """All that the config says of the scores is applied here, so no block can lose it."""
            if isinstance(heads, LatentHeads):
                interleaved = bool(config.latent and config.latent.rope_interleave)
                heads = heads.rotated(inputs.rotate, interleaved)
                return with_state(heads._replace(score_mod=inputs.score_mod))
            if config.attention_sinks and sinks is None:
                shape = (config.num_attention_heads,)
                sinks = attention.param("sinks", nn.initializers.zeros, shape)
            window_left = config.window_left if spec.windowed else -1
            options = window_left, config.attn_logit_softcapping, sinks, inputs.score_mod
            qkv = FusedQKV(heads, inputs.rotate, norms, *options, hidden=x, shared=inputs.shared)
            factor = 1 if inputs.query_factor is None else inputs.query_factor
            return with_state(qkv.with_queries_times(factor * config.query_factor))

        mix = Recurrence(with_state, x.shape[:-1]) if spec.recurrent else attend
        try:
            y, embedding = self._add(attention, x, mix), inputs.embedding
        except AttributeError as error:
            if error.obj is attend:
                error.add_note("A block that keeps a state needs LayerSpec(recurrent=True).")
            raise
        if rows is not None:
            y, embedding = jax.tree.map(lambda x: x[rows], (y, embedding))
        gain = None
        if config.layer_gains:  # transformers does not train them
            gain = jax.lax.stop_gradient(self.param("gain", nn.initializers.ones, (1,)))
        if embedding is None:
            return self._add(mlp, y, gain=gain), state
        y = AddEmbedding(config, self.execution, name="embedding")(self._add(mlp, y), embedding)
        return _times(y, gain), state

    def _add(self, block: Any, x: Hidden, *inputs: Any, gain: Array | None = None) -> Hidden:
        """Adds a block's output to the residual stream, and multiplies the sum by `gain`."""
        config, norms, name = self.config, self.spec.norms, block.name
        before = None if norms == "after" else self.norm(f"{name}_norm", config.hidden_size)
        if norms == "before" and config.residual_multiplier == 1:
            return _times(block(x, before, x, *inputs), gain)
        y = block(x, before, None, *inputs)
        if norms != "before":
            after = self.norm(f"{name}_out_norm", config.hidden_size)
            if config.residual_multiplier == 1:
                return add_normed(x, y, after, gain, self.execution.backend)
            y = after(y)
        return _times(by_row(lambda x, y: x + y * config.residual_multiplier, x, y), gain)


def _times(x: Hidden, gain: Float[Array, " 1"] | None) -> Hidden:
    return x if gain is None else by_row(jnp.multiply, x, shared=(gain,))


def attention_block(spec: LayerSpec) -> Any:
    usual = GatedDeltaNet if spec.recurrent else LatentAttention if spec.latent else Attention
    return spec.attention or usual


@jax.jit(static_argnums=0)
def _run_layer(layer: Layer, weights: Any, *inputs: Any) -> Any:
    """Layers with equal specs share one trace and one lowering; XLA then unrolls them."""
    return layer.apply({"params": weights}, *inputs)


_run_layer_with_remat = jax.checkpoint(_run_layer, static_argnums=0)


class Decoder(nn.Module):
    """On a mesh, `config` gives the sizes of one device's shard."""

    config: Config
    execution: ExecutionConfig = ExecutionConfig()

    @nn.compact
    def __call__(
        self,
        tokens: Int[Array, "*tokens"] | Hidden,
        positions: Int[Array, "*#tokens"],
        prompt_lens: Int[Array, "*#tokens"],
        attend: Attend,
        states: Sequence[Any],
        rows: Int[Array, " rows"] | None = None,
        hooks: Mapping[int, Hook] | None = None,
        score_mod: ModelScoreMod | None = None,
    ) -> tuple[LMHead, tuple[Any, ...]]:
        """Returns the head, with the logits of all tokens or of `rows`, and each layer's new state.

        In place of the tokens it takes their embeddings.
        """
        config = self.config
        table = self.param("embedding", normal, (config.vocab_size, config.hidden_size))
        if jnp.issubdtype(tokens.dtype, jnp.floating):
            x = tokens.astype(table.dtype)
        else:  # an id outside the vocabulary gives NaN, never another token's row
            x = table.at[tokens].get(mode="fill", wrap_negative_indices=False)
            if config.embedding_multiplier != 1:
                x = by_row(lambda x: x * config.embedding_multiplier, x)

        rotate, hidden, new_states = rotations(config, positions, prompt_lens), [], list[Any]()
        factor = embeddings = None
        if config.query_scaling:
            beta, period = config.query_scaling
            periods = (positions // period).astype(jnp.float32)
            factor = by_row(lambda n: 1 + beta * jnp.log1p(n), periods[..., None])[..., 0]
        if config.layer_embedding_size:
            embeddings = LayerEmbeddings(config, self.execution, name="embeddings")(tokens, x)
        run = _run_layer_with_remat if self.execution.remat else _run_layer
        for index, (spec, state) in enumerate(zip(config.layer_specs, states, strict=True)):
            layer = Layer(config.of_layer(spec), self.execution, spec, parent=None)
            own = LayerInputs(
                rotate[spec],
                attend,
                score_mod and self._of_layer(score_mod, index),
                factor,
                None if embeddings is None else embeddings[..., index, :],
                new_states[config.kv_source(index)] if spec.shares_kv else None,
            )
            inputs = x, own, state
            weights = self.variable("params", f"layer_{index}", self._init_layer, layer, inputs)
            hidden.append(x)
            if self.execution.only_logits and index == len(states) - 1:
                x, state = run(layer, weights.value, *inputs, rows)
                positions, rows = positions[rows], None
            else:
                x, state = run(layer, weights.value, *inputs)
            if hooks and index in hooks:
                x = _hooked(hooks[index], index, x, positions)
            new_states.append(state)

        norm = RMSNorm(config, x.shape[-1:], name="norm")()
        hidden.append(norm(x))
        sampled = hidden[-1] if rows is None else norm(x[rows])
        shards = self.execution.parallel.head_shards(config)
        shape = (config.vocab_size // shards, config.hidden_size)
        head = table if config.tie_word_embeddings else matrix(self, "head", shape)
        execution = dataclasses.replace(self.execution, parallel=TensorParallel(None, shards))
        return LMHead(tuple(hidden), sampled, head, config, execution, x), tuple(new_states)

    def _of_layer(self, score_mod: ModelScoreMod, index: int) -> ScoreMod:
        """The index is traced, so that the layers still share their kernels."""
        first_head = self.execution.parallel.shard_index() * self.config.num_attention_heads
        return Partial(_in_layer, score_mod, jnp.int32(index), jnp.int32(first_head))

    def _init_layer(self, layer: Layer, inputs: tuple[Any, ...]) -> Any:
        return _init_layer(layer, self.make_rng("params"), *inputs)


def _in_layer(
    score_mod: ModelScoreMod,
    layer: Array,
    first_head: Array,
    score: Array,
    head: Array,
    *slots: Any,
) -> Array:
    return score_mod(score, layer, first_head + head, *slots)


def _hooked(hook: Hook, layer: int, x: Hidden, positions: Int[Array, "*#tokens"]) -> Hidden:
    found = hook(x, jnp.broadcast_to(positions, x.shape[:-1]))
    if (shape := getattr(found, "shape", None)) != x.shape:
        raise ValueError(f"the hook of layer {layer} must return the shape {x.shape}, not {shape}")
    return found.astype(x.dtype)


@jax.jit(static_argnums=0)
def _init_layer(layer: Layer, key: Array, *inputs: Any) -> Any:
    return layer.init(key, *inputs)["params"]
