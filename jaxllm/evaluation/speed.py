"""Times generation end to end, through the public API, after checking what it generates."""

import dataclasses
import math
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.core.forward import forward
from jaxllm.engine.api import generate
from jaxllm.engine.engine import Engine
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.sizing import choose_limits
from jaxllm.evaluation.sizes import fixed_sizes
from jaxllm.models.params import Params
from jaxllm.models.sharding import bytes_per_device
from jaxllm.models.weight_layout import active_weights, count_weights, state_shapes
from jaxllm.outputs import Stats
from jaxllm.sampling.options import NEUTRAL

CHECKED_TOKENS = 8
# How far a logprob may lie from that of `forward`, by the size of the narrowest type in use. A
# token drawn from unrelated logits is off by about 5.
TOLERANCE = {4: 1e-3, 2: 0.5, 1: 1.5}


@dataclasses.dataclass(frozen=True)
class Speed:
    """Rates are tokens per second.

    Attributes:
        prefill: Prompt tokens, until every sequence has its first new token.
        decode: New tokens, while every sequence is decoding. None if that never happens.
        generate: New tokens, over a whole call of `generate`.
        stats: Those of the last run.
    """

    prefill: float
    decode: float | None
    generate: float
    logprob_error: float
    stats: Stats


def measure(
    params: Params,
    batch_size: int,
    prompt_len: int,
    new_tokens: int,
    sampling: Mapping[str, Any],
    engine_options: Mapping[str, Any],
    repeats: int,
    profile: Path | None = None,
) -> Speed:
    """Medians over `repeats` runs, each on fresh random prompts. One more is profiled."""
    rng = np.random.default_rng(0)

    def prompts() -> list[list[int]]:
        return rng.integers(params.config.vocab_size, size=(batch_size, prompt_len)).tolist()

    # The sizes that `generate` would choose, so that an `Engine` shares its compilations.
    options = {"max_batch_size": batch_size, **engine_options}
    chosen = EngineOptions(**options).for_target(params)
    limits = choose_limits(params, chosen, [prompt_len + new_tokens] * batch_size)
    options |= fixed_sizes(chosen, limits)
    asked = {"temperature": 0, **sampling, "max_new_tokens": new_tokens, "ignore_eos": True}

    checked = {**options, "max_new_tokens": min(CHECKED_TOKENS, new_tokens)}
    if chosen.sparse:  # only the first token is that of dense attention
        checked["max_new_tokens"] = 1
    error = _check(params, prompts(), checked)
    tolerance = TOLERANCE[min(params.dtype.itemsize, chosen.cache_specs(params)[0].dtype.itemsize)]
    if not error <= tolerance:
        raise FloatingPointError(
            f"generated logprobs differ from those of forward by {error:.3g}, more than "
            f"{tolerance}, so nothing was timed"
        )

    generate(params, prompts(), **asked, **options)
    runs = []
    for _ in range(repeats):
        batch, start = prompts(), time.perf_counter()
        generate(params, batch, **asked, **options)
        whole = batch_size * new_tokens / (time.perf_counter() - start)
        runs.append((*_phases(Engine(params, **options), prompts(), asked), whole))
    if profile:
        with jax.profiler.trace(profile, create_perfetto_trace=True):
            generate(params, prompts(), **asked, **options)
    prefill, decode, stats, calls = zip(*runs, strict=True)
    return Speed(
        prefill=statistics.median(prefill),
        decode=None if None in decode else statistics.median(decode),
        generate=statistics.median(calls),
        logprob_error=error,
        stats=stats[-1],
    )


def decode_bytes(params: Params, slot_bytes: int, batch_size: int, context: float) -> float:
    """What a decode step must move: the cache, and the weights less an untied embedding."""
    config = params.config
    unread = 0 if config.tie_word_embeddings else params.weights["embedding"].nbytes
    cached = [spec for spec in config.layer_specs if not (spec.recurrent or spec.shares_kv)]
    sizes = [math.prod(config.of_layer(spec).cached_shape[:2]) for spec in cached]
    seen = math.sumprod([_seen(config, spec, context) for spec in cached], sizes) / sum(sizes)
    whole = dataclasses.replace(params, mesh=None)
    states = state_shapes(config, params.dtype) if config.recurrent_layers else ()
    rewritten = 2 * len(config.recurrent_layers) * sum(math.prod(s) * t.itemsize for s, t in states)
    return (
        bytes_per_device(whole, batch_size) - unread + batch_size * (seen * slot_bytes + rewritten)
    )


def prefill_flops(params: Params, prompt_len: int) -> float:
    """Per prompt token: the layers' matmuls, and causal attention."""
    config = params.config
    layers = active_weights(config) - count_weights(
        config, counts=lambda name: "layer_" not in name
    )

    def attention(spec: LayerSpec) -> float:
        d = config.of_layer(spec).head_dim
        channels = config.latent.expanded_channels(d) if config.latent else 2 * d
        return _seen(config, spec, prompt_len / 2) * config.num_attention_heads * channels

    return 2 * (layers + sum(attention(s) for s in config.layer_specs if not s.recurrent))


def _seen(config: Config, spec: LayerSpec, context: float) -> float:
    """How many of these tokens a query of this layer sees."""
    return min(context, config.sliding_window or context) if spec.windowed else context


def _check(params: Params, prompts: list[list[int]], options: Mapping[str, Any]) -> float:
    """Compares the last sequence's greedy tokens with the model run without a cache."""
    plain: dict[str, Any] = dict(NEUTRAL)
    plain |= {"ignore_eos": True, "logprobs": True}
    result = generate(params, prompts, **plain, **options)[-1]
    tokens = np.array([result.prompt_token_ids + result.token_ids[:-1]])
    count = len(result.token_ids)
    expected = np.asarray(jax.nn.log_softmax(forward(params, tokens)[0, -count:]))
    return float(np.abs(expected[range(count), result.token_ids] - result.logprobs).max())


def _phases(
    engine: Engine, prompts: list[list[int]], asked: Mapping[str, Any]
) -> tuple[float, float | None, Stats]:
    """The prefill and decode rates of one run, and its counts."""
    start = time.perf_counter()
    waiting = {engine.add(prompt, **asked) for prompt in prompts}
    full_steps = []  # when each step ended that served every sequence, and its tokens
    while engine.busy:
        updates = engine.step(max_steps=None)
        served = {update.request_id for update in updates}
        now = time.perf_counter()
        if waiting and not (waiting := waiting - served):
            prefill = sum(map(len, prompts)) / (now - start)
        if len(served) == len(prompts):
            full_steps.append((now, sum(len(update.token_ids) for update in updates)))
    if len(full_steps) < 2:
        return prefill, None, engine.stats
    ends, tokens = zip(*full_steps, strict=True)
    return prefill, sum(tokens[1:]) / (ends[-1] - ends[0]), engine.stats
