"""The compiled programs of one engine's buckets."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.sharding import Sharding

from jaxllm import devices
from jaxllm.core.state import Model, State
from jaxllm.engine import buckets, launch
from jaxllm.engine.buckets import Bucket, Features
from jaxllm.engine.limits import Limits
from jaxllm.engine.masks import mask_words
from jaxllm.engine.options import EngineOptions
from jaxllm.kv_cache.paged_cache import Caches
from jaxllm.programs import keys
from jaxllm.programs.program import Compilation, Program, start_all

# A CUDA graph starts only once all of it is ready, and more tokens' kernels hide their launches.
MOST_IN_A_GRAPH = 2048

_compiled_for: set[int] = set()  # hashes, which keep no model alive


class BucketPrograms:
    """Only the shapes of its arrays matter. Engines with equal shapes share their programs.

    `sharding` is None on a mesh, where each array has its own.
    """

    def __init__(
        self,
        limits: Limits,
        arguments: tuple[Model, Caches, State],
        device: jax.Device,
        sharding: Sharding | None,
    ) -> None:
        self._limits, self._device, self._sharding = limits, device, sharding
        self._model, self._caches, self._state = arguments
        self._compilations: dict[tuple[Bucket, str, Any], Compilation] = {}
        # The features for which every size is compiled. Any mix of them is among them too.
        self.warm: set[Features] = set()
        self._awaited: dict[Features, Compilation | None] = {}

    def set_model(self, model: Model) -> None:
        """Other hooks or another adapter need other programs."""
        self._model = model
        self._compilations.clear()

    def model(self, bucket: Bucket) -> Compilation:
        """That of the whole launch, or of its first half."""
        if (key := (bucket, "model", keys.settings())) not in self._compilations:
            self._compilations[key] = self._of_model(bucket)
        return self._compilations[key]

    def _of_model(self, bucket: Bucket) -> Compilation:
        tokens = bucket.tokens or bucket.rows * self._limits.nodes(bucket.rows)
        wants, inputs = bucket.features.wants, launch.no_inputs(bucket, self._limits)
        if self._model.drafter:
            wants = wants._replace(step_tokens=self._limits.step_tokens)
        if not bucket.in_halves:
            program = self._program(launch.decode_steps, tokens, "caches", "held")
        else:
            program = self._program(launch.model_half, tokens, "caches")
            wants = wants if wants.prompt_logprobs else wants._replace(top_logprobs=0)
        return program.compilation(self._model, self._caches, self._state, inputs, wants=wants)

    def sampler(self, bucket: Bucket) -> Compilation:
        """That of the second half. It lowers the first, to learn the shapes of its results."""
        if (key := (bucket, "sampler", keys.settings())) not in self._compilations:
            first = self.model(bucket)
            _, (outputs, _) = first.out_info() if self._sharding else first.result().out_info
            rows, masks = launch.no_inputs(bucket, self._limits).rows, None
            if bucket.features.constrained:
                masks = jax.ShapeDtypeStruct((bucket.rows, mask_words(self._model.params)), "int32")
            program = self._program(launch.sampler_half, None, "caches", "held")
            self._compilations[key] = program.compilation(
                self._model.logits_processor,
                self.for_sampler(self._caches),
                self._state,
                rows,
                outputs,
                masks,
                top_logprobs=bucket.features.top_logprobs,
            )
        return self._compilations[key]

    def for_sampler(self, caches: Caches) -> Caches:
        """It needs the pools only to rewind or to evict, and each array costs the host time."""
        if self._model.drafter or self._limits.evict_every:
            return caches
        return tuple(dataclasses.replace(cache, pools=(), policy_arrays=None) for cache in caches)

    def start(self, first: Bucket, later: Iterable[Bucket]) -> None:
        """Compiles in the background, in this order. The later ones often share its sampler."""
        halves = [self.model(first), *([self.sampler(first)] if first.in_halves else [])]
        for half in halves:
            half.start()
        for bucket in later:
            self.model(bucket).start()

    def precompile_common(self, features: Features, options: EngineOptions) -> None:
        """For a call that has to compile. If an earlier one with its model and its options had to
        as well, later ones are likely to need further sizes. `wait` does not wait for those."""
        leaves, tree = jax.tree.flatten(self._model)
        sizes = (value for value in vars(options).values() if isinstance(value, int | float | str))
        # A tree's own hash leaves out its functions, and its text does not.
        model, spec = repr((tree, list(map(jax.typeof, leaves)))), self._caches[0].spec
        kind = hash((model, *sizes, spec.policy, spec.dtype, features._replace(cascade=False)))
        if kind in _compiled_for:
            for bucket in buckets.common_buckets(self._limits, features):
                self._of_model(bucket).start(if_elsewhere=True)
        _compiled_for.add(kind)

    def are_ready_for(self, features: Features) -> bool:
        """Whether all steps that can have a request with these features are compiled. If not, it
        sets the background to work on them, and does not wait."""
        if features in self.warm:
            return True
        if (awaited := self._awaited.get(features)) and awaited.in_progress:
            return False  # as in most steps, for which the rest would take too long
        own = {features, features._replace(prompt_logprobs=False)}  # once its prompt is scored
        mixes = {one.union(other) for one in own for other in own | self.warm} - self.warm
        every = [bucket for mix in mixes for bucket in buckets.all_buckets(self._limits, mix)]
        halves = (self.sampler(bucket) for bucket in every if bucket.in_halves)
        awaited = self._awaited[features] = start_all(map(self.model, every)) or start_all(halves)
        if not awaited:
            self.warm |= mixes
        return not awaited

    def wait(self) -> None:
        for compilation in list(self._compilations.values()):
            compilation.wait()

    def _program(self, function: Callable[..., Any], tokens: int | None, *donated: str) -> Program:
        long = function is launch.model_half and (tokens or 0) > MOST_IN_A_GRAPH
        options = devices.compiler_options(self._device, tokens, graph=not long)
        if self._device.platform == "gpu":  # beside a full pool, XLA would try for seconds in vain
            options["xla_disable_hlo_passes"] = "rematerialization"
        return _program(function, self._sharding, donated, tuple(options.items()))


@functools.cache
def _program(
    function: Callable[..., Any],
    sharding: Sharding | None,
    donated: tuple[str, ...],
    compiler_options: tuple[tuple[str, Any], ...],
) -> Program:
    options = dict(compiler_options)
    return Program(function, sharding, donate_argnames=donated, compiler_options=options)
