"""The logprobs of given texts, and how far they lie from a teacher's. Both are differentiable."""

import functools
from typing import Any, Literal, Unpack, get_args, overload

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from jaxllm import arguments, devices, dtypes
from jaxllm.core import uncached
from jaxllm.core.extra_results import ExtraResults
from jaxllm.core.per_token import (
    Loss,
    PackingOptions,
    Read,
    ScoreInputs,
    after_each_token,
    loss_by_row,
)
from jaxllm.core.sparse_score import sparse_score
from jaxllm.core.uncached import Settings, Tokens
from jaxllm.layers.lm_head import LMHead
from jaxllm.layers.uncached_attention import UncachedBackend
from jaxllm.models.invariance import refuse
from jaxllm.models.params import Params, check_params, without_text
from jaxllm.programs.program import Program
from jaxllm.sampling.metadata import as_setting
from jaxllm.sparse.policy import Policy, check_policy
from pallas_kernels.backends import Backend
from pallas_kernels.promotion import standard_promotion

type Lengths = Int[Array | np.ndarray, " batch"]


class _Options(uncached.Options, total=False):
    temperature: Any
    prompt_lengths: Any
    max_num_tokens: int | None
    n: int
    sparse: Policy | None
    batch_invariant: bool


@overload
def score(
    params: Params,
    tokens: Any,
    lengths: Any,
    *,
    return_entropy: Literal[False] = False,
    return_greedy: Literal[False] = False,
    **options: Unpack[_Options],
) -> Float32[Array, "batch length-1"]: ...
@overload
def score(
    params: Params,
    tokens: Any,
    lengths: Any,
    *,
    loss: Loss,
    return_entropy: bool = ...,
    return_greedy: bool = ...,
    top_logprobs: int = ...,
    **options: Unpack[_Options],
) -> Float32[Array, ""]: ...
@overload
def score(
    params: Params,
    tokens: Any,
    lengths: Any,
    *,
    loss: Literal[None] = None,
    return_entropy: bool = ...,
    return_greedy: bool = ...,
    top_logprobs: int = ...,
    **options: Unpack[_Options],
) -> tuple[Any, ...]: ...
@standard_promotion()
def score(
    params: Params,
    tokens: Tokens,
    lengths: Lengths,
    *,
    temperature: float | Float[Array, ""] = 1.0,
    prompt_lengths: Lengths | None = None,
    segment_ids: Tokens | None = None,
    max_num_tokens: int | None = None,
    n: int = 1,
    loss: Loss | None = None,
    sparse: Policy | None = None,
    batch_invariant: bool = False,
    remat: bool = False,
    dtype: DTypeLike | None = None,
    backend: UncachedBackend | Backend = "auto",
    return_entropy: bool = False,
    return_greedy: bool = False,
    top_logprobs: int = 0,
) -> Any:
    """Entry `[b, t]` is the logprob of `tokens[b, t + 1]`, and 0 where that is past `lengths[b]`.

    It never holds all the logits. The options that it shares with `forward` mean the same.

    Args:
        temperature: Divides the logits. 0 counts as 1, as it does in the logprobs of a rollout.
        prompt_lengths: Scores only the tokens after each row's prompt; the others get 0.
        segment_ids: As in `forward`. A document's first token gets 0.
        max_num_tokens: Leaves out the padding, and runs whole rows in passes of this many tokens.
        n: Each `n` adjacent rows are a group. What they begin with alike is computed once.
        loss: A function of the results, which returns a term for each token or each row, from that
            row alone. The call then returns their sum, whose gradient runs each pass only once.
        sparse: Gives the logprobs of generation under this policy, by a decode step for each token.
            They have no gradient, and `backend` is then that of `rollout`.
        batch_invariant: Gives the very bits of generation with this option, also under `grad`.
        return_entropy: Also returns the entropy of the distribution that each token is from.
        return_greedy: Also returns, next, whether each token was the likeliest.
        top_logprobs: Also returns, last, the `logprobs` and the `tokens` of this many likeliest.
    """
    check_params(params)
    texts = ScoreInputs.checked(params, tokens, lengths, prompt_lengths, segment_ids)
    packing, divisor = (
        PackingOptions.checked(texts, max_num_tokens, n),
        as_setting("temperature", temperature),
    )
    extras = ExtraResults(
        arguments.flag("return_entropy", return_entropy),
        arguments.flag("return_greedy", return_greedy),
        arguments.integer("top_logprobs", top_logprobs, 0, params.config.vocab_size),
    )
    if arguments.flag("batch_invariant", batch_invariant):
        refuse({"a sparse policy": sparse, "segment_ids": segment_ids is not None})
    if policy := check_policy(sparse, params):
        if prompt_lengths is None and not (policy.evict_every or policy.topk):
            raise ValueError("this policy evicts only from a prompt, so score needs prompt_lengths")
        if arguments.flag("remat", remat):
            raise ValueError("remat is for gradients, and score has none under a sparse policy")
        if packing or loss or segment_ids is not None:
            raise ValueError("sparse cannot go with segment_ids, max_num_tokens, n or loss")
        dtype = None if dtype is None else dtypes.float_type(dtype)
        arguments.choice("backend", backend, get_args(Backend))
        policy, arrays = policy.split()
        static = {"extras": extras, "policy": policy, "dtype": dtype, "backend": backend}
        found = sparse_score(without_text(params), texts[:3], divisor, arrays, **static)
    else:
        options = {
            "remat": remat,
            "dtype": dtype,
            "backend": backend,
            "batch_invariant": batch_invariant,
        }
        found = _run(extras, (params,), texts, divisor, packing, loss, **options)
    return found if loss or len(found) > 1 else found[0]


@standard_promotion()
def kl_divergence(
    params: Params,
    teacher: Params,
    tokens: Tokens,
    lengths: Lengths,
    *,
    temperature: float | Float[Array, ""] = 1.0,
    prompt_lengths: Lengths | None = None,
    segment_ids: Tokens | None = None,
    max_num_tokens: int | None = None,
    n: int = 1,
    loss: Loss | None = None,
    remat: bool = False,
    dtype: DTypeLike | None = None,
    backend: UncachedBackend = "auto",
) -> Float32[Array, "*batch_and_length"]:
    """KL(params || teacher) over the whole vocabulary, for each token that `score` would score.

    It never holds all the logits. Both models have gradients, so swapping them gives the forward
    KL. The options are those of `score`, and hold for both.
    """
    check_params(params)
    check_params(teacher, "teacher")
    if (ours := params.config.vocab_size) != (theirs := teacher.config.vocab_size):
        raise ValueError(f"the vocabularies must be alike, but have {ours} and {theirs} tokens")
    if params.mesh != teacher.mesh:
        raise ValueError("the teacher must lie on the mesh of params; load both with the same one")
    texts = ScoreInputs.checked(params, tokens, lengths, prompt_lengths, segment_ids)
    packing, divisor = (
        PackingOptions.checked(texts, max_num_tokens, n),
        as_setting("temperature", temperature),
    )
    options = {"remat": remat, "dtype": dtype, "backend": backend}
    found = _run(_divergence, (params, teacher), texts, divisor, packing, loss, **options)
    return found if loss else found[0]


def _divergence(heads: list[LMHead], targets: Array, temperature: Array, keep: bool) -> Any:
    return (heads[0].divergence(heads[1], temperature),)


def _run(
    read: Read,
    models: tuple[Params, ...],
    texts: ScoreInputs,
    temperature: Any,
    packing: PackingOptions | None,
    loss: Loss | None,
    **options: Any,
) -> Any:
    """A `loss` stays out of every cache, since what it closes over may have changed."""
    if not (loss is None or callable(loss)):
        raise arguments.WrongType(f"loss must be a function, not {arguments.brief(loss)}")
    packed = packing is not None or texts.segment_ids is not None
    settings = tuple(Settings.checked(params, packed=packed, **options) for params in models)
    inputs = without_text(models), texts, temperature
    # In float16, a factor that the caller puts on the loss must reach the backward pass.
    half = any("float16" in (x.dtype, own.dtype) for x, own in zip(models, settings, strict=True))
    if loss and packing and devices.transforming() and not half:
        fixed: Any = {"settings": settings, "options": packing, "loss": loss}
        return jax.jit(functools.partial(after_each_token, read, **fixed))(*inputs)
    found = _results(*inputs, read=read, settings=settings, packing=packing)
    return found if loss is None else loss_by_row(loss, found).sum()


@Program
def _results(*inputs: Any, read: Read, settings: Any, packing: PackingOptions | None) -> Any:
    models, texts, temperature = inputs
    return after_each_token(read, models, texts, temperature, settings, packing)
