"""`generate` and `stream`: each call gets an engine of its own, sized for its work."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxllm import arguments
from jaxllm.engine import options as engine_options
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.new_requests import requests_of, streamed_request
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.request import Request
from jaxllm.engine.runner import Runner
from jaxllm.engine.sizing import choose_limits
from jaxllm.kv_cache.groups import PAGE_SIZE
from jaxllm.models.params import Params, check_params
from jaxllm.outputs import Completion
from jaxllm.sampling import options as sampling_options
from jaxllm.sampling.options import Sampling
from jaxllm.submission import Submission, submissions
from jaxllm.text.encode import Prompt


def generate(
    params: Params,
    prompts: Iterable[Prompt] | str,
    *,
    sampling: Sampling | Sequence[Sampling | None] | None = None,
    **options: Any,
) -> list[Completion]:
    """Completes every prompt, and returns the completions in the prompts' order.

    Args:
        prompts: Strings, lists of token ids or lists of chat messages. A bare string is one.
        sampling: Settings for all prompts, or a list with those of each.
        **options: The fields of `Sampling`, and the options of `Engine`.
    """
    settings, asked, longest = _split(params, options)
    if not (work := submissions(params, prompts, sampling, asked, longest)):
        return []
    lengths = [length for item in work for length in _own_lengths(item, settings)]
    limits = choose_limits(params, settings, lengths, max(len(item.tokens) for item in work))
    requests = [request for item in work for request in requests_of(item, limits)]
    runner = Runner(params, settings, limits, one_call=True)
    return EngineLoop(runner).complete(requests, settings.progress)


def stream(
    params: Params, prompt: Prompt, *, sampling: Sampling | None = None, **options: Any
) -> Iterator[str]:
    """Yields one prompt's completion as it comes. The strings join to the text of `generate`."""
    runner, request, settings = _for_a_stream(params, prompt, sampling, options)
    return EngineLoop(runner).stream(request, settings.progress)


def precompile(params: Params, prompt: Prompt, **options: Any) -> None:
    """Starts on the programs that `stream` will need. The weights may be only shapes."""
    runner, request, _ = _for_a_stream(params, prompt, None, options)
    runner.precompile((1, len(request.prompt)), [request])


def _for_a_stream(
    params: Params, prompt: Prompt, sampling: Sampling | None, options: dict[str, Any]
) -> tuple[Runner, Request, EngineOptions]:
    settings, asked, longest = _split(params, options)
    work = Submission(params, prompt, sampling, asked, longest)
    limits = choose_limits(params, settings, work.lengths, len(work.tokens))
    request = streamed_request(work, limits)
    return Runner(params, settings, limits), request, settings


def _own_lengths(work: Submission, settings: EngineOptions) -> list[int]:
    """The slots that each sample takes. The further ones share the prompt's full pages."""
    first, *further = work.lengths
    shares = not (settings.sparse or settings.contiguous or settings.prefix_cache is False)
    page_size = settings.page_size or PAGE_SIZE
    shared = shares * (len(work.tokens) - 1) // page_size * page_size
    return [first, *(length - shared for length in further)]


def _split(params: Params, options: dict[str, Any]) -> tuple[EngineOptions, dict[str, Any], int]:
    """The engine's options, the sampling options, and the longest sequence allowed."""
    check_params(params)
    arguments.known("option", options, sampling_options.FIELDS + engine_options.FIELDS)
    asked = {name: options.pop(name) for name in sampling_options.FIELDS if name in options}
    settings = EngineOptions(**options).for_target(params)
    return settings, asked, settings.max_seq_len or params.config.context_length
