"""Generation as one traceable function with fixed shapes."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32
from numpy.typing import ArrayLike

from jaxllm import arguments, devices, dtypes, inputs
from jaxllm.core.rollout_loop import Ending, Plan, Prompts, SamplerSettings, run_samples
from jaxllm.core.rollout_result import Rollout
from jaxllm.core.score import score
from jaxllm.core.state import Model
from jaxllm.core.wants import Wants
from jaxllm.kv_cache.groups import PAGE_SIZE
from jaxllm.kv_cache.spec import checked_scales
from jaxllm.models.invariance import invariant_backend
from jaxllm.models.params import Params, cast, check_params, without_text
from jaxllm.models.sharding import over_rows
from jaxllm.programs.program import Program
from jaxllm.sampling.adjustments import checked_processor
from jaxllm.sampling.checks import by_token
from jaxllm.sampling.metadata import FILTERS, as_setting
from jaxllm.sampling.options import NEUTRAL, check_option
from jaxllm.sparse.policy import Policy, check_policy
from jaxllm.speculative.drafter import Drafter, check_drafter
from pallas_kernels.backends import Backend, default_device
from pallas_kernels.promotion import standard_promotion

type Number = float | Float[Array, ""]


@standard_promotion()
def rollout(
    params: Params,
    tokens: Int[Array | np.ndarray, "batch length"] | None,
    lengths: Int[Array | np.ndarray, " batch"] | None,
    key: PRNGKeyArray,
    *,
    max_new_tokens: int,
    temperature: Number = 1.0,
    n: int = 1,
    logit_bias: Mapping[int, Number] | None = None,
    logits_processor: Callable[..., Array] | None = None,
    top_logprobs: int = 0,
    prompt_logprobs: bool = False,
    hidden_layers: Sequence[int] = (),
    after: Rollout | None = None,
    resume: bool = False,
    stop_sequences: Sequence[Sequence[int]] = (),
    stop_token_ids: Sequence[int] | None = None,
    ignore_eos: bool = False,
    sparse: Policy | None = None,
    draft: Drafter | None = None,
    max_batch_size: int | None = None,
    dtype: DTypeLike | None = None,
    kv_cache_dtype: DTypeLike | None = None,
    kv_scales: ArrayLike | None = None,
    page_size: int = PAGE_SIZE,
    batch_invariant: bool = False,
    backend: Backend = "auto",
    **options: Number | None,
) -> Rollout:
    """Draws `n` continuations of each prompt `tokens[b, :lengths[b]]`. No gradient flows into it.

    The options mean what they do in `generate`, but only the end tokens come from the
    checkpoint's generation config. `options` are the other numbers that the sampler reads, such as
    `top_p`. They may be traced, and so may the temperature.

    Args:
        after: An earlier rollout, to whose rows `tokens` are appended, such as a tool's answers.
            A row of length 0 is finished, and generates nothing.
        resume: Such a row goes on instead, if `max_new_tokens` had cut it short. That is implied
            if `tokens` and `lengths` are None.
        max_batch_size: The most samples that run at a time, on each shard of a `"data"` axis.
        stop_sequences: Lists of token ids that end a row, and stay in it.
        dtype: The type to compute in, if not the weights': `"bfloat16"` for float32 master weights.
    """
    check_params(params)
    own = [
        p.name for p in inspect.signature(rollout).parameters.values() if p.kind is p.KEYWORD_ONLY
    ]
    arguments.known("option", options, dict.fromkeys([*own, *NEUTRAL]))
    if not isinstance(after, Rollout | None):
        raise arguments.WrongType(f"after must be a Rollout, not {arguments.brief(after)}")
    if arguments.flag("resume", resume) and after is None:
        raise ValueError("resume needs after=, the rollout to go on with")
    vocab, batch = params.config.vocab_size, None if after is None else len(after.sequences)
    if batch and tokens is None and lengths is None:
        tokens, lengths, resume = np.zeros((batch, 0), np.int32), np.zeros(batch, np.int32), True
    else:
        tokens, lengths = inputs.padded_rows(tokens, lengths, vocab, batch, shortest=int(not batch))
    ends = inputs.token_ids("stop_token_ids", stop_token_ids, vocab)
    stops = tuple(inputs.token_ids("a stop sequence", stop, vocab) for stop in stop_sequences)
    if not all(stops):
        raise ValueError("a stop sequence needs at least one token")
    if not arguments.flag("ignore_eos", ignore_eos):
        ends += params.generation_config.eos_token_ids
    dtype = None if dtype is None else dtypes.float_type(dtype)
    stored = params.dtype if dtype is None else dtype
    if kv_cache_dtype is not None:
        stored = dtypes.cache_type("kv_cache_dtype", kv_cache_dtype)
    given = {name: value for name, value in options.items() if value is not None}
    settings = {name: as_setting(name, value) for name, value in given.items()}
    # Whether it is greedy is known before tracing, so that the rest of the sampler is left out.
    greedy = isinstance(temperature, numbers.Real) and not as_setting("temperature", temperature)
    if greedy:
        settings = {name: value for name, value in settings.items() if name not in FILTERS}
    else:
        settings["temperature"] = as_setting("temperature", temperature)
    policy = check_policy(sparse, params)
    policy, arrays = policy.split() if policy else (None, None)
    tree = check_drafter(draft, policy)
    if max_batch_size is not None:
        max_batch_size = arguments.integer("max_batch_size", max_batch_size)
    backend = arguments.choice("backend", backend, get_args(Backend))
    if arguments.flag("batch_invariant", batch_invariant):
        invariant_backend(backend)
    plan = Plan(
        max_new_tokens=arguments.integer("max_new_tokens", max_new_tokens),
        wants=Wants(
            top_logprobs=check_option("top_logprobs", top_logprobs),
            hidden_layers=inputs.hidden_layers(hidden_layers, params.config.num_hidden_layers),
            stop_sequences=stops,
            samples=not greedy,
        ),
        n=arguments.integer("n", n),
        max_batch_size=max_batch_size,
        end_tokens=ends,
        kv_cache_dtype=None if kv_cache_dtype is None else stored,
        kv_scales=checked_scales(params, kv_scales, stored),
        page_size=arguments.integer("page_size", page_size),
        sparse=policy,
        backend=backend,
        batch_invariant=batch_invariant,
        lengths_vary=bool(ends or stops or draft or after),
    )
    processor = checked_processor(logits_processor)
    model = Model(params, draft and draft.for_target(params), processor, arrays)
    rows = min(len(tokens) * plan.n, max_batch_size or 2**31) * tree.size
    # Only the outermost `jit` may give compiler options.
    compiler = {} if devices.tracing() else devices.compiler_options(default_device(), rows)
    sampling = SamplerSettings(settings, {} if logit_bias is None else _biases(logit_bias, vocab))
    out = _jitted(tuple(compiler.items()))(
        without_text(model),
        (tokens, lengths, after),
        inputs.random_key(key),
        sampling,
        plan=plan,
        dtype=dtype,
        resume=resume,
    )
    if not arguments.flag("prompt_logprobs", prompt_logprobs):
        return out
    prompts = out.sequences[:, : -plan.max_new_tokens], out.prompt_lengths
    scores = score(
        lax.stop_gradient(params), *prompts, dtype=dtype, batch_invariant=batch_invariant
    )
    return dataclasses.replace(out, prompt_logprobs=scores)


def _biases(biases: Mapping[int, Number], vocab_size: int) -> dict[int, Any]:
    found = dict(by_token(biases))
    inputs.token_ids("logit_bias's ids", list(found), vocab_size)
    numbers = {token: x for token, x in found.items() if not isinstance(x, jax.Array)}
    return found | check_option("logit_bias", numbers)


@functools.cache
def _jitted(compiler_options: tuple[tuple[str, Any], ...]) -> Program:
    return Program(_rollout, compiler_options=dict(compiler_options) or None)


def _rollout(
    model: Model,
    rows: tuple[Int[Array, "batch length"], Int[Array, " batch"], Rollout | None],
    key: PRNGKeyArray,
    settings: SamplerSettings,
    *,
    plan: Plan,
    dtype: np.dtype | None,
    resume: bool,
) -> Rollout:
    # A prompt's seed follows its index in the whole batch, wherever it runs.
    root = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in, (None, 0))(root, jnp.arange(len(rows[0])))
    model, rows, settings = lax.stop_gradient((model, rows, settings))

    def run(params: Params, rows: Any, others: Any, settings: SamplerSettings) -> Rollout:
        drafter, *rest = others
        drafter = drafter.astype(dtype) if drafter and dtype is not None else drafter
        model = Model(cast(params, dtype), drafter, *rest)
        return _turn(plan, model, settings, resume, *rows)

    return over_rows(run, model.params, (*rows, jax.random.key_data(keys)), model[1:], settings)


def _turn(
    plan: Plan,
    model: Model,
    settings: SamplerSettings,
    resume: bool,
    tokens: Int[Array, "batch length"],
    lengths: Int[Array, " batch"],
    after: Rollout | None,
    seeds: UInt32[Array, "batch 2"],
) -> Rollout:
    """Generates after the earlier turns and the new tokens, and lays the result out beside them."""
    lengths, new = lengths.clip(0, tokens.shape[1]), plan.max_new_tokens
    active, blank = lengths > 0, jnp.zeros(tokens.shape, jnp.float32)
    mask, logprobs = blank[:, 1:] > 0, blank[:, 1:]
    if after is not None:
        active |= resume & (after.lengths > 0) & ~after.stopped & ~after.failed
        mask = jnp.hstack([after.loss_mask, blank > 0])
        logprobs = jnp.hstack([after.sequence_logprobs, blank])
        tokens = _joined(after.sequences, after.sequence_lengths, tokens)
        lengths += after.sequence_lengths
    # A resumed sample's output began after the last token that it was given.
    ends = jnp.arange(2, tokens.shape[1] + 1, dtype=jnp.int32)
    starts = jnp.where(~mask & (ends <= lengths[:, None]), ends, 1).max(axis=1, initial=1)
    texts = _joined(tokens, lengths, jnp.zeros((len(tokens), new), jnp.int32))
    prompts = Prompts(texts, jnp.where(active, lengths, 0), lengths + new, starts, seeds)
    sequences, generated = run_samples(plan, model, prompts, tokens.shape[1], settings)

    lengths, mask, logprobs = (x.repeat(plan.n, axis=0) for x in (lengths, mask, logprobs))
    (counts, stopped, failed, stop_sequence), scores = Ending(*generated.endings), generated.scores
    columns, last = jnp.arange(new), (lengths - 1).clip(0)
    failure = (failed[:, None] > 0) & (columns == counts[:, None])
    if after is not None and resume:  # a sample that does not go on stays ended as it was
        earlier = after.stopped, after.failed, after.stop_sequence
        stopped, failed, stop_sequence = (
            jnp.where(active.repeat(plan.n), now, before.repeat(plan.n))
            for now, before in zip((stopped, failed, stop_sequence), earlier, strict=True)
        )
    return Rollout(
        tokens=jnp.take_along_axis(sequences, lengths[:, None] + columns, axis=1),
        lengths=counts,
        logprobs=jnp.where(failure, jnp.nan, scores.logprobs),
        stopped=stopped > 0,
        failed=failed > 0,
        sequences=sequences,
        prompt_lengths=lengths,
        stop_sequence=stop_sequence,
        loss_mask=_joined(mask, last, columns < counts[:, None]),
        sequence_logprobs=_joined(logprobs, last, scores.logprobs),
        hidden=generated.hidden,
        top_tokens=scores.top and scores.top.tokens,
        top_logprobs=scores.top and scores.top.logprobs,
    )


@jax.vmap
def _joined(first: Array, length: Int[Array, ""], second: Array) -> Array:
    """In each row, `first[:length]`, then `second`, then zeros."""
    first = jnp.where(jnp.arange(len(first)) < length, first, jnp.zeros_like(first))
    return lax.dynamic_update_slice(jnp.pad(first, (0, len(second))), second, (length,))
