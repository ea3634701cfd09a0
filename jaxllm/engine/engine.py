"""The engine as callers see it."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxllm import arguments
from jaxllm.engine import options as engine_options
from jaxllm.engine.limits import MAX_STEPS
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.new_requests import requests_of, streamed_request
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.request import Request
from jaxllm.engine.runner import Runner
from jaxllm.engine.sizing import choose_limits
from jaxllm.models.adapter import without_adapter
from jaxllm.models.params import Params, check_params, without_text
from jaxllm.models.weight_layout import flatten
from jaxllm.outputs import Completion, Stats, Update, merged
from jaxllm.sampling.options import Sampling
from jaxllm.sparse.policy import Policy, check_policy
from jaxllm.speculative.drafter import Drafter, check_drafter
from jaxllm.submission import Submission, submissions
from jaxllm.text.encode import Prompt


class Engine:
    """Generates for many requests at once, on a pool of pages that it keeps between calls.

    Its methods may be called from several threads. After an exception, Ctrl-C included, it
    carries on with the requests that are still wanted. docs/engine.md lists the options.
    """

    def __init__(self, params: Params, **options: Any) -> None:
        check_params(params)
        arguments.known("engine option", options, engine_options.FIELDS)
        settings = EngineOptions(**options).for_target(params)
        self._limits, self._progress = choose_limits(params, settings), settings.progress
        self._loop = EngineLoop(Runner(params, settings, self._limits))
        # For `add` and `step`: the samples of each request that has more to report, the updates
        # that wait for `step`, and the errors among them that it has raised.
        self._ids = itertools.count()
        self._added: dict[int, list[Request]] = {}
        self._outbox: list[Update] = []
        self._raised: set[Exception] = set()
        self._reporting = threading.Lock()

    @property
    def params(self) -> Params:
        return self._loop.runner.params

    @property
    def max_seq_len(self) -> int:
        """The most tokens of a prompt and its output together."""
        return self._limits.max_seq_len

    @property
    def stats(self) -> Stats:
        """A snapshot of the counts."""
        return self._loop.stats()

    @property
    def busy(self) -> bool:
        """Whether `step` has more to report of the requests that came through `add`."""
        return bool(self._added or self._outbox)

    def precompile(self, first_step: tuple[int, int] | None = None) -> None:
        """Starts compiling in the background. The engine's weights may be only shapes.

        Args:
            first_step: How many requests are expected at first, and how many tokens of prompts.
                Without it, it starts on every size of step, as `warmup(constraints=True)` does.
        """
        if first_step is not None:
            counts = arguments.pair("first_step", first_step, "requests, tokens")
            requests, tokens = (arguments.integer("first_step", count) for count in counts)
            first_step = requests, tokens
        self._loop.exclusively(lambda: self._loop.runner.precompile(first_step))

    def warmup(self, *, constraints: bool = False) -> None:
        """Compiles every size of step now. From then on, no running request waits for that.

        One that needs further programs, as for `top_logprobs`, waits alone until they are compiled.
        `constraints` adds those for constrained output now.
        """
        self._loop.exclusively(lambda: self._loop.runner.warmup(constraints))

    def sleep(self) -> None:
        """Gives up the pool's memory, as for a training step. Live requests keep their tokens."""
        self._loop.restart_after(self._loop.runner.sleep)

    def wake_up(self) -> None:
        """Takes the memory back now. The next step would do so too. Nothing is compiled again."""
        self._loop.exclusively(self._loop.runner.wake_up)

    def generate(
        self,
        prompts: Iterable[Prompt] | str,
        *,
        sampling: Sampling | Sequence[Sampling | None] | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Completes every prompt. A prompt's `n` completions stand next to each other."""
        work = submissions(self.params, prompts, sampling, options, self._limits.max_seq_len)
        requests = [request for item in work for request in requests_of(item, self._limits)]
        return self._loop.complete(requests, self._progress)

    def stream(
        self, prompt: Prompt, *, sampling: Sampling | None = None, **options: Any
    ) -> Iterator[str]:
        """Yields the text as it comes. Closing the iterator cancels the request."""
        work = Submission(self.params, prompt, sampling, options, self._limits.max_seq_len)
        return self._loop.stream(streamed_request(work, self._limits), self._progress)

    def add(self, prompt: Prompt, *, sampling: Sampling | None = None, **options: Any) -> int:
        """Queues a request for `step` to run, and returns its id."""
        work = Submission(self.params, prompt, sampling, options, self._limits.max_seq_len)
        requests, request_id = requests_of(work, self._limits), next(self._ids)
        for request in requests:
            request.id, request.outbox, request.streams = request_id, self._outbox.append, True
        try:
            self._added[request_id] = requests
            self._loop.add(requests)
        except BaseException:  # Ctrl-C, after which the caller has no id to cancel with
            self._loop.cancel(requests)
            raise
        return request_id

    def step(self, max_steps: int | None = 1, *, stream_interval: int = 1) -> list[Update]:
        """Runs the model, and returns what the added requests have gained.

        The host runs a launch ahead, so a token is reported by the call after the one that drew it.

        Args:
            max_steps: The most decode steps to run in this launch. With None the engine chooses,
                as it does in `generate`, which is faster when steps are short.
            stream_interval: A request is reported only at its first token, at its end, and when
                it has this many new tokens. With many requests, that saves the host much time.
        """
        self._loop.step(
            MAX_STEPS if max_steps is None else arguments.integer("max_steps", max_steps),
            arguments.integer("stream_interval", stream_interval),
        )
        with self._reporting:
            taken = self._outbox[:]
            for update in taken:
                if update.error and update.error not in self._raised:
                    self._raised.add(update.error)
                    raise update.error
                samples = self._added.get(update.request_id, []) if update.completion else []
                if samples and not any(sample.outbox for sample in reversed(samples)):
                    del self._added[update.request_id]
            updates = merged(taken)
            self._raised.clear()
            del self._outbox[: len(taken)]
        return updates

    def cancel(self, request_id: int) -> bool:
        """Ends a request and frees its pages; the next `step` reports what it had generated.

        Returns whether any of its samples was still running.
        """
        arguments.integer("request_id", request_id, least=0, most=2**63)
        return self._loop.cancel(self._added.get(request_id, []))

    def update_params(
        self,
        params: Params,
        *,
        draft: Drafter | None = None,
        sparse: Policy | None = None,
        keep_cache: bool = False,
    ) -> None:
        """Swaps in other weights of the same model, without compiling.

        Cached prefixes are dropped. Live requests keep their tokens and go on under the new
        weights. It compiles only for new hooks or score_mod, or an adapter of another shape.

        Args:
            draft: Takes the place of the engine's drafter, from which only its arrays may differ.
            sparse: Likewise, takes the place of its policy.
            keep_cache: Running requests go on from the keys and values of the old weights, rather
                than compute them again. Later requests never see those.
        """
        check_params(params)
        static = ("config", "tokenizer", "generation_config", "mesh")
        for field in (*static, "round_activations", "kv_scales"):
            if getattr(params, field) != getattr(self.params, field):
                raise ValueError(f"the new params have another {field}; make a new Engine for them")
        old, new = (_layout(without_adapter(flatten(p.weights))) for p in (self.params, params))
        if old != new:
            raise ValueError(
                f"the new weights must have the shapes and the type ({self.params.dtype}) of the "
                "old ones, and be quantised as those are; cast them, or make a new Engine"
            )
        check_drafter(draft, None)
        runner = self._loop.runner
        drafter = runner.drafter if draft is None else without_text(draft.for_target(params))
        if _layout(drafter) != _layout(runner.drafter):
            raise ValueError(
                "the new drafter must have the kind, the settings and the shapes of the engine's; "
                "make a new Engine for it"
            )
        arrays = None if sparse is None else runner.check_policy(check_policy(sparse, params))

        def set_all() -> None:
            runner.set_params(params, drafter)
            if arrays:
                runner.set_policy_arrays(arrays)

        if not arguments.flag("keep_cache", keep_cache):
            return self._loop.restart_after(set_all)
        if len({jax.tree.structure(one.score_mod) for one in (params, self.params)}) > 1:
            raise ValueError("pages cannot serve another score_mod function; leave out keep_cache")

        def swap() -> None:
            self._loop.scheduler.kv_cache.reset_prefix_cache()
            set_all()

        self._loop.exclusively(swap)


def _layout(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(aval.shape, aval.dtype) for aval in map(jax.typeof, leaves)]
