"""Launches scheduled batches on the device. It alone holds the pools and the state there."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, Sharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from jaxllm import devices
from jaxllm.engine import constraints, precompile, row_outputs, shapes, state
from jaxllm.engine.kv_cache_manager import Eviction
from jaxllm.engine.limits import Limits, power_of_two
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.request import Request
from jaxllm.engine.row_outputs import Pass
from jaxllm.engine.scheduler import LaunchOutput, SchedulerOutput
from jaxllm.engine.shapes import StepShape
from jaxllm.engine.step import Caches, StepConfig, StepInputs, step
from jaxllm.kv_cache import eviction, fork
from jaxllm.kv_cache.format import PoolFormat
from jaxllm.kv_cache.groups import map_groups
from jaxllm.kv_cache.sharding import pool_specs
from jaxllm.models.execution import CacheGroup, ExecutionConfig
from jaxllm.models.params import Params
from jaxllm.models.shards import specs, tensor_parallel
from pallas_kernels.backends import default_device

COPIES = 8  # of pages, in one call


class Runner:
    _caches: Caches
    _state: state.State

    def __init__(self, params: Params, options: EngineOptions, limits: Limits) -> None:
        self.limits, self._formats = limits, tuple(options.pool_formats(params))
        executions = tuple(f.execution(options.backend, limits.page_size) for f in self._formats)
        self._config = StepConfig(self._formats[0].policy, executions)
        self._parallel, self._device = tensor_parallel(params), _device_of(params)
        self._sharding = None if params.mesh else make_single_device_sharding(self._device)
        self.set_params(params)
        self._drafter = self._put(options.drafter(params))
        self._processor: Any = self._put(options.logits_processor)
        self._mask_timeout = options.mask_timeout
        self._launched: tuple[SchedulerOutput, list[Pass]] | None = None
        self._compilations: dict[StepShape, precompile.Compilation] = {}
        self._met: set[tuple[StepShape, int]] = set()  # shapes, each with a size of the batch
        self._fewest_prompt_rows = 1
        self._allocate()

    def run(self, batch: SchedulerOutput | None) -> LaunchOutput | None:
        """Launches `batch`, and only then waits for the launch before and returns its output."""
        before, passes = self._launched or (None, [])
        self._launched = (batch, self._launch(batch, passes)) if batch else None
        if before is None:
            return None
        jax.block_until_ready([one.output.tokens for one in passes])
        return LaunchOutput(before, itertools.chain.from_iterable(map(row_outputs.rows, passes)))

    def set_params(self, params: Params) -> None:
        self.params = self._put(params)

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
            precompile.wait(compilation)

    def warmup(self, constrained: bool) -> None:
        """Runs every size of step empty. To keep them few, prompts from now on take all rows."""
        self.wake_up()
        limits, width = self.limits, shapes.selection_width(self.limits, [])
        self._fewest_prompt_rows = rows = shapes.prompt_rows(limits, limits.max_batch_size)
        every = shapes.prompt_shapes(limits, rows, width)
        every += shapes.decode_shapes(limits, limits.max_batch_size, width)
        every += [shape._replace(half="model") for shape in every if constrained]
        self._precompile(every)
        for shape in every:
            precompile.wait(self._compilations[shape])
            self._run_step(shape, {}, 1, [], [])
        self._state = state.updated(
            self._state, [("length", limits.max_batch_size, 0, [0])], limits
        )
        self._copy([[(0, 0)]] * len(limits.groups), [(0, 0)] * bool(limits.evict_every))
        jax.block_until_ready(self._caches)

    def _launch(self, batch: SchedulerOutput, before: list[Pass]) -> list[Pass]:
        self.wake_up()
        if changes := list(state.changes(batch, self.limits)):
            self._state = state.updated(self._state, changes, self.limits)
        # Longest first, so that the attention kernel does not end by waiting for a long one.
        decodes = dict.fromkeys(sorted(batch.decodes, key=lambda r: -r.num_computed), 1)
        passes = []
        # Drafts are verified apart from prompts, and first: a prompt may read a page they complete.
        if decodes and (self._drafter or not batch.chunks):
            passes.append(self._pass(batch, decodes, before, prefills=False))
            decodes = {}
        if batch.chunks:
            passes.append(self._pass(batch, decodes | batch.chunks, before, prefills=True))
        for prompt in batch.cache.evictions:
            self._evict(prompt)
        self._copy(batch.cache.copies, batch.cache.query_buffer_copies)
        return passes

    def _pass(
        self, batch: SchedulerOutput, work: dict[Request, int], before: list[Pass], prefills: bool
    ) -> Pass:
        """Pads `work`, which has each request's number of tokens, and runs the step on it."""
        limits, most = self.limits, min(batch.num_requests, self.limits.max_batch_size)
        width = shapes.selection_width(limits, itertools.chain(batch.decodes, batch.chunks))
        top, chunks = shapes.top_logprobs(work), batch.chunks if prefills else {}
        scored = {r: r.num_computed - n for r, n in chunks.items() if n and r.unscored is not None}
        if prefills:
            rows = max(shapes.prompt_rows(limits, most), self._fewest_prompt_rows)
            tokens = shapes.padded(sum(work.values()), shapes.token_sizes(limits))
            shape = StepShape(rows, tokens, width, top, bool(scored))
        else:
            shape = StepShape(shapes.decode_rows(limits, len(work)), None, width, top)
        if any(request.constraint for request in work):
            shape = shape._replace(half="model")

        if (key := (shape, shapes.decode_rows(limits, most))) not in self._met:
            likely = shapes.likely_shapes(limits, shape, batch.num_requests, devices.on_cpu())
            self._precompile([shape, *likely])
            precompile.wait(self._compilations[shape])
            self._met.add(key)
        output = self._run_step(shape, work, batch.num_steps, before, batch.decodes)
        return Pass(work, scored, jax.copy_to_host_async(output))

    def _run_step(
        self,
        shape: StepShape,
        work: dict[Request, int],
        num_steps: int,
        before: list[Pass],
        decodes: list[Request],
    ) -> Any:
        inputs = self._inputs(shape, work, num_steps)
        if not shape.half:
            return self._call_step(shape, inputs)
        # While the model is launched and runs, a thread waits for the last tokens and makes masks.
        masks = constraints.start_masks(
            self.params, list(work), shape.rows, before, decodes, self._mask_timeout
        )
        try:
            inputs = inputs._replace(proposal=self._call_step(shape, inputs))
        finally:
            allowed, late = masks()
        # To the sampler a late row is padding, so its next step runs the model on the same token.
        indices = np.where(late, self.limits.max_batch_size, inputs.indices)
        inputs = inputs._replace(masks=allowed, indices=indices)
        return self._call_step(shape._replace(half="sampler"), inputs)

    def _inputs(self, shape: StepShape, work: dict[Request, int], num_steps: int) -> StepInputs:
        indices = _padded([r.index for r in work], shape.rows, fill=self.limits.max_batch_size)
        if shape.tokens is None:
            return StepInputs(indices, None, np.array(num_steps, np.int32), self._processor)
        return StepInputs(indices, _padded(list(work.values()), shape.rows), None, self._processor)

    def _call_step(self, shape: StepShape, inputs: StepInputs) -> Any:
        """Each array that a call takes or returns costs the host time, so a half gets few."""
        params, pools = self.params, self._caches
        if shape.half == "sampler":  # it needs the pools only to rewind or to evict
            params = dataclasses.replace(params, weights={})
            pools = pools if self._drafter or self.limits.evict_every else ()
        new_pools, new_state, output = self._jitted(shape)(
            params, self._drafter, pools, self._state, inputs, shape, self._config
        )
        if pools:
            self._caches = new_pools
        if shape.half != "model":  # which only reads the state
            self._state = new_state
        return output

    def _jitted(self, shape: StepShape) -> Any:
        tokens = shape.tokens or shape.rows * (1 + self.limits.num_drafts)
        options = devices.compiler_options(self._device, tokens)
        return jitted_step(tuple(options.items()), self._sharding, shape.half != "model")

    def _precompile(self, wanted: list[StepShape]) -> None:
        weights, arrays = (self.params, self._drafter), (self._caches, self._state)

        def lower(shape: StepShape) -> jax.stages.Lowered:
            # By now the arrays may have been donated, which leaves only their shapes.
            stand_ins = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), arrays
            )
            inputs = self._inputs(shape, {}, 1)
            return self._jitted(shape).lower(*weights, *stand_ins, inputs, shape, self._config)

        given = jax.tree.structure((weights, self._processor))
        engine = given, self._formats, self._config, self.limits, self._device
        for shape in wanted:
            self._compilations[shape] = precompile.start(
                (engine, shape), functools.partial(lower, shape)
            )

    def _evict(self, prompt: Eviction) -> None:
        """A call for each layer, so that the layers of a cache group share one compilation."""
        limits, caches = self.limits, []
        # A prompt within the budget only moves to pages of its own.
        if not any(g.evicted(prompt.length) for g in limits.groups):
            return self._copy([list(zip(*move, strict=True)) for move in prompt.moves], [])

        def of_group(execution: ExecutionConfig, group: CacheGroup, layers: Any, move: Any) -> Any:
            if group.windowed:
                return None, layers
            pages, survivors = move
            width = power_of_two(len(pages), limits.pages(shapes.FEWEST_SLOTS))
            new_table = _padded(survivors, limits.pages(group.budget or 0))
            fields = _padded(pages, width), *[prompt.length] * 2, prompt.query_buffer, new_table
            prompts = eviction.Sequences._make(self._put([np.array([x], np.int32) for x in fields]))
            evict = functools.partial(evict_layer, self._config.policy, execution, group.budget)
            return None, [evict(p, n, prompts) for p, n in zip(layers, group.layers, strict=True)]

        for execution, pools in zip(self._config.executions, self._caches, strict=True):
            each = functools.partial(of_group, execution)
            caches.append(map_groups(each, execution.cache_groups, pools, prompt.moves)[1])
        self._caches = tuple(caches)

    def _copy(self, pages: list[list[tuple[int, int]]], buffers: list[tuple[int, int]]) -> None:
        """`pages` has the sources and targets of each cache group."""
        for first in range(0, max(map(len, pages)), COPIES):
            some = [_copies(own[first : first + COPIES]) for own in pages]
            self._caches = _copy_pages(self._formats, self._caches, some)
        for pairs in itertools.batched(buffers, COPIES):
            self._caches = _copy_query_buffers(self._formats, self._caches, _copies(pairs))

    def _allocate(self) -> None:
        limits = self.limits
        pools = (
            tuple(g.num_pages for g in limits.groups),
            limits.page_size,
            limits.num_query_buffers,
        )
        rows = limits.max_batch_size, limits.longest_text, limits.table_width, len(limits.groups)
        arrays = _allocator(self._sharding)(self._formats, pools, rows)
        if self._parallel.mesh:
            layout = tuple(map(pool_specs, [f.parallel for f in self._formats], arrays[0]))
            arrays = self._parallel.place(arrays, (layout, P()))
        self._caches, self._state = arrays

    def _put[T](self, tree: T) -> T:
        """Lays arrays out on the mesh, or copies to the one device those that are not there."""

        def put(node: Any) -> Any:
            if self._sharding is None:
                return self._parallel.place(node, specs(node) if isinstance(node, Params) else None)
            there = getattr(node, "sharding", None) == self._sharding
            return node if there else jax.device_put(node, self._sharding)

        return jax.tree.map(put, tree, is_leaf=lambda x: isinstance(x, Params) and bool(x.mesh))


@functools.cache
def jitted_step(
    compiler_options: tuple[tuple[str, Any], ...] = (),
    sharding: Sharding | None = None,
    changes_state: bool = True,
) -> Any:
    """With `sharding`, weights share a compilation whether or not they are committed to it."""
    return jax.jit(
        step,
        in_shardings=sharding,
        static_argnames=("shape", "config"),
        donate_argnames=("caches", "state") if changes_state else "caches",
        compiler_options=dict(compiler_options),
    )


@functools.cache
def _allocator(sharding: Sharding | None) -> Any:
    """One call makes all the arrays, since a call for each would hold up a short `generate`."""

    def empty_arrays(formats: tuple[PoolFormat, ...], pools: Any, rows: Any) -> Any:
        return tuple(stored.empty(*pools) for stored in formats), state.empty_state(*rows)

    return jax.jit(empty_arrays, static_argnums=(0, 1, 2), out_shardings=sharding)


@jax.jit(static_argnames="formats", donate_argnames="caches")
def _copy_pages(formats: tuple[PoolFormat, ...], caches: Caches, copies: list[Any]) -> Caches:
    def of_cache(stored: PoolFormat, pools: Any) -> Any:
        def of_group(_: CacheGroup, layers: Any, own: Any) -> Any:
            return None, fork.copy_pages(stored.parallel, layers, *own)

        return map_groups(of_group, stored.groups, pools, copies)[1]

    return tuple(map(of_cache, formats, caches))


@jax.jit(static_argnames="formats", donate_argnames="caches")
def _copy_query_buffers(formats: tuple[PoolFormat, ...], caches: Caches, copies: Any) -> Caches:
    pairs = zip(formats, caches, strict=True)
    return tuple(fork.copy_query_buffers(f.parallel, pools, *copies) for f, pools in pairs)


def _copies(pairs: Sequence[tuple[int, int]]) -> Any:
    """The sources and the targets. A target past the pools' end, as in the padding, is skipped."""
    return np.array([*pairs, *[(0, 2**30)] * (COPIES - len(pairs))], np.int32).T


evict_layer = jax.jit(
    eviction.evict_layer, static_argnames=("policy", "execution", "budget"), donate_argnames="pools"
)


def _device_of(params: Params) -> jax.Device:
    """The mesh's first, or else the one that the weights are on."""
    if isinstance(params.mesh, Mesh):
        return params.mesh.devices.flat[0]
    leaf = params.weights["embedding"]
    return next(iter(leaf.devices())) if isinstance(leaf, jax.Array) else default_device()


def _padded(values: Sequence[Any], size: int, fill: int = 0) -> Any:
    return np.array([*values, *[fill] * (size - len(values))], np.int32)
