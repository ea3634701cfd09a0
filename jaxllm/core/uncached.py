"""Runs the model on whole sequences, without a cache. `forward` and `score` come through here."""

from typing import Any, NamedTuple, Self, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jaxllm import arguments, dtypes
from jaxllm.inputs import integers
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.layers.lm_head import LMHead
from jaxllm.layers.uncached_attention import Segments, UncachedAttention, choose_attention
from jaxllm.models import invariance
from jaxllm.models.params import Params, cast, check_params
from jaxllm.models.sharding import run_model, tensor_parallel
from pallas_kernels.backends import MOSAIC, Backend, default_device, is_hopper

type Tokens = Int[Array | np.ndarray, "batch length"]


class Options(TypedDict, total=False):
    segment_ids: Any
    remat: bool
    dtype: DTypeLike | None
    backend: Any


class Settings(NamedTuple):
    remat: bool
    dtype: np.dtype | None
    attention_backend: Any
    gradient_backend: Backend  # of the other ops whose kernels have gradients
    batch_invariant: bool

    @classmethod
    def checked(
        cls,
        params: Params,
        remat: bool,
        dtype: DTypeLike | None,
        backend: str,
        packed: bool,
        batch_invariant: bool = False,
    ) -> Self:
        check_params(params)
        cast_to = None if dtype is None else dtypes.float_type(dtype)
        dtype = params.dtype if cast_to is None else cast_to
        if arguments.flag("batch_invariant", batch_invariant):
            invariance.check_invariant_model(params)
            if (backend := invariance.invariant_backend(backend)) in MOSAIC:
                invariance.check_invariant_kernels(params.config, dtype)
        asked = {"packed": packed, "score_mod": params.score_mod is not None}
        attention = choose_attention(backend, params.config, dtype, **asked)
        on_hopper = is_hopper(default_device())
        kernels: Any = (
            "mosaic" if backend == "auto" and on_hopper and dtype.itemsize == 2 else backend
        )
        kernels = kernels if kernels in MOSAIC else "xla"
        return cls(arguments.flag("remat", remat), cast_to, attention, kernels, batch_invariant)


class Rows(NamedTuple):
    """What the model reads of each token."""

    tokens: Tokens  # or their embeddings
    positions: Int[Array, "*#batch length"]
    prompt_lens: Int[Array, "*#batch #length"]  # for the kinds of RoPE that follow a length
    firsts: Bool[Array, "batch length"] | None  # where a document begins, if a row holds several

    @classmethod
    def of(cls, tokens: Tokens, segment_ids: Tokens | None, positions: Any = None) -> Self:
        """Each document is a prompt. Its positions count from 0, unless they are given."""
        columns = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
        if segment_ids is None:
            positions = columns if positions is None else positions
            return cls(tokens, positions, positions.max(axis=1, keepdims=True) + 1, None)
        firsts = (segment_ids != jnp.roll(segment_ids, 1, axis=1)) | (columns == 0)
        starts = lax.cummax(jnp.where(firsts, columns, 0), axis=1)
        positions = columns - starts if positions is None else positions
        longest = jax.vmap(lambda own, x: jax.ops.segment_max(x, own, len(own))[own])
        return cls(tokens, positions, longest(starts, positions) + 1, firsts)


def checked_segment_ids(segment_ids: Any, tokens: Tokens) -> Tokens | None:
    shape = {"batch": len(tokens), "length": tokens.shape[1]}
    return None if segment_ids is None else integers("segment_ids", segment_ids, **shape)


def run(params: Params, rows: Rows, settings: Settings, segments: Segments | None = None) -> LMHead:
    """`params` are those of one device. `segments` take the place of the rows' `firsts`."""
    if segments is None and rows.firsts is not None:
        segments = Segments.beginning_at(rows.firsts)
    attend = UncachedAttention(
        settings.attention_backend, settings.gradient_backend, rows.tokens.shape[:2], segments
    )
    layers = params.config.num_hidden_layers
    inputs = rows.tokens, rows.positions, rows.prompt_lens, attend, [None] * layers
    parallel = tensor_parallel(params)
    matmuls = settings.gradient_backend if settings.batch_invariant else "xla"
    execution = ExecutionConfig(
        matmuls, parallel, settings.remat, gradient_backend=settings.gradient_backend
    )
    return run_model(cast(params, settings.dtype), execution, *inputs)[0]
