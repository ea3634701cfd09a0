"""What `prefill`, `decode_step` and `verify` read from the model."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32

from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.cache import KVCache
from jaxllm.kv_cache.paged_model import run
from jaxllm.layers.lm_head import LMHead
from jaxllm.models.params import Params

type Logits = Float32[Array, "*rows vocab"]
type Hidden = tuple[Float[Array, "*tokens hidden"], ...]  # of the layers that were asked for
type Result = tuple[Logits, KVCache]
type ResultWithHidden = tuple[Logits, KVCache, Hidden]


class Outputs(NamedTuple):
    logits: Logits
    hidden: Hidden


def run_for_outputs(
    params: Params,
    cache: KVCache,
    batch: Batch,
    real: Bool[Array, " rows"],
    layers: tuple[int, ...],
) -> tuple[Outputs, KVCache]:
    """The logits of a row that is not `real` are zeros."""

    def read(head: LMHead, real: Bool[Array, " rows"]) -> Outputs:
        logits = jnp.where(real[:, None], head.logits(), 0)
        return Outputs(logits, tuple(head.hidden[layer] for layer in layers))

    return run(params, cache, batch, read, real)


def result(outputs: Outputs, cache: KVCache) -> Result | ResultWithHidden:
    return (outputs.logits, cache, outputs.hidden) if outputs.hidden else (outputs.logits, cache)
