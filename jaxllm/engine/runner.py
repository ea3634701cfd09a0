"""Launches scheduled batches on the device. It alone holds the pools and the state there."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from jaxllm import devices
from jaxllm.core.state import Model, State
from jaxllm.core.wants import Wants
from jaxllm.engine import buckets, device_state, jitted, row_outputs
from jaxllm.engine.buckets import Bucket
from jaxllm.engine.kv_cache_manager import Eviction
from jaxllm.engine.launch import Inputs
from jaxllm.engine.limits import Limits, power_of_two
from jaxllm.engine.masks import start_masks
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.request import Request
from jaxllm.engine.row_outputs import InFlight
from jaxllm.engine.scheduler import LaunchOutput, SchedulerOutput
from jaxllm.kv_cache.eviction import Moves, evict_prompts
from jaxllm.kv_cache.fork import NOWHERE
from jaxllm.kv_cache.groups import GroupSpec
from jaxllm.kv_cache.paged_cache import Caches
from jaxllm.models.params import Params, without_text
from jaxllm.models.sharding import specs, tensor_parallel
from jaxllm.programs import keys
from jaxllm.programs.program import Compilation
from pallas_kernels.backends import default_device

COPIES = 8  # of pages, in one call


class Runner:
    _caches: Caches
    _state: State

    def __init__(self, params: Params, options: EngineOptions, limits: Limits) -> None:
        self.limits, self._mask_timeout = limits, options.mask_timeout
        self._specs = tuple(
            spec.resolve(limits.page_size, options.backend) for spec in options.cache_specs(params)
        )
        self._parallel, self._device = tensor_parallel(params), _device_of(params)
        self._sharding = None if params.mesh else make_single_device_sharding(self._device)
        processor: Any = options.logits_processor
        self._model = self._put(without_text(Model(params, options.drafter(params), processor)))
        self._launched: tuple[SchedulerOutput, list[InFlight]] | None = None
        self._compilations: dict[tuple[Bucket, Any], Compilation] = {}
        self._met: set[tuple[Bucket, int]] = set()  # each with a size of the batch
        self._fewest_prompt_rows = 1
        self.set_params(params)
        self._allocate()

    def run(self, batch: SchedulerOutput | None) -> LaunchOutput | None:
        """Launches `batch`, and only then waits for the launch before and returns its output."""
        before, calls = self._launched or (None, [])
        self._launched = (batch, self._launch(batch, calls)) if batch else None
        if before is None:
            return None
        jax.block_until_ready([call.output.counts for call in calls])
        return LaunchOutput(before, itertools.chain.from_iterable(map(row_outputs.rows, calls)))

    def set_params(self, params: Params) -> None:
        self.params = self._put(params)
        self._model = self._model._replace(params=without_text(self.params))
        self._compilations.clear()  # other hooks or another adapter need other programs

    def reset(self) -> None:
        """Forgets the launch in flight. If an exception has lost some arrays, the others go too."""
        self._launched = None
        if any(leaf.is_deleted() for leaf in jax.tree.leaves((self._caches, self._state))):
            self.sleep()

    def sleep(self) -> None:
        for leaf in jax.tree.leaves((self._caches, self._state)):
            leaf.delete()

    def wake_up(self) -> None:
        if self._state.tokens.is_deleted():
            self._allocate()

    def wait_for_compiler(self) -> None:
        for compilation in list(self._compilations.values()):
            compilation.wait()

    def warmup(self, constrained: bool) -> None:
        """Runs every bucket empty. To keep them few, prompts from now on take all rows."""
        self.wake_up()
        limits, wants = self.limits, Wants(selection_width=buckets.selection_width(self.limits, []))
        self._fewest_prompt_rows = rows = buckets.prompt_rows(limits, limits.max_batch_size)
        every = [Bucket(rows, tokens, wants) for tokens in buckets.token_sizes(limits)]
        every += buckets.decode_buckets(limits, limits.max_batch_size, wants)
        every += [bucket._replace(half="model") for bucket in every if constrained]
        self._start_compiling(every)
        for bucket in every:
            self._run_bucket(bucket, {}, 1, [], [])
        self._update_state([("length", limits.max_batch_size, 0, [0])])
        self._copy([[(0, 0)]] * len(limits.groups), [])
        jax.block_until_ready(self._caches)

    def _launch(self, batch: SchedulerOutput, before: list[InFlight]) -> list[InFlight]:
        self.wake_up()
        self._update_state(list(device_state.changes(batch, self.limits)))
        # Longest first, so that the attention kernel does not end by waiting for a long one.
        decodes = dict.fromkeys(sorted(batch.decodes, key=lambda r: -r.num_computed), 1)
        calls = []
        # Drafts are verified apart from prompts, and first: a prompt may read a page they complete.
        if decodes and (self._model.drafter or not batch.chunks):
            calls.append(self._start(batch, decodes, before, prefills=False))
            decodes = {}
        if batch.chunks:
            calls.append(self._start(batch, decodes | batch.chunks, before, prefills=True))
        for prompt in batch.cache.evictions:
            self._evict(prompt)
        self._copy(batch.cache.copies, batch.cache.query_buffer_copies)
        return calls

    def _start(
        self,
        batch: SchedulerOutput,
        work: dict[Request, int],
        before: list[InFlight],
        prefills: bool,
    ) -> InFlight:
        """Pads `work`, which has each request's number of tokens, and launches it."""
        limits, most = self.limits, min(batch.num_requests, self.limits.max_batch_size)
        width = buckets.selection_width(limits, itertools.chain(batch.decodes, batch.chunks))
        chunks = batch.chunks if prefills else {}
        scored = {r: r.num_computed - n for r, n in chunks.items() if n and r.unscored is not None}
        wants = Wants(buckets.top_logprobs(work), bool(scored), width)
        if prefills:
            rows = max(buckets.prompt_rows(limits, most), self._fewest_prompt_rows)
            tokens = buckets.padded(sum(work.values()), buckets.token_sizes(limits))
            bucket = Bucket(rows, tokens, wants)
        else:
            bucket = Bucket(buckets.decode_rows(limits, len(work)), None, wants)
        if any(request.constraint for request in work):
            bucket = bucket._replace(half="model")

        if (key := (bucket, buckets.decode_rows(limits, most))) not in self._met:
            likely = buckets.likely_buckets(limits, bucket, batch.num_requests, devices.on_cpu())
            self._start_compiling([bucket, *likely])
            self._met.add(key)
        output = self._run_bucket(bucket, work, batch.num_steps, before, batch.decodes)
        return InFlight(work, scored, jax.copy_to_host_async(output))

    def _run_bucket(
        self,
        bucket: Bucket,
        work: dict[Request, int],
        num_steps: int,
        before: list[InFlight],
        decodes: list[Request],
    ) -> Any:
        inputs = self._inputs(bucket, work, num_steps)
        if not bucket.half:
            return self._call(bucket, inputs)
        # While the model is launched and runs, a thread waits for the last tokens and makes masks.
        masks = start_masks(
            self.params, list(work), bucket.rows, before, decodes, self._mask_timeout
        )
        try:
            inputs = inputs._replace(outputs=self._call(bucket, inputs))
        finally:
            allowed, late = masks()
        # To the sampler a late row is padding, so its next step runs the model on the same token.
        rows = np.where(late, self.limits.max_batch_size, inputs.rows)
        return self._call(
            bucket._replace(half="sampler"), inputs._replace(masks=allowed, rows=rows)
        )

    def _inputs(self, bucket: Bucket, work: dict[Request, int], num_steps: int) -> Inputs:
        rows = _padded([r.index for r in work], bucket.rows, fill=self.limits.max_batch_size)
        if bucket.tokens is None:
            return Inputs(rows, None, np.array(num_steps, np.int32))
        return Inputs(rows, _padded(list(work.values()), bucket.rows), None)

    def _call(self, bucket: Bucket, inputs: Inputs) -> Any:
        program = self._compilation(bucket, inputs).result()
        caches, state, output = program(*self._arguments(bucket), inputs)
        if caches[0].pools:
            self._caches = caches
        if bucket.half != "model":  # which only reads the state
            self._state = state
        return output

    def _arguments(self, bucket: Bucket) -> tuple[Model, Caches, State]:
        """Each array that a call takes or returns costs the host time, so a half gets few."""
        model, caches = self._model, self._caches
        if bucket.half == "sampler":  # it needs the pools only to rewind or to evict
            if not (model.drafter or self.limits.evict_every):
                caches = tuple(dataclasses.replace(cache, pools=()) for cache in caches)
            model = model._replace(params=dataclasses.replace(model.params, weights={}))
        return model, caches, self._state

    def _compilation(self, bucket: Bucket, inputs: Inputs | None = None) -> Compilation:
        if (key := (bucket, keys.settings())) not in self._compilations:
            tokens = bucket.tokens or bucket.rows * (1 + self.limits.num_drafts)
            options = tuple(devices.compiler_options(self._device, tokens).items())
            launcher = jitted.launcher(options, self._sharding, bucket.half != "model")
            arguments = *self._arguments(bucket), inputs or self._inputs(bucket, {}, 1)
            self._compilations[key] = launcher.compilation(*arguments, bucket=bucket)
        return self._compilations[key]

    def _start_compiling(self, wanted: list[Bucket]) -> None:
        for bucket in wanted:
            self._compilation(bucket).start()

    def _update_state(self, changes: list[device_state.Change]) -> None:
        if changes:
            self._state = device_state.updated(self._state, changes, self.limits)

    def _evict(self, prompt: Eviction) -> None:
        groups = self.limits.groups
        # A prompt within the budget only moves to pages of its own.
        if not any(group.evicted(prompt.length) for group in groups):
            return self._copy([list(zip(*move, strict=True)) for move in prompt.moves], [])

        def moves_in(group: GroupSpec, move: tuple[list[int], list[int]]) -> Moves | None:
            if group.budget is None:
                return None
            pages, survivors = move
            old = _padded(pages, power_of_two(len(pages), group.pages(buckets.FEWEST_SLOTS)))
            new = _padded(survivors, group.pages(group.budget))
            fields = old, prompt.length, prompt.length, prompt.query_buffer, new
            return Moves._make(self._put([np.array([field], np.int32) for field in fields]))

        moves = list(map(moves_in, groups, prompt.moves))
        self._caches = tuple(evict_prompts(cache, moves) for cache in self._caches)

    def _copy(self, pages: list[list[tuple[int, int]]], buffers: list[tuple[int, int]]) -> None:
        """`pages` has the sources and targets of each cache group."""
        for first in range(0, max(map(len, [*pages, buffers])), COPIES):
            *some, of_buffers = (_copies(own[first : first + COPIES]) for own in [*pages, buffers])
            self._caches = jitted.copy(
                self._caches, some, of_buffers if self.limits.evict_every else None
            )

    def _allocate(self) -> None:
        caches, state = jitted.allocator(self._sharding)(specs=self._specs, limits=self.limits)
        layout = tuple(cache.replace(pools=cache.partition_specs()) for cache in caches)
        self._caches, self._state = self._parallel.place((caches, state), (layout, P()))

    def _put[T](self, tree: T) -> T:
        """Lays arrays out on the mesh, or copies to the one device those that are not there."""
        if self._sharding is None:
            return self._parallel.place(tree, specs(tree))

        def put(array: Any) -> Any:
            there = getattr(array, "sharding", None) == self._sharding
            return array if there else jax.device_put(array, self._sharding)

        return jax.tree.map(put, tree)


def _copies(pairs: Sequence[tuple[int, int]]) -> Any:
    """The sources and the targets."""
    return np.array([*pairs, *[(0, NOWHERE)] * (COPIES - len(pairs))], np.int32).T


def _device_of(params: Params) -> jax.Device:
    """The mesh's first, or else the one that the weights are on."""
    if isinstance(params.mesh, Mesh):
        return params.mesh.devices.flat[0]
    leaf = params.weights["embedding"]
    return next(iter(leaf.devices())) if isinstance(leaf, jax.Array) else default_device()


def _padded(values: Sequence[Any], size: int, fill: int = 0) -> Any:
    return np.array([*values, *[fill] * (size - len(values))], np.int32)
