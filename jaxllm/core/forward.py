"""The model without a cache. It is differentiable, unless `score` is given a sparse policy."""

import itertools
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, get_args, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from jaxllm import arguments, dtypes, inputs
from jaxllm.core.outputs import Hidden, Logits
from jaxllm.core.sparse_score import sparse_score
from jaxllm.inputs import check_tokens, concrete, integers
from jaxllm.layers import uncached_attention
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.layers.lm_head import LMHead
from jaxllm.models.params import Params, cast, check_params, without_text
from jaxllm.models.sharding import over_rows, run_model, tensor_parallel
from jaxllm.programs.program import Program
from jaxllm.sampling.metadata import as_setting
from jaxllm.sparse.policy import Policy, check_policy
from pallas_kernels.backends import Backend
from pallas_kernels.promotion import standard_promotion

type Tokens = Int[Array | np.ndarray, "batch length"]


class _Options(TypedDict, total=False):
    remat: bool
    dtype: DTypeLike | None
    backend: Any


class _ForwardOptions(_Options, total=False):
    positions: Any
    inputs_embeds: Any


class _ScoreOptions(_Options, total=False):
    temperature: Any
    prompt_lengths: Any
    sparse: Policy | None


@overload
def forward(
    params: Params,
    tokens: Any = None,
    *,
    return_hidden: Literal[False] = False,
    **options: Unpack[_ForwardOptions],
) -> Logits: ...
@overload
def forward(
    params: Params,
    tokens: Any = None,
    *,
    return_hidden: Literal[True],
    **options: Unpack[_ForwardOptions],
) -> tuple[Logits, Hidden]: ...
@standard_promotion()
def forward(
    params: Params,
    tokens: Tokens | None = None,
    *,
    positions: Tokens | None = None,
    inputs_embeds: Float[Array, "batch length hidden"] | None = None,
    return_hidden: bool = False,
    remat: bool = False,
    dtype: DTypeLike | None = None,
    backend: uncached_attention.UncachedBackend = "auto",
) -> Logits | tuple[Logits, Hidden]:
    """The float32 logits `[batch, length, vocab]` after each token. Pad rows on the right.

    Args:
        positions: Each token's position for RoPE, if not 0, 1, 2 and so on. A token still sees
            those before it in its row.
        inputs_embeds: The first layer's input, in place of `tokens`.
        return_hidden: Returns `(logits, hidden)`. `hidden` has every layer's input and then the
            last one's normalised output, each `[batch, length, hidden_size]`.
        remat: The backward pass runs each layer again, instead of keeping what it computed.
        dtype: The type to compute in, if not the weights'. Gradients have the weights' type.
        backend: `"cudnn"` for fused attention, `"xla"`, or `"auto"` for the first that can run.
    """
    settings = _checked(params, remat, dtype, backend)
    if inputs_embeds is None:
        tokens = integers("tokens", tokens, batch=None, length=None)
        check_tokens(tokens, params.config.vocab_size)
    else:
        tokens = inputs.embeddings(tokens, inputs_embeds, params.config.hidden_size)
    positions = inputs.positions_of(tokens, positions)
    return _forward(
        without_text(params),
        (tokens, positions),
        settings=settings,
        return_hidden=arguments.flag("return_hidden", return_hidden),
    )


@overload
def score(
    params: Params,
    tokens: Any,
    lengths: Any,
    *,
    return_entropy: Literal[False] = False,
    return_greedy: Literal[False] = False,
    **options: Unpack[_ScoreOptions],
) -> Float32[Array, "batch length-1"]: ...
@overload
def score(
    params: Params,
    tokens: Any,
    lengths: Any,
    *,
    return_entropy: bool = ...,
    return_greedy: bool = ...,
    **options: Unpack[_ScoreOptions],
) -> tuple[Array, ...]: ...
@standard_promotion()
def score(
    params: Params,
    tokens: Tokens,
    lengths: Int[Array | np.ndarray, " batch"],
    *,
    temperature: float | Float[Array, ""] = 1.0,
    prompt_lengths: Int[Array | np.ndarray, " batch"] | None = None,
    sparse: Policy | None = None,
    remat: bool = False,
    dtype: DTypeLike | None = None,
    backend: uncached_attention.UncachedBackend | Backend = "auto",
    return_entropy: bool = False,
    return_greedy: bool = False,
) -> Float32[Array, "batch length-1"] | tuple[Array, ...]:
    """Entry `[b, t]` is the logprob of `tokens[b, t + 1]`, and 0 where that is past `lengths[b]`.

    It never holds all the logits. The options that it shares with `forward` mean the same.

    Args:
        temperature: Divides the logits. 0 counts as 1, as it does in the logprobs of a rollout.
        prompt_lengths: Scores only the tokens after each row's prompt; the others get 0.
        sparse: Gives the logprobs of generation under this policy, by a decode step for each token.
            They have no gradient, and `backend` is then that of `rollout`.
        return_entropy: Also returns the entropy of the distribution that each token is from.
        return_greedy: Also returns, last, whether each token was the likeliest.
    """
    check_params(params)
    tokens, lengths = inputs.padded_rows(tokens, lengths, params.config.vocab_size)
    if prompt_lengths is not None:
        prompt_lengths = integers("prompt_lengths", prompt_lengths, batch=len(tokens))
        if (
            concrete(prompt_lengths, lengths)
            and ((prompt_lengths < 0) | (prompt_lengths > lengths)).any()
        ):
            raise ValueError(
                f"prompt_lengths must lie between 0 and lengths, which count the prompt too; "
                f"they are {prompt_lengths.tolist()} and {lengths.tolist()}"
            )
    divisor = as_setting("temperature", temperature)
    rows = tokens, lengths, prompt_lengths
    also = tuple(
        map(arguments.flag, ("return_entropy", "return_greedy"), (return_entropy, return_greedy))
    )
    if policy := check_policy(sparse, params.config):
        if prompt_lengths is None and not (policy.evict_every or policy.topk):
            raise ValueError("this policy evicts only from a prompt, so score needs prompt_lengths")
        if arguments.flag("remat", remat):
            raise ValueError("remat is for gradients, and score has none under a sparse policy")
        dtype = None if dtype is None else dtypes.float_type(dtype)
        arguments.choice("backend", backend, get_args(Backend))
        found = sparse_score(
            without_text(params), rows, divisor, policy=policy, dtype=dtype, backend=backend
        )
    else:
        settings = _checked(params, remat, dtype, backend)
        found = _score(
            without_text(params), rows, divisor, settings=settings, entropy=also[0], greedy=also[1]
        )
    return (found[0], *itertools.compress(found[1:], also)) if any(also) else found[0]


class _Settings(NamedTuple):
    remat: bool
    dtype: np.dtype | None
    fused: bool


def _checked(params: Params, remat: bool, dtype: DTypeLike | None, backend: str) -> _Settings:
    check_params(params)
    dtype = None if dtype is None else dtypes.float_type(dtype)
    fused = uncached_attention.can_fuse(
        backend, params.config, params.dtype if dtype is None else dtype
    )
    return _Settings(arguments.flag("remat", remat), dtype, fused)


def _run(
    params: Params,
    tokens: Tokens,
    positions: Int[Array, "*#batch length"],
    prompt_lens: Int[Array, "*#batch 1"],
    settings: _Settings,
) -> LMHead:
    attend = uncached_attention.UncachedAttention(settings.fused)
    inputs = tokens, positions, prompt_lens, attend, [None] * params.config.num_hidden_layers
    execution = ExecutionConfig("xla", tensor_parallel(params), settings.remat)
    return run_model(cast(params, settings.dtype), execution, *inputs)[0]


@Program
def _forward(params: Params, rows: Any, *, settings: _Settings, return_hidden: bool) -> Any:
    def run(params: Params, rows: Any) -> Logits | tuple[Logits, Hidden]:
        tokens, positions = rows
        if positions is None:
            positions = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
        out = _run(params, tokens, positions, positions.max(axis=1, keepdims=True) + 1, settings)
        return (out.logits(), out.hidden) if return_hidden else out.logits()

    return over_rows(run, params, rows)


@Program
def _score(
    params: Params,
    rows: Any,
    temperature: Float32[Array, ""],
    *,
    settings: _Settings,
    entropy: bool,
    greedy: bool,
) -> tuple[Array | None, ...]:
    def run(params: Params, rows: Any, temperature: Float32[Array, ""]) -> Any:
        tokens, lengths, prompt_lengths = rows
        positions = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
        scored = positions < lengths[:, None]
        tokens = jnp.where(scored, tokens, 0)
        if prompt_lengths is None:
            prompt_lengths = lengths
        else:
            scored &= positions >= prompt_lengths[:, None]
        out = _run(params, tokens, positions, prompt_lengths[:, None], settings)
        temperature = jnp.where(temperature == 0, 1, temperature)
        following = jnp.roll(tokens, -1, axis=1)
        logprobs, spread, top = out.scores(following, temperature, entropy, top=int(greedy))
        found = logprobs, spread, top and top.tokens[..., 0] == following
        return jax.tree.map(lambda x: jnp.where(scored[:, 1:], x[:, :-1], x.dtype.type(0)), found)

    return over_rows(run, params, rows, temperature)
