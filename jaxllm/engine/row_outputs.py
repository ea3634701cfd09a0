"""Turns a step's arrays into plain Python, a request at a time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.core.step import Counts
from jaxllm.engine.launch import DeviceOutput
from jaxllm.engine.request import Request
from jaxllm.engine.scheduler import RowOutput


class InFlight(NamedTuple):
    """One launch, whose output may not have come yet."""

    work: dict[Request, int]  # who has each row, with its number of tokens
    scored: dict[Request, int]  # the first position of each chunk whose logprobs are wanted
    output: DeviceOutput


def new_tokens(done: InFlight) -> dict[Request, list[int]]:
    """Only the tokens, which is much quicker than `rows`."""
    drawn, counts, _ = done.output
    tokens, counts = np.asarray(drawn.tokens).tolist(), np.asarray(counts).tolist()
    each = zip(done.work, tokens, Counts(*counts).tokens, strict=False)
    return {request: own[:count] for request, own, count in each}


def rows(done: InFlight) -> Iterator[RowOutput]:
    """Made one at a time: thousands of lists at once would set off Python's full garbage
    collection, which stalls the GPU for a good part of a second."""
    work, scored, output = done
    (drawn, scores), stacked, prompt_scores = jax.tree.map(np.asarray, output)
    counts = Counts(*stacked.tolist())
    width, packed = max(counts.tokens), 0
    tokens, logprobs = (x[:, :width].ravel().tolist() for x in (drawn, scores.logprobs))
    for row, (request, count, failures, *rest) in enumerate(zip(work, *counts, strict=False)):
        new, k = slice(row * width, row * width + count), request.sampling.top_logprobs
        found = RowOutput(request, tokens[new], logprobs[new], failures > 0, *rest)
        if k:
            found = found._replace(top_logprobs=_dicts(scores.top, (row, slice(count)), k))
        if request in scored:
            own = slice(packed, packed + work[request])
            top = _dicts(prompt_scores.top, (own,), k) if k else []
            prompt = scored[request] + 1, prompt_scores.logprobs[own].tolist(), top
            found = found._replace(prompt=prompt)
        packed += work[request]
        yield found


def _dicts(top: Any, where: tuple[Any, ...], k: int) -> list[dict[int, float]]:
    """A token that cannot be drawn is left out."""
    logprobs, tokens = (x[*where, :k].tolist() for x in top)
    return [
        {token: logprob for token, logprob in zip(*pairs, strict=True) if logprob > -math.inf}
        for pairs in zip(tokens, logprobs, strict=True)
    ]
