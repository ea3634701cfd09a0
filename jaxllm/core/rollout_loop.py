"""The scheduler of `rollout`, which runs on the device.

Prompts are prefilled a wave at a time. Each of a wave's samples starts as soon as a row is free,
and the rows decode in between. Once the last sample has started, the batch shrinks as samples end.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int, UInt32

from jaxllm.core.rollout_pages import PageLayout, Tables
from jaxllm.core.state import Model, Requests, State, cache_specs
from jaxllm.core.step import Chunks, Proposal, StepOutput, commit, propose, step
from jaxllm.core.wants import Wants
from jaxllm.kv_cache.groups import PAGE_SIZE
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.layers.lm_head import Scores
from jaxllm.models.params import KVScales
from jaxllm.sampling.metadata import SamplingMetadata
from jaxllm.sparse.policy import Policy
from pallas_kernels.backends import Backend

PASS_TOKENS = 4096  # the most in one pass over prompts
WAVE_TOKENS = 32_768  # the most that a wave's padded prompts hold, unless it has only one
STARTS = 16  # samples that start together
SMALLER_BATCHES = (2048, 1024, 512, 256, 128, 64, 32, 8)  # each compiles the model once more


class Plan(NamedTuple):
    """What decides the shapes and the program."""

    max_new_tokens: int
    wants: Wants
    n: int = 1
    max_batch_size: int | None = None
    end_tokens: tuple[int, ...] = ()
    kv_cache_dtype: DTypeLike | None = None
    kv_scales: KVScales | None = None
    page_size: int = PAGE_SIZE
    sparse: Policy | None = None
    backend: Backend = "auto"


class Prompts(NamedTuple):
    """One of length 0 generates nothing."""

    tokens: Int[Array, "batch positions"]  # with room for the output
    lengths: Int[Array, " batch"]
    max_lengths: Int[Array, " batch"]
    output_starts: Int[Array, " batch"]
    seeds: UInt32[Array, "batch 2"]


class Settings(NamedTuple):
    """Those of the sampler, which hold for all samples."""

    numbers: dict[str, Float32[Array | np.ndarray, ""]]
    logit_bias: dict[int, Any]


class Generated(NamedTuple):
    """A row for each sample, and a column for each new token."""

    scores: Scores
    hidden: tuple[Float[Array, "samples new hidden"], ...]
    ends: Int[Array, "4 samples"]  # its length, whether it stopped or failed, and its stop sequence


class _Progress(NamedTuple):
    state: State
    generated: Generated
    places: Int[Array, " rows"]  # of each row's prompt
    started: Int[Array, ""]  # samples


def generate(
    plan: Plan, model: Model, prompts: Prompts, prompt_width: int, settings: Settings
) -> tuple[Int[Array, "samples positions"], Generated]:
    """Returns each sample's whole text too. No prompt is longer than `prompt_width`."""
    layout = _layout(plan, model, len(prompts.tokens), prompt_width)
    return _Loop(plan, model, prompts, settings, layout).run()


def _layout(plan: Plan, model: Model, num_prompts: int, prompt_width: int) -> PageLayout:
    drafts = model.drafter.shape.size - 1 if model.drafter else 0
    spec = CacheSpec.create(model.params, plan.kv_cache_dtype, plan.kv_scales, plan.sparse, drafts)
    specs = cache_specs(spec, model.drafter, plan.kv_cache_dtype)
    rows = min(num_prompts * plan.n, plan.max_batch_size or num_prompts * plan.n)
    wave = min(-(-rows // plan.n), max(WAVE_TOKENS // prompt_width, 1))
    tokens = -(-wave * prompt_width // -(-wave * prompt_width // PASS_TOKENS))
    return PageLayout(
        specs=tuple(own.resolve(plan.page_size, plan.backend, traced=True) for own in specs),
        rows=rows,
        places=min(num_prompts, rows + wave),
        wave=wave,
        pass_tokens=_padded(tokens, 128),
        prompt_width=prompt_width,
        max_new_tokens=plan.max_new_tokens,
    )


def _padded(count: int, multiple: int) -> int:
    """The matmul kernels take a few rows, or a multiple of their tile."""
    return count if count < multiple else count + -count % multiple


@dataclasses.dataclass(frozen=True)
class _Loop:
    plan: Plan
    model: Model
    prompts: Prompts
    settings: Settings
    layout: PageLayout

    @property
    def num_samples(self) -> int:
        return len(self.prompts.tokens) * self.plan.n

    @functools.cached_property
    def batch_sizes(self) -> list[int]:
        """Those that the batch shrinks through. It cannot if all samples end together."""
        plan, first = self.plan, _padded(self.layout.rows, 8)
        ends_vary = plan.end_tokens or plan.wants.stop_sequences or plan.wants.teacher_forcing
        varied = ends_vary or self.model.drafter or self.num_samples % self.layout.rows
        return [first, *(n for n in SMALLER_BATCHES if varied and 4 * n <= 3 * first), 0]

    def run(self) -> tuple[Int[Array, "samples positions"], Generated]:
        none = jnp.zeros(self.batch_sizes[0], jnp.int32)
        ended = self.requests(none, none, self.layout.sample_tables(none, none, none), none)
        state = State(self.layout.allocate(), self.prompts.tokens.repeat(self.plan.n, 0), ended)
        progress = _Progress(state, self.nothing_generated(state), none, jnp.int32(0))
        waves = -(-len(self.prompts.tokens) // self.layout.wave)
        state, generated, *_ = lax.fori_loop(0, waves, self.run_wave, progress)
        for size, smaller in zip(self.batch_sizes[1:], self.batch_sizes[2:], strict=False):
            # Longest first, so that the attention kernel does not end by waiting for a long one.
            order = jnp.argsort(state.requests.live * state.requests.length, descending=True)
            state = state._replace(requests=state.requests.take(order[:size]))
            state, generated = self.decode(state, generated, smaller)
        return state.tokens, generated

    def run_wave(self, wave: Int[Array, ""], progress: _Progress) -> _Progress:
        layout, n, state = self.layout, self.plan.n, progress.state
        in_use = jnp.zeros(layout.places, bool).at[progress.places].max(state.requests.live)
        places = jnp.argsort(in_use)[: layout.wave].astype(jnp.int32)
        state, proposal = self.prefill(state, wave * layout.wave, places)
        last = jnp.minimum((wave + 1) * layout.wave * n, self.num_samples)

        def start_and_decode(progress: _Progress) -> _Progress:
            progress = self.start(progress, proposal, places, last)
            waiting = progress.started < self.num_samples
            most = jnp.where(waiting, layout.rows - 1, self.batch_sizes[1])
            state, generated = self.decode(progress.state, progress.generated, most)
            return progress._replace(state=state, generated=generated)

        progress = progress._replace(state=state)
        return lax.while_loop(lambda now: now.started < last, start_and_decode, progress)

    def prefill(
        self, state: State, first: Int[Array, ""], places: Int[Array, " wave"]
    ) -> tuple[State, Proposal]:
        """Caches a wave of prompts, and returns what the model gives after each."""
        layout, wave = self.layout, jnp.arange(self.layout.wave, dtype=jnp.int32)
        lengths = self.prompts.lengths.at[first + wave].get(mode="fill", fill_value=0)
        requests = self.requests(
            (first + wave) * self.plan.n, lengths, layout.prompt_tables(places), wave
        )

        def computed(passes: Int[Array, ""]) -> Int[Array, " wave"]:
            return (passes * layout.pass_tokens - (lengths.cumsum() - lengths)).clip(0, lengths)

        def read(index: Int[Array, ""], caches: Any) -> tuple[State, Proposal]:
            own = State(caches, state.tokens, requests._replace(num_computed=computed(index)))
            chunks = Chunks(computed(index + 1) - computed(index), layout.pass_tokens)
            return propose(self.model, own, chunks, self.plan.wants)

        def one_pass(index: Int[Array, ""], before: tuple[Any, Proposal]) -> tuple[Any, Proposal]:
            after, proposal = read(index, before[0])
            had_tokens = functools.partial(jnp.expand_dims, computed(index + 1) > computed(index))
            return after.caches, jax.tree.map(
                lambda new, old: jnp.where(had_tokens(range(1, new.ndim)), new, old),
                proposal,
                before[1],
            )

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(read, first, state.caches)[1])
        passes = -(-lengths.sum() // layout.pass_tokens)
        caches, proposal = lax.fori_loop(0, passes, one_pass, (state.caches, blank))
        return state._replace(caches=layout.evict(caches, places, lengths)), proposal

    def start(
        self, progress: _Progress, wave: Proposal, places: Int[Array, " wave"], last: Int[Array, ""]
    ) -> _Progress:
        """Gives free rows to the next samples before `last`, and draws their first tokens."""
        layout, (caches, tokens, running) = self.layout, progress.state
        rows = jnp.argsort(running.live[: layout.rows])[:STARTS].astype(jnp.int32)
        samples = progress.started + jnp.arange(len(rows), dtype=jnp.int32)
        real = ~running.live[rows] & (samples < last)
        lengths = jnp.where(real, self.prompts.lengths[samples // self.plan.n], 0)
        in_wave = samples // self.plan.n % layout.wave
        where = rows, places[in_wave], lengths
        new = self.requests(samples, lengths, layout.sample_tables(*where), layout.wave + rows)
        state = State(layout.fork(caches, *where, in_wave, real), tokens, new)
        proposal = jax.tree.map(lambda x: x[in_wave], wave).replace(computed=jnp.zeros_like(rows))
        state, output = commit(state, proposal, self.plan.wants, self.model.logits_processor)

        def written(whole: Array, part: Array) -> Array:
            return whole.at[jnp.where(real, rows, len(whole))].set(part, mode="drop")

        return _Progress(
            state._replace(requests=jax.tree.map(written, running, state.requests)),
            _recorded(progress.generated, new, output),
            written(progress.places, places[in_wave]),
            progress.started + real.sum(dtype=jnp.int32),
        )

    def decode(
        self, state: State, generated: Generated, most: Int[Array, ""] | int
    ) -> tuple[State, Generated]:
        """Until no more than `most` samples run. Outside a CUDA graph, the host has to wait for the
        device to look at that, so a long rollout looks only every few steps."""
        if self.plan.max_new_tokens == 1:
            return state, generated

        def one_step(_: Int[Array, ""], now: tuple[State, Generated]) -> tuple[State, Generated]:
            state, output = step(self.model, now[0], None, self.plan.wants)
            return state, _recorded(now[1], now[0].requests, output)

        steps = min(max(self.plan.max_new_tokens // 64, 1), 4)
        return lax.while_loop(
            lambda now: now[0].requests.live.sum() > most,
            functools.partial(lax.fori_loop, 0, steps, one_step),
            (state, generated),
        )

    def requests(
        self,
        samples: Int[Array, " rows"],
        lengths: Int[Array, " rows"],
        tables: Tables,
        query_buffers: Int[Array, " rows"],
    ) -> Requests:
        """As they stand when their prompts are cached. One of length 0 has ended."""
        prompts, biases = samples // self.plan.n, self.settings.logit_bias
        numbers = self.settings.numbers | ({"num_biases": len(biases)} if biases else {})

        def each(values: Any, dtype: DTypeLike = jnp.float32) -> Array:
            values = jnp.asarray(values, dtype)
            return jnp.broadcast_to(values, (len(samples), *values.shape))

        return Requests(
            text=samples,
            length=lengths,
            max_length=jnp.where(lengths > 0, self.prompts.max_lengths[prompts], 0),
            num_computed=lengths,
            prompt_len=lengths,
            output_start=self.prompts.output_starts[prompts],
            num_evicted=self.layout.num_evicted(lengths),
            query_buffer=query_buffers,
            page_tables=tables,
            sampling=SamplingMetadata(
                settings={name: each(value) for name, value in numbers.items()},
                bias_ids=each(list(biases), jnp.int32),
                bias_values=each(list(biases.values())),
                end_tokens=each(self.plan.end_tokens, jnp.int32),
                seed=self.prompts.seeds[prompts],
                sample=samples % self.plan.n,
            ),
        )

    def nothing_generated(self, state: State) -> Generated:
        def zeros(like: jax.ShapeDtypeStruct) -> Array:
            shape = self.num_samples, self.plan.max_new_tokens, *like.shape[2:]
            return jnp.zeros(shape, like.dtype)

        output = jax.eval_shape(lambda: step(self.model, state, None, self.plan.wants)[1])
        ends = jnp.tile(jnp.array([[0], [0], [0], [-1]], jnp.int32), (1, self.num_samples))
        scores, hidden = jax.tree.map(zeros, (output.drawn.scores, output.hidden))
        return Generated(scores, hidden, ends)


def _recorded(generated: Generated, before: Requests, output: StepOutput) -> Generated:
    """Adds a step's output. `before` are the requests as it found them."""
    count, levels = before.length - before.prompt_len, jnp.arange(output.drawn.tokens.shape[1])
    samples = jnp.where(before.live, before.text, generated.ends.shape[1])
    gained: Bool[Array, "rows levels"] = levels < output.counts.tokens[:, None]
    columns = jnp.where(gained, count[:, None] + levels, generated.scores.logprobs.shape[1])
    scores, hidden = jax.tree.map(
        lambda whole, new: whole.at[samples[:, None], columns].set(new, mode="drop"),
        (generated.scores, generated.hidden),
        (output.drawn.scores, output.hidden),
    )
    ends = (
        count + output.counts.tokens,
        output.stopped,
        output.counts.failures,
        output.stop_sequence,
    )
    all_ends = generated.ends.at[:, samples].set(jnp.stack(ends, dtype=jnp.int32), mode="drop")
    return Generated(scores, hidden, all_ends)
