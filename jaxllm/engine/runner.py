"""Launches scheduled batches on the device. It alone holds the pools and the state there."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, Sharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from jaxllm import devices
from jaxllm.core.state import Model, State
from jaxllm.engine import buckets, device_state, launch, page_moves, row_outputs
from jaxllm.engine.bucket_programs import BucketPrograms
from jaxllm.engine.buckets import Bucket, Features
from jaxllm.engine.launch import DeviceOutput
from jaxllm.engine.limits import Limits
from jaxllm.engine.masks import start_masks
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.request import Request
from jaxllm.engine.row_outputs import InFlight
from jaxllm.engine.scheduler import LaunchOutput, SchedulerOutput
from jaxllm.kv_cache.paged_cache import Caches, allocate_all
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.models.params import Params, without_text
from jaxllm.models.sharding import specs, tensor_parallel
from jaxllm.programs.program import Program, start_all
from jaxllm.sparse.policy import Policy, PolicyArrays
from jaxllm.speculative.drafter import Drafter
from pallas_kernels.backends import default_device


class Runner:
    """`one_call` says that it serves a single call of `generate`."""

    _caches: Caches
    _state: State

    def __init__(
        self, params: Params, options: EngineOptions, limits: Limits, one_call: bool = False
    ) -> None:
        # A CPU has no cores to spare for the programs of later calls.
        self._call_options = options if one_call and not devices.on_cpu() else None
        # A row whose mask is late runs again on the same token, which a state would take twice.
        self.limits, self._mask_timeout = limits, None if limits.recurrent else options.mask_timeout
        self._specs = tuple(
            spec.resolve(limits.page_size, options.backend) for spec in options.cache_specs(params)
        )
        self._parallel, device = tensor_parallel(params), _device_of(params)
        self._sharding = None if params.mesh else make_single_device_sharding(device)
        self.params = self._put(params)
        processor: Any = options.logits_processor
        arrays = options.sparse.split()[1] if options.sparse else None
        model = Model(self.params, *self._put((options.draft, processor, arrays)))
        self._model = without_text(model)
        self._launched: tuple[SchedulerOutput, list[InFlight]] | None = None
        self._met: set[tuple[Bucket, Features, int]] = set()  # each with a size of the batch
        # Once it is set it stays, so that the batch does not go back and forth between programs.
        # To XLA's attention both kinds are alike, so it gets only the one that serves any batch.
        self._cascade = self._specs[0].groups[0].backend == "xla"
        self._allocate()
        arguments = self._model, self._caches, self._state
        self.programs = BucketPrograms(limits, arguments, device, self._sharding)

    def run(self, batch: SchedulerOutput | None) -> LaunchOutput | None:
        """Launches `batch`, and only then waits for the launch before and returns its output."""
        before, calls = self._launched or (None, [])
        self._launched = (batch, self._launch(batch, calls)) if batch else None
        if before is None:
            return None
        jax.block_until_ready([call.output.counts for call in calls])
        return LaunchOutput(before, itertools.chain.from_iterable(map(row_outputs.rows, calls)))

    @property
    def drafter(self) -> Drafter | None:
        return self._model.drafter

    def set_params(self, params: Params, drafter: Drafter | None) -> None:
        self._specs[0].check_model(params)
        self.params = self._put(params)
        self._model = without_text(
            self._model._replace(params=self.params, drafter=self._put(drafter))
        )
        self.programs.set_model(self._model)

    def check_policy(self, policy: Policy | None) -> PolicyArrays:
        """Returns its arrays, if only those differ from the engine's policy."""
        static, arrays = policy.split() if policy else (None, None)
        types = (jax.eval_shape(lambda x: x, own) for own in (arrays, self._model.policy_arrays))
        if static != self._specs[0].policy or operator.ne(*map(jax.tree.flatten, types)):
            raise ValueError(
                "the new policy must have the functions, the settings and the shapes of the "
                "engine's; make a new Engine for it"
            )
        return arrays

    def set_policy_arrays(self, arrays: PolicyArrays) -> None:
        self._model = self._model._replace(policy_arrays=self._put(arrays))
        own = self._put(jax.device_get(arrays))  # a copy, since a step donates the caches
        self._caches = dataclasses.replace(self._caches[0], policy_arrays=own), *self._caches[1:]

    def reset(self) -> None:
        """Forgets the launch in flight. If an exception has lost some arrays, the others go too."""
        self._launched = None
        if any(leaf.is_deleted() for leaf in self._arrays()):
            self.sleep()

    def sleep(self) -> None:
        for leaf in self._arrays():
            leaf.delete()

    def wake_up(self) -> None:
        if self._only_shapes:
            raise ValueError("this engine's weights are only shapes; call update_params first")
        if not isinstance(tokens := self._state.tokens, jax.Array) or tokens.is_deleted():
            self._allocate()

    def precompile(self, first_step: tuple[int, int] | None, like: Sequence[Request] = ()) -> None:
        """`like` has some of the first step's requests, if they are known."""
        if first_step is None:
            first, *later = self._every_bucket(constraints=True)
            return self.programs.start(first, later)
        limits, (count, tokens) = self.limits, first_step
        tokens = min(tokens, buckets.token_budget(limits, 0, min(tokens, limits.max_num_tokens)))
        cascade = self._cascade or buckets.needs_cascade(limits, like, shared_slots=0)
        features = buckets.features_of(limits, like)._replace(cascade=cascade)
        self._compile_ahead(buckets.prompt_bucket(limits, count, tokens, features), features, count)

    def warmup(self, constraints: bool) -> None:
        """Runs every bucket empty."""
        self.wake_up()
        every = self._every_bucket(constraints)
        self.programs.start(every[0], every[1:])
        start_all(self.programs.sampler(bucket) for bucket in every if bucket.in_halves)
        # Constrained steps with prompts differ from plain ones only in sampling, so one will do.
        smallest = buckets.token_sizes(self.limits)[0]
        for bucket in every:
            if not bucket.features.constrained or bucket.tokens in (None, smallest):
                self._run_bucket(bucket, launch.no_inputs(bucket, self.limits), [], [], [])
        self._update_state([("length", self.limits.max_batch_size, 0, [0])])
        pages = [[(0, 0)]] * len(self.limits.groups)
        self._caches = page_moves.copy_pages(self._caches, pages, [], self.limits)
        jax.block_until_ready(self._caches)
        self.programs.warm |= {bucket.features for bucket in every}
        self._cascade = True

    def ready_among(self, requests: Collection[Request]) -> list[Request]:
        """Once it is warmed up, an engine takes only requests for which no step must compile. It
        compiles in the background what the others lack."""
        if not (requests and self.programs.warm):
            return list(requests)
        can_run = functools.cache(self.programs.are_ready_for)
        can_evict = functools.cache(
            functools.partial(
                page_moves.can_evict, self._caches, self.limits, self._texts, self._put
            )
        )
        return [
            request
            for request in requests
            if can_run(buckets.features_of(self.limits, [request])) & can_evict(request.cut_len)
        ]

    def _every_bucket(self, constraints: bool) -> list[Bucket]:
        plain = buckets.features_of(self.limits, [])
        kinds = [plain, plain._replace(constrained=True)] if constraints else [plain]
        return [bucket for kind in kinds for bucket in buckets.all_buckets(self.limits, kind)]

    def _launch(self, batch: SchedulerOutput, before: list[InFlight]) -> list[InFlight]:
        self.wake_up()
        self._update_state(list(device_state.changes(batch, self.limits)))
        self._caches = page_moves.copy_pages(
            self._caches, batch.cache.copies_before, [], self.limits
        )
        if not self._cascade:
            self._cascade = buckets.needs_cascade(
                self.limits, batch.new_requests, batch.shared_slots
            )
        decodes, calls = dict.fromkeys(batch.decodes, 1), []
        # Drafts are verified apart from prompts, and first: a prompt may read a page they complete.
        if decodes and (batch.nodes > 1 or not batch.chunks):
            calls.append(self._start(batch, decodes, before, prefills=False))
            decodes = {}
        if batch.chunks:
            calls.append(self._start(batch, decodes | batch.chunks, before, prefills=True))
        self._caches = page_moves.move_pages(
            self._caches, batch.cache, self.limits, self._texts, self._put
        )
        return calls

    def _start(
        self,
        batch: SchedulerOutput,
        work: dict[Request, int],
        before: list[InFlight],
        prefills: bool,
    ) -> InFlight:
        """Pads `work`, which has each request's number of tokens, and launches it."""
        limits, chunks = self.limits, batch.chunks if prefills else {}
        scored = {r: r.num_computed - n for r, n in chunks.items() if n and r.unscored is not None}
        features = buckets.features_of(limits, work)
        features = features._replace(prompt_logprobs=bool(scored), cascade=self._cascade)
        if prefills:
            requests = limits.max_batch_size if self.programs.warm else batch.num_requests
            bucket = buckets.prompt_bucket(limits, requests, sum(work.values()), features)
        else:
            bucket = buckets.decode_bucket(limits, len(work), features)
        compile_ahead = functools.partial(self._compile_ahead, bucket, features, batch.num_requests)
        if not self.programs.model(bucket).is_ready:
            compile_ahead()
        inputs = launch.inputs_of(bucket, limits, work, batch.num_steps, batch.cache.snapshots)
        output = self._run_bucket(bucket, inputs, list(work), before, batch.decodes)
        compile_ahead()  # it takes milliseconds to find the programs, so the device starts first
        return InFlight(work, scored, jax.copy_to_host_async(output))

    def _compile_ahead(self, bucket: Bucket, features: Features, requests: int) -> None:
        if (key := (bucket, features, buckets.decode_rows(self.limits, requests))) not in self._met:
            later = buckets.likely_buckets(
                self.limits, bucket, features, requests, devices.on_cpu()
            )
            is_new = self.programs.model(bucket).is_new
            self.programs.start(bucket, later)
            if is_new and self._call_options:
                self.programs.precompile_common(features, self._call_options)
                self._call_options = None
            self._met.add(key)

    def _run_bucket(
        self,
        bucket: Bucket,
        inputs: launch.Inputs,
        requests: list[Request],
        before: list[InFlight],
        decodes: list[Request],
    ) -> DeviceOutput:
        model = self.programs.model(bucket).result()
        if not bucket.in_halves:
            self._caches, self._state, output = model(
                self._model, self._caches, self._state, inputs
            )
            return output

        rows, masks, wait_for_masks = inputs.rows, None, None
        if bucket.features.constrained:  # while the model runs, a thread makes their masks
            wait_for_masks = start_masks(
                self.params, requests, bucket.rows, before, decodes, self._mask_timeout
            )
        try:
            self._caches, (outputs, scores) = model(self._model, self._caches, self._state, inputs)
        finally:
            if wait_for_masks:
                masks, late = wait_for_masks()
                # To the sampler a late row is padding, so its next step runs on the same token.
                rows = np.where(late, self.limits.max_batch_size, rows)
        sampler = self.programs.sampler(bucket).result()
        some = self.programs.for_sampler(self._caches)
        caches, self._state, output = sampler(
            self._model.logits_processor, some, self._state, rows, outputs, masks
        )
        if caches[0].pools:
            self._caches = caches
        return output._replace(prompt_scores=scores)

    def _update_state(self, changes: list[device_state.Change]) -> None:
        if changes:
            self._state = device_state.updated(self._state, changes, self.limits)

    @property
    def _texts(self) -> page_moves.ModelAndTokens:
        return page_moves.ModelAndTokens(self._model.params, self._state.tokens)

    @property
    def _only_shapes(self) -> bool:
        """Then it can compile, but not run."""
        return isinstance(self.params.weights["embedding"], jax.ShapeDtypeStruct)

    def _arrays(self) -> list[jax.Array]:
        leaves = jax.tree.leaves((self._caches, self._state))
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    def _allocate(self) -> None:
        arrays = self._model.policy_arrays
        empty = _allocator(self._sharding).compilation(
            arrays, specs=self._specs, limits=self.limits
        )
        if self._only_shapes:
            self._caches, self._state = empty.result().out_info
            return
        self._caches, self._state = made = empty.result()(arrays)
        if self._sharding is None:
            layout = tuple(c.replace(pools=c.partition_specs(), policy_arrays=P()) for c in made[0])
            self._caches, self._state = self._parallel.place(made, (layout, P()))

    def _put[T](self, tree: T) -> T:
        """Lays arrays out on the mesh, or copies to the one device those that are not there."""
        if self._sharding is None:
            return self._parallel.place(tree, specs(tree))

        def put(array: Any) -> Any:
            there = getattr(array, "sharding", None) == self._sharding
            return (
                array
                if there or isinstance(array, jax.ShapeDtypeStruct)
                else jax.device_put(array, self._sharding)
            )

        return jax.tree.map(put, tree)


@functools.cache
def _allocator(sharding: Sharding | None) -> Program:
    return Program(empty_arrays, sharding, out_shardings=sharding)


def empty_arrays(
    policy_arrays: PolicyArrays, *, specs: tuple[CacheSpec, ...], limits: Limits
) -> tuple[Caches, State]:
    """One call makes all the arrays, since a call for each would hold up a short `generate`."""
    sizes = limits.pool_sizes, limits.num_query_buffers
    caches = allocate_all(specs, *sizes, policy_arrays=policy_arrays, zeroed=False)
    return caches, device_state.empty_state(limits)


def _device_of(params: Params) -> jax.Device:
    """The mesh's first, or else the one that the weights are on."""
    if isinstance(params.mesh, Mesh):
        return params.mesh.devices.flat[0]
    leaf = params.weights["embedding"]
    return next(iter(leaf.devices())) if isinstance(leaf, jax.Array) else default_device()
