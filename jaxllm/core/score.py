"""The logprobs of given tokens. They are differentiable, unless there is a sparse policy."""

import itertools
from typing import Any, Literal, Unpack, get_args, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from jaxllm import arguments, dtypes, inputs
from jaxllm.core import uncached
from jaxllm.core.sparse_score import sparse_score
from jaxllm.core.uncached import Rows, Settings, Tokens
from jaxllm.inputs import concrete, integers
from jaxllm.layers.uncached_attention import UncachedBackend
from jaxllm.models.params import Params, check_params, without_text
from jaxllm.models.sharding import over_rows
from jaxllm.programs.program import Program
from jaxllm.sampling.metadata import as_setting
from jaxllm.sparse.policy import Policy, check_policy
from pallas_kernels.backends import Backend
from pallas_kernels.promotion import standard_promotion


class _Options(uncached.Options, total=False):
    temperature: Any
    prompt_lengths: Any
    sparse: Policy | None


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
    return_entropy: bool = ...,
    return_greedy: bool = ...,
    **options: Unpack[_Options],
) -> tuple[Array, ...]: ...
@standard_promotion()
def score(
    params: Params,
    tokens: Tokens,
    lengths: Int[Array | np.ndarray, " batch"],
    *,
    temperature: float | Float[Array, ""] = 1.0,
    prompt_lengths: Int[Array | np.ndarray, " batch"] | None = None,
    segment_ids: Tokens | None = None,
    sparse: Policy | None = None,
    remat: bool = False,
    dtype: DTypeLike | None = None,
    backend: UncachedBackend | Backend = "auto",
    return_entropy: bool = False,
    return_greedy: bool = False,
) -> Float32[Array, "batch length-1"] | tuple[Array, ...]:
    """Entry `[b, t]` is the logprob of `tokens[b, t + 1]`, and 0 where that is past `lengths[b]`.

    It never holds all the logits. The options that it shares with `forward` mean the same.

    Args:
        temperature: Divides the logits. 0 counts as 1, as it does in the logprobs of a rollout.
        prompt_lengths: Scores only the tokens after each row's prompt; the others get 0.
        segment_ids: As in `forward`. A document's first token gets 0.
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
    segment_ids = uncached.checked_segment_ids(segment_ids, tokens)
    if segment_ids is not None and (prompt_lengths is not None or sparse is not None):
        raise ValueError(
            "prompt_lengths and sparse are for rows of one document, and cannot go with segment_ids"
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
        settings = Settings.checked(params, remat, dtype, backend, packed=segment_ids is not None)
        found = _score(
            without_text(params),
            (*rows, segment_ids),
            divisor,
            settings=settings,
            entropy=also[0],
            greedy=also[1],
        )
    return (found[0], *itertools.compress(found[1:], also)) if any(also) else found[0]


@Program
def _score(
    params: Params,
    rows: Any,
    temperature: Float32[Array, ""],
    *,
    settings: Settings,
    entropy: bool,
    greedy: bool,
) -> tuple[Array | None, ...]:
    def run(params: Params, rows: Any, temperature: Float32[Array, ""]) -> Any:
        tokens, lengths, prompt_lengths, segment_ids = rows
        columns = jnp.arange(tokens.shape[1], dtype=jnp.int32)
        scored = columns < lengths[:, None]
        tokens = jnp.where(scored, tokens, 0)
        if segment_ids is not None:  # the padding becomes one more document
            last = jnp.take_along_axis(segment_ids, lengths[:, None] - 1, axis=1, mode="clip")
            rows = Rows.of(tokens, jnp.where(scored, segment_ids, ~last))
            scored &= ~rows.firsts
        else:
            prompt_lens = lengths if prompt_lengths is None else prompt_lengths
            rows = Rows(tokens, columns[None], prompt_lens[:, None], None)
        if prompt_lengths is not None:
            scored &= columns >= prompt_lengths[:, None]
        out = uncached.run(params, rows, settings)
        temperature = jnp.where(temperature == 0, 1, temperature)
        following = jnp.roll(tokens, -1, axis=1)
        logprobs, spread, top = out.scores(following, temperature, entropy, top=int(greedy))
        found = logprobs, spread, top and top.tokens[..., 0] == following
        return jax.tree.map(lambda x: jnp.where(scored[:, 1:], x[:, :-1], x.dtype.type(0)), found)

    return over_rows(run, params, rows, temperature)
