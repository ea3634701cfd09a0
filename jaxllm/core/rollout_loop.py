"""The scheduler of `rollout`, which runs on the device.

Prompts are prefilled a wave at a time. Each of a wave's samples starts as soon as a row is free,
and the rows decode in between. Once the last sample has started, the batch shrinks as samples end.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int, UInt32

from jaxllm.core.rollout_pages import PageLayout
from jaxllm.core.state import Model, Requests, State, cache_specs
from jaxllm.core.step import Chunks, ModelOutput, StepOutput, execute_model, sample_tokens, step
from jaxllm.core.wants import CASCADE_SLOTS, Wants
from jaxllm.kv_cache.cache import RING_SLACK
from jaxllm.kv_cache.eviction import evict_all
from jaxllm.kv_cache.groups import PAGE_SIZE
from jaxllm.kv_cache.reconstruction import reconstruction_scores
from jaxllm.layers.logprobs import Scores
from jaxllm.models.params import KVScales
from jaxllm.sampling.metadata import SamplingMetadata
from jaxllm.sparse.policy import Policy
from pallas_kernels.backends import Backend

PASS_TOKENS = 4096  # the most in one pass over prompts
WAVE_TOKENS = 16_384  # the most that a wave's padded prompts hold, unless it has only one
# Cached prompts for each that fills the rows with its samples. A prompt stays until its longest
# sample ends, which for eight of them takes about three times the mean.
LINGERING = 3
STARTS = 16  # samples that start together
SMALLER_BATCHES = (2048, 1024, 512, 256, 128, 64, 8)  # each compiles the model once more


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
    sparse: Policy | None = None  # without its arrays
    backend: Backend = "auto"
    batch_invariant: bool = False
    lengths_vary: bool = True  # if not, the batch need not be able to shrink


class Prompts(NamedTuple):
    """One of length 0 generates nothing."""

    tokens: Int[Array, "batch positions"]  # with room for the output
    lengths: Int[Array, " batch"]
    max_lengths: Int[Array, " batch"]
    output_starts: Int[Array, " batch"]
    seeds: UInt32[Array, "batch 2"]


class SamplerSettings(NamedTuple):
    """They hold for all samples."""

    numbers: dict[str, Float32[Array | np.ndarray, ""]]
    logit_bias: dict[int, Any]


class Ending(NamedTuple):
    length: Int[Array, " samples"]  # of the output
    stopped: Int[Array, " samples"]
    failed: Int[Array, " samples"]
    stop_sequence: Int[Array, " samples"]


class Generated(NamedTuple):
    """A row for each sample, and a column for each new token."""

    scores: Scores
    hidden: tuple[Float[Array, "samples new hidden"], ...]
    endings: Int[Array, "4 samples"]  # an `Ending`, stacked so that a step writes it at once


class _Carry(NamedTuple):
    state: State
    generated: Generated
    prompts: Int[Array, " rows"]  # each row's, as the layout names it
    started: Int[Array, ""]  # samples

    def take(self, rows: Int[Array, " some"]) -> "_Carry":
        state = self.state._replace(requests=self.state.requests.take(rows))
        return self._replace(state=state, prompts=self.prompts[rows])


def run_samples(
    plan: Plan, model: Model, prompts: Prompts, max_prompt_len: int, settings: SamplerSettings
) -> tuple[Int[Array, "samples positions"], Generated]:
    """Returns each sample's whole text too."""
    policy = plan.sparse and plan.sparse.with_arrays(model.policy_arrays)
    stored = plan.kv_cache_dtype, plan.kv_scales, policy, plan.batch_invariant
    specs, count = cache_specs(model.params, model.drafter, *stored), len(prompts.tokens)
    rows = min(count * plan.n, plan.max_batch_size or count * plan.n)
    filling = math.ceil(rows / plan.n)  # prompts whose samples fill the rows
    wave = filling if filling == count else math.ceil(filling / 4)
    wave = min(wave, max(WAVE_TOKENS // max_prompt_len, 1))
    # A sliding window's ring buffer holds a pass beside the window.
    most = min(PASS_TOKENS, RING_SLACK) if model.params.config.sliding_window else PASS_TOKENS
    passes = math.ceil(wave * max_prompt_len / most)
    layout = PageLayout(
        specs=tuple(spec.resolve(plan.page_size, plan.backend, traced=True) for spec in specs),
        rows=rows,
        prefilled=wave,
        cached=min(count, min(rows, LINGERING * filling) + wave),
        forks=plan.n > 1,
        pass_tokens=_padded(math.ceil(wave * max_prompt_len / passes), 128),
        max_prompt_len=max_prompt_len,
        max_new_tokens=plan.max_new_tokens,
        max_len=prompts.tokens.shape[1],
    )
    cascade = (min(plan.n, rows) - 1) * filling * max_prompt_len >= CASCADE_SLOTS
    plan = plan._replace(wants=plan.wants._replace(cascade=cascade))
    return _Loop(plan, model, prompts, settings, layout).run()


def _padded(count: int, multiple: int) -> int:
    """The matmul kernels take a few rows, or a multiple of their tile."""
    return count if count < multiple else count + -count % multiple


@dataclasses.dataclass(frozen=True)
class _Loop:
    plan: Plan
    model: Model
    prompts: Prompts
    settings: SamplerSettings
    layout: PageLayout

    @property
    def num_samples(self) -> int:
        return len(self.prompts.tokens) * self.plan.n

    def next_batch_size(self, size: int) -> int:
        """That to which a batch of this size shrinks, or 0."""
        shrinks = self.plan.lengths_vary or self.num_samples % self.layout.rows
        return next((n for n in SMALLER_BATCHES if shrinks and 4 * n <= 3 * size), 0)

    def run(self) -> tuple[Int[Array, "samples positions"], Generated]:
        none = jnp.zeros(size := _padded(self.layout.rows, 8), jnp.int32)
        ended = self.requests(none, none, self.layout.sample_tables(none, none, none), none)
        state = State(
            self.layout.allocate(self.model.policy_arrays),
            self.prompts.tokens.repeat(self.plan.n, 0),
            ended,
        )
        carry = _Carry(state, self.nothing_generated(state), none, jnp.int32(0))
        waves = math.ceil(len(self.prompts.tokens) / self.layout.prefilled)
        carry = lax.fori_loop(0, waves, self.run_wave, carry)
        while size := self.next_batch_size(size):
            carry = self.decode(carry.take(self.by_prompt(carry)[:size]), self.cannot_shrink)
        return carry.state.tokens, carry.generated

    def run_wave(self, wave: Int[Array, ""], carry: _Carry) -> _Carry:
        layout, first = self.layout, wave * self.layout.prefilled
        ranges = jnp.argsort(self.in_use(carry))[: layout.prefilled].astype(jnp.int32)
        state, outputs = self.prefill(carry.state, first, ranges)
        last = jnp.minimum((first + layout.prefilled) * self.plan.n, self.num_samples)
        next_wave = jnp.minimum(len(self.prompts.tokens) - last // self.plan.n, layout.prefilled)

        def nothing_can_start(now: _Carry) -> Bool[Array, ""]:
            """A sample needs a row, and the next wave needs ranges too."""
            no_row = now.state.requests.live.sum() >= layout.rows
            no_range = (now.started == last) & ((~self.in_use(now)).sum() < next_wave)
            waiting = now.started < self.num_samples
            return jnp.where(waiting, no_row | no_range, self.cannot_shrink(now))

        def start_and_decode(now: _Carry) -> _Carry:
            order = self.by_prompt(now := self.start(now, outputs, ranges, last))
            return self.decode(now.take(order), nothing_can_start).take(jnp.argsort(order))

        carry = carry._replace(state=state)
        return lax.while_loop(lambda now: now.started < last, start_and_decode, carry)

    def by_prompt(self, carry: _Carry) -> Int[Array, " rows"]:
        """The live rows first. A prompt's samples are neighbours, and so read it together."""
        requests = carry.state.requests
        return jnp.argsort(jnp.where(requests.live, requests.text_row, self.num_samples))

    def in_use(self, carry: _Carry) -> Bool[Array, " cached"]:
        """The ranges of the prompts that running samples go on from."""
        return jnp.zeros(self.layout.cached, bool).at[carry.prompts].max(carry.state.requests.live)

    def cannot_shrink(self, carry: _Carry) -> Bool[Array, ""]:
        live = carry.state.requests.live
        return live.sum() > self.next_batch_size(len(live))

    def prefill(
        self, state: State, first: Int[Array, ""], ranges: Int[Array, " wave"]
    ) -> tuple[State, ModelOutput]:
        """Caches a wave of prompts, and returns what the model gives after each."""
        layout, wave = self.layout, first + jnp.arange(len(ranges), dtype=jnp.int32)
        lengths = self.prompts.lengths.at[wave].get(mode="fill", fill_value=0)
        requests = self.requests(wave * self.plan.n, lengths, layout.prompt_tables(ranges), ranges)

        def computed(passes: Int[Array, ""]) -> Int[Array, " wave"]:
            return (passes * layout.pass_tokens - (lengths.cumsum() - lengths)).clip(0, lengths)

        def read(index: Int[Array, ""], caches: Any) -> tuple[State, ModelOutput]:
            own = State(caches, state.tokens, requests._replace(num_computed=computed(index)))
            chunks = Chunks(computed(index + 1) - computed(index), layout.pass_tokens)
            return execute_model(self.model, own, chunks, self.plan.wants)

        def one_pass(index: Int[Array, ""], before: tuple[Any, ModelOutput]) -> Any:
            after, outputs = read(index, before[0])
            had_tokens = computed(index + 1) > computed(index)
            latest = functools.partial(jax.vmap(jnp.where), had_tokens)
            return after.caches, jax.tree.map(latest, outputs, before[1])

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(read, first, state.caches)[1])
        passes = -(-lengths.sum() // layout.pass_tokens)
        caches, outputs = lax.fori_loop(0, passes, one_pass, (state.caches, blank))
        moves, scores = layout.moves(ranges, lengths), None
        if self.plan.sparse and self.plan.sparse.reconstruction:
            texts = state.tokens, requests.text_row
            scores = reconstruction_scores(self.model.params, caches[0], *texts, moves)
        return state._replace(caches=evict_all(caches, moves, scores)), outputs

    def start(
        self, carry: _Carry, wave: ModelOutput, ranges: Int[Array, " wave"], last: Int[Array, ""]
    ) -> _Carry:
        """Gives free rows to the next samples before `last`, and draws their first tokens."""
        layout, (caches, tokens, running) = self.layout, carry.state
        rows = jnp.argsort(running.live[: layout.rows])[:STARTS].astype(jnp.int32)
        samples = carry.started + jnp.arange(len(rows), dtype=jnp.int32)
        real = ~running.live[rows] & (samples < last)
        lengths = jnp.where(real, self.prompts.lengths[samples // self.plan.n], 0)
        in_wave = samples // self.plan.n % len(ranges)
        prompts = ranges[in_wave]
        tables = layout.sample_tables(rows, prompts, lengths)
        new = self.requests(samples, lengths, tables, layout.query_buffers(rows, prompts))
        state = State(layout.fork(caches, rows, prompts, lengths, real), tokens, new)
        outputs = jax.tree.map(lambda x: x[in_wave], wave).replace(computed=jnp.zeros_like(rows))
        state, drawn = sample_tokens(state, outputs, self.plan.wants, self.model.logits_processor)

        def written(whole: Array, part: Array) -> Array:
            return whole.at[jnp.where(real, rows, len(whole))].set(part, mode="drop")

        return _Carry(
            state._replace(requests=jax.tree.map(written, running, state.requests)),
            _recorded(carry.generated, new, drawn),
            written(carry.prompts, prompts),
            carry.started + real.sum(dtype=jnp.int32),
        )

    def decode(self, carry: _Carry, goes_on: Callable[[_Carry], Bool[Array, ""]]) -> _Carry:
        """Outside a CUDA graph, the host must wait for the device to learn whether a loop goes on.
        So a long rollout asks only every few steps."""
        if self.plan.max_new_tokens == 1:
            return carry

        def one_step(_: Int[Array, ""], now: _Carry) -> _Carry:
            state, drawn = step(self.model, now.state, self.plan.wants)
            generated = _recorded(now.generated, now.state.requests, drawn)
            return now._replace(state=state, generated=generated)

        steps = min(max(self.plan.max_new_tokens // 64, 1), 4)
        return lax.while_loop(goes_on, functools.partial(lax.fori_loop, 0, steps, one_step), carry)

    def requests(
        self,
        samples: Int[Array, " rows"],
        lengths: Int[Array, " rows"],
        tables: tuple[Int[Array, "rows width"], ...],
        query_buffers: Int[Array, " rows"],
    ) -> Requests:
        """As they stand when their prompts are cached. One of length 0 has ended."""
        prompts, biases = samples // self.plan.n, self.settings.logit_bias
        numbers = self.settings.numbers | ({"num_biases": len(biases)} if biases else {})

        def each(values: Any, dtype: DTypeLike = jnp.float32) -> Array:
            values = jnp.asarray(values, dtype)
            return jnp.broadcast_to(values, (len(samples), *values.shape))

        return Requests(
            text_row=samples,
            length=lengths,
            max_length=jnp.where(lengths > 0, self.prompts.max_lengths[prompts], 0),
            num_computed=lengths,
            prompt_len=lengths,
            cut_len=lengths,
            output_start=self.prompts.output_starts[prompts],
            num_evicted=jnp.stack([g.evicted(lengths) for g in self.layout.groups], axis=1),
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

        output = jax.eval_shape(lambda: step(self.model, state, self.plan.wants)[1])
        none = jnp.zeros(self.num_samples, jnp.int32)
        scores, hidden = jax.tree.map(zeros, (output.drawn.scores, output.hidden))
        return Generated(scores, hidden, jnp.stack(Ending(none, none, none, none - 1)))


def _recorded(generated: Generated, before: Requests, output: StepOutput) -> Generated:
    """Adds a step's output. `before` are the requests as it found them."""
    count, levels = before.length - before.prompt_len, jnp.arange(output.drawn.tokens.shape[1])
    samples = jnp.where(before.live, before.text_row, generated.endings.shape[1])
    gained: Bool[Array, "rows levels"] = levels < output.counts.tokens[:, None]
    columns = jnp.where(gained, count[:, None] + levels, generated.scores.logprobs.shape[1])
    scores, hidden = jax.tree.map(
        lambda whole, new: whole.at[samples[:, None], columns].set(new, mode="drop"),
        (generated.scores, generated.hidden),
        (output.drawn.scores, output.hidden),
    )
    counts = output.counts
    ending = Ending(count + counts.tokens, output.stopped, counts.failures, output.stop_sequence)
    endings = generated.endings.at[:, samples].set(jnp.stack(ending, dtype=jnp.int32), mode="drop")
    return Generated(scores, hidden, endings)
