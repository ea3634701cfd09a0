"""Estimates of the memory and the time that one pass of a model takes on each device."""

from jaxllm import devices
from jaxllm.models.params import Params
from jaxllm.models.sharding import bytes_per_device, tensor_parallel
from jaxllm.models.weight_layout import active_weights
from pallas_kernels.recurrent import CHUNK, most_chunks

SECONDS_PER_LAYER = 20e-6  # that a decode step takes beyond reading and multiplying


def activation_bytes(params: Params, tokens: int, sequences: int, expanded_rows: int) -> int:
    """With latent attention, a prompt also expands this many cached rows to keys and values."""
    config = params.config
    widest = max(config.of_layer(spec).intermediate_size for spec in set(config.layer_specs))
    embeddings = config.num_hidden_layers * (config.layer_embedding_size or 0)
    values = tokens * (3 * widest + 6 * config.hidden_size + 3 * embeddings)
    if moe := config.moe:  # each token's rows, in tiles that may be half empty
        values += (
            2 * tokens * moe.experts_per_token * (2 * config.hidden_size + moe.intermediate_size)
        )
    if latent := config.latent:
        channels = latent.expanded_channels(config.head_dim)
        values += expanded_rows * config.num_attention_heads * channels
    if (net := config.delta_net) and not devices.on_cpu():  # XLA holds one chunk at a time
        rows = most_chunks(tokens, sequences) * CHUNK
        values += rows * net.num_value_heads * (2 * CHUNK + net.value_head_dim)
    return values * params.dtype.itemsize


def seconds(params: Params) -> tuple[float, float]:
    """Of a decode step, less its attention: the fixed part, and what each token adds."""
    bandwidth, flops = devices.nominal_rates()
    always = bytes_per_device(params, tokens=0)
    with_one = bytes_per_device(params, tokens=1) if params.config.moe else always
    multiplying = 2 * active_weights(params.config, tensor_parallel(params)) / flops
    own_experts = (with_one - always) / bandwidth
    fixed = always / bandwidth + params.config.num_hidden_layers * SECONDS_PER_LAYER
    return fixed, multiplying + own_experts
