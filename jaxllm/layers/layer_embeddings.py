"""Gemma 4's second embedding of each token, of which every layer gets a part."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.layers.blocks import Block, Hidden
from jaxllm.layers.linear import normal
from pallas_kernels.invariance import by_row


class LayerEmbeddings(Block):
    """Half of it is looked up, and half is projected from the usual embedding `x`."""

    @nn.compact
    def __call__(
        self, tokens: Int[Array, "*tokens"], x: Hidden
    ) -> Float[Array, "*tokens layers size"]:
        if jnp.issubdtype(tokens.dtype, jnp.floating):
            raise ValueError(
                "this model's layers embed the tokens too, so it takes no inputs_embeds"
            )
        config, size = self.config, self.config.layer_embedding_size
        shape = *tokens.shape, config.num_hidden_layers, size
        table = self.param("table", normal, (config.vocab_size, config.num_hidden_layers * size))
        projected = self.linear("projection", table.shape[1])(x) * config.hidden_size**-0.5
        own = table.at[tokens].get(mode="clip").reshape(shape)
        projected = self.norm("norm", size)(projected.reshape(shape))
        return by_row(lambda a, b: (a + b * size**0.5) * 0.5**0.5, projected, own)


class AddEmbedding(Block):
    """The hidden state gates the layer's part, which then joins it."""

    @nn.compact
    def __call__(self, x: Hidden, embedding: Float[Array, "*tokens size"]) -> Hidden:
        gate = by_row(jax.nn.gelu, self.linear("gate", embedding.shape[-1])(x))
        y = self.linear("out", self.config.hidden_size)(gate * embedding)
        return by_row(jnp.add, x, self.norm("norm", self.config.hidden_size)(y))
