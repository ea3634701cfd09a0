"""The model without a cache."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from jaxllm.decoding.inputs import check_tokens, integers
from jaxllm.model.llama import Llama
from jaxllm.model.params import Params, check_params
from jaxllm.model.rope import rotation


def forward(
    params: Params, tokens: Int[Array | np.ndarray, "batch length"]
) -> Float32[Array, "batch length vocab"]:
    """The logits after every token. It is differentiable, and rows may be padded on the right."""
    check_params(params)
    tokens = integers("tokens", tokens, batch=None, length=None)
    check_tokens(tokens, params.config.vocab_size)
    return _forward(params, tokens)


@jax.jit
def _forward(
    params: Params, tokens: Int[Array, "batch length"]
) -> Float32[Array, "batch length vocab"]:
    config, length = params.config, tokens.shape[1]

    def attend(
        q: Float[Array, "batch length q_heads d"],
        k: Float[Array, "batch length kv_heads d"],
        v: Float[Array, "batch length kv_heads d"],
        state: None,
    ) -> tuple[Float[Array, "batch length q_heads d"], None]:
        window = None if config.sliding_window is None else (config.window_left, 0)
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=True, local_window_size=window
        ), state

    rotate = rotation(config, jnp.arange(length), jnp.int32(length))
    inputs = (tokens, rotate, jax.tree_util.Partial(attend), [None] * config.num_hidden_layers)
    return Llama(config).apply({"params": params.weights}, *inputs)[0]
