"""Writes a request's choices as one body, or as server-sent events."""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import Response

from jaxllm.entrypoints.server import workers
from jaxllm.entrypoints.server.bodies import dumps
from jaxllm.entrypoints.server.chat import Chat
from jaxllm.entrypoints.server.completions import Completions
from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.outputs import Completion, Update, merged

type Route = Chat | Completions
type Updates = AsyncIterator[tuple[int, Update]]

TOKEN_BYTES, LOGPROB_BYTES = 8, 64  # about how much JSON each takes
SHORT_BYTES = 2**13  # less is written sooner than another thread could be handed the work


async def whole(route: Route, updates: Updates, head: dict[str, Any]) -> Response:
    parts = defaultdict(list)
    async for index, update in updates:
        parts[index].append(update)
    wholes = {index: merged(parts[index])[0] for index in sorted(parts)}
    done = {index: update.completion for index, update in wholes.items() if update.completion}
    head = head | {"object": route.kind, "usage": _usage(route, done)} | route.beside_choices()

    def write() -> Response:
        # One choice at a time, since its objects take many times the memory of its text.
        choices = (dumps(route.whole(*item)) for item in wholes.items())
        return Response(
            _with_choices(dumps(head), ", ".join(choices)), media_type="application/json"
        )

    size = sum(_size(route, index, update, first=True) for index, update in wholes.items())
    return await workers.by_size(size, write)


async def events(route: Route, updates: Updates, head: dict[str, Any]) -> AsyncIterator[str]:
    """Once a stream has begun, an error can only be one of its events."""
    options, begun, done = route.body.stream_options, set(), {}
    counts = bool(options and options.include_usage)
    head = head | {"object": route.chunk_kind} | ({"usage": None} if counts else {})

    def write(index: int, update: Update, first: bool, dumps: Callable[[Any], str]) -> str | None:
        choice = route.chunk(index, update)
        own = head | route.beside_choices() if first else head
        return _with_choices(dumps(own), dumps(choice)) if choice else None

    try:
        async for index, update in updates:
            first = index not in begun
            begun.add(index)
            if (size := _size(route, index, update, first)) < SHORT_BYTES:
                data = write(index, update, first, json.dumps)
            else:
                data = await workers.by_size(size, write, index, update, first, dumps)
            if data:
                yield _event(data)
            if update.completion:
                done[index] = update.completion
        if counts:
            yield _event(json.dumps(head | {"choices": [], "usage": _usage(route, done)}))
    except ApiError as error:
        yield _event(json.dumps(error.body))
    yield _event("[DONE]")


def _event(data: str) -> str:
    return f"data: {data}\n\n"


def _with_choices(head: str, choices: str) -> str:
    return f'{head.removesuffix("}")}, "choices": [{choices}]}}'


def _size(route: Route, index: int, update: Update, first: bool) -> int:
    """About how many bytes a chunk takes. A choice's first may repeat the prompt."""
    sampling, tokens = route.sampling, len(update.token_ids)
    repeats = first and (route.body.return_token_ids or getattr(route.body, "echo", False))
    prompt = len(route.prompts[index // (sampling.n or 1)]) if repeats else 0
    scored = (tokens if sampling.logprobs else 0) + (prompt if sampling.prompt_logprobs else 0)
    logprobs = scored * (1 + (sampling.top_logprobs or 0))
    return (tokens + prompt) * TOKEN_BYTES + logprobs * LOGPROB_BYTES


def _usage(route: Route, done: dict[int, Completion]) -> dict[str, Any]:
    """A prompt counts once, however many samples it has."""
    firsts = [own for index, own in done.items() if index % (route.body.n or 1) == 0]
    read = sum(len(completion.prompt_token_ids) for completion in firsts)
    written = sum(len(completion.token_ids) for completion in done.values())
    written = 0 if route.body.max_tokens == 0 else written
    cached = {"cached_tokens": sum(completion.cached_tokens for completion in firsts)}
    counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return counts | {"prompt_tokens_details": cached}
