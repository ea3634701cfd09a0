"""What the device knows of the running requests, and how the host tells it of changes."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from jaxllm.engine.limits import MAX_END_TOKENS, Limits
from jaxllm.engine.request import Request
from jaxllm.engine.scheduler import SchedulerOutput
from jaxllm.sampling.metadata import NEUTRAL, SamplingMetadata
from jaxllm.sampling.options import MAX_BIASES

SPARE_WRITES = 1024  # that a copy holds beside a step's worth of tokens
LEAST_POSITIVE = 1e-30  # a smaller setting would be 0 in float32

# A field's name, a row, a first column, and the values from there on.
type Change = tuple[str, Any, int, Sequence[Any]]


class RequestState(NamedTuple):
    """A row for each request. One has ended when its `length` is its `max_length`."""

    length: Int32[Array, " rows"]  # of the prompt and the output so far
    max_length: Int32[Array, " rows"]
    num_computed: Int32[Array, " rows"]  # positions whose keys and values are cached
    prompt_len: Int32[Array, " rows"]
    num_evicted: Int32[Array, "rows groups"]  # tokens, as they count once the prompt is complete
    query_buffer: Int32[Array, " rows"]  # where the request leaves its last queries, or -1
    page_table: Int32[Array, "rows groups*width"]  # the cache groups' tables, side by side
    sampling: SamplingMetadata


class State(NamedTuple):
    """`Request.index` is a request's row. The last row has always ended, and stands for padding."""

    tokens: Int32[Array, "rows positions"]
    requests: RequestState


def empty_state(max_batch_size: int, positions: int, table_width: int, groups: int = 1) -> State:
    rows = max_batch_size + 1

    def zeros(*width: int, dtype: Any = jnp.int32) -> Array:
        return jnp.zeros((rows, *width), dtype)

    settings: dict[str, Any] = {
        name: jnp.full(rows, value, jnp.int32 if isinstance(value, int) else jnp.float32)
        for name, value in NEUTRAL.items()
    }
    sampling = SamplingMetadata(
        **settings,
        bias_ids=zeros(MAX_BIASES),
        bias_values=zeros(MAX_BIASES, dtype=jnp.float32),
        end_tokens=zeros(MAX_END_TOKENS),
        seed=zeros(2, dtype=jnp.uint32),
        sample=zeros(),
    )
    requests = RequestState(
        length=zeros(),
        max_length=zeros(),
        num_computed=zeros(),
        prompt_len=zeros(),
        num_evicted=zeros(groups),
        query_buffer=zeros(),
        page_table=zeros(groups * table_width),
        sampling=sampling,
    )
    return State(zeros(positions), requests)


def updated(state: State, changes: Sequence[Change], limits: Limits) -> State:
    """Sends the changes as a list of single values to write.

    A copy takes the host a tenth of a millisecond whatever its size, so all fields share one.
    """
    leaves = jax.tree.leaves_with_path(state)
    fields = {path[-1].name: (number, leaf.dtype) for number, (path, leaf) in enumerate(leaves)}
    names, rows, starts, values = zip(*changes, strict=True)
    counts = np.array([len(run) for run in values])
    at_once = limits.max_num_tokens + SPARE_WRITES
    writes = np.full((4, counts.sum() + -counts.sum() % at_once), -1, np.int32)
    writes[:, : counts.sum()] = (
        np.repeat([fields[name][0] for name in names], counts),
        np.repeat(rows, counts),
        np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts),
        np.concatenate(
            [
                np.array(run, fields[n][1]).view(np.int32)
                for n, run in zip(names, values, strict=True)
            ]
        ),
    )
    for first in range(0, writes.shape[1], at_once):
        state = write(state, writes[:, first : first + at_once])
    return state


@jax.jit(donate_argnames="state")
def write(state: State, writes: Int32[Array, "4 writes"]) -> State:
    """Each write is the number of a field, a row, a column and the bits of a value."""
    fields, rows, columns, bits = writes
    leaves, tree = jax.tree.flatten(state)
    for number, leaf in enumerate(leaves):
        where = jnp.where(fields == number, rows, len(leaf)), columns
        leaves[number] = leaf.at[where[: leaf.ndim]].set(bits.view(leaf.dtype), mode="drop")
    return jax.tree.unflatten(tree, leaves)


def changes(batch: SchedulerOutput, limits: Limits) -> Iterator[Change]:
    """The new requests, and the new pages of all."""
    for request, cached in batch.new_requests.items():
        fields = _fields(request, limits) | {
            "num_computed": [cached],
            "query_buffer": [batch.cache.buffer_index.get(request, -1)],
        }
        for name, values in fields.items():
            yield name, request.index, 0, values
    for group, new_pages in enumerate(batch.cache.new_pages):
        for request, first, pages in new_pages:
            yield "page_table", request.index, group * limits.table_width + first, pages


def _fields(request: Request, limits: Limits) -> dict[str, Sequence[Any]]:
    asked, biases = request.sampling, request.sampling.biases()
    return {
        "tokens": request.prompt + request.output,
        "length": [request.length],
        "max_length": [len(request.prompt) + request.max_new_tokens],
        "prompt_len": [len(request.prompt)],
        "num_evicted": [group.evicted(len(request.prompt)) for group in limits.groups],
        "end_tokens": [*request.end_tokens, *[-1] * MAX_END_TOKENS][:MAX_END_TOKENS],
        "temperature": [max(asked.temperature, LEAST_POSITIVE) if asked.temperature else 0],
        "top_k": [asked.top_k or 0],
        "top_p": [max(asked.top_p or 1, LEAST_POSITIVE)],
        "min_p": [asked.min_p or 0],
        "repetition_penalty": [max(asked.repetition_penalty or 1, LEAST_POSITIVE)],
        "presence_penalty": [asked.presence_penalty or 0],
        "frequency_penalty": [asked.frequency_penalty or 0],
        "min_new_tokens": [asked.min_new_tokens or 0],
        "num_biases": [len(biases)],
        "num_begin_biases": [len(asked.begin_suppress_tokens or ())],
        **dict(zip(("bias_ids", "bias_values"), zip(*biases, strict=True), strict=False)),
        "seed": divmod(request.seed, 2**32),
        "sample": [request.sample],
    }
