"""What the device knows of the running requests, and how the host tells it of changes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr
from jaxtyping import Array, Int32

from jaxllm.core.state import Requests, State
from jaxllm.engine.limits import MAX_END_TOKENS, Limits
from jaxllm.engine.request import Request
from jaxllm.engine.scheduler import SchedulerOutput
from jaxllm.programs.program import Program
from jaxllm.sampling import options
from jaxllm.sampling.checks import MAX_BIASES
from jaxllm.sampling.metadata import NEUTRAL, SamplingMetadata, in_float32

SPARE_WRITES = 1024  # that a copy holds beside a step's worth of tokens

# A field's name or a cache group's index, a row, a first column, and the values from there on.
type Change = tuple[str, Any, int, Sequence[Any]]


def empty_state(limits: Limits) -> State:
    """Without caches. Each running request has a row, and the last row stands for padding."""
    rows = limits.max_batch_size + 1

    def zeros(*width: int, dtype: Any = jnp.int32) -> Array:
        return jnp.zeros((rows, *width), dtype)

    sampling = SamplingMetadata(
        settings={name: jnp.full(rows, value, jnp.float32) for name, value in NEUTRAL.items()},
        bias_ids=zeros(MAX_BIASES),
        bias_values=zeros(MAX_BIASES, dtype=jnp.float32),
        end_tokens=zeros(MAX_END_TOKENS),
        seed=zeros(2, dtype=jnp.uint32),
        sample=zeros(),
    )
    requests = Requests(
        text_row=jnp.arange(rows, dtype=jnp.int32),
        length=zeros(),
        max_length=zeros(),
        num_computed=zeros(),
        prompt_len=zeros(),
        cut_len=zeros(),
        output_start=zeros(),
        num_evicted=zeros(len(limits.groups)),
        query_buffer=zeros(),
        page_tables=tuple(zeros(limits.table_width) for _ in limits.groups),
        sampling=sampling,
    )
    return State((), zeros(limits.longest_text), requests)


def updated(state: State, changes: Sequence[Change], limits: Limits) -> State:
    """Sends the changes as a list of single values to write.

    A copy takes the host a tenth of a millisecond whatever its size, so all fields share one.
    """
    leaves = enumerate(jax.tree.leaves_with_path(state))
    fields = {keystr(path[-1:], simple=True): (n, leaf.dtype) for n, (path, leaf) in leaves}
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
        some = writes[:, first : first + at_once]
        state = write.compilation(state, some).result()(state, some)
    return state


@functools.partial(Program, donate_argnames="state")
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
            yield name, request.row, 0, values
    for group, new_pages in enumerate(batch.cache.new_pages):
        for request, first, pages in new_pages:
            yield str(group), request.row, first, pages


def _fields(request: Request, limits: Limits) -> dict[str, Sequence[Any]]:
    asked, biases = request.sampling, request.sampling.biases()
    numbers = options.NEUTRAL | asked.given()
    return {
        "tokens": request.prompt + request.output,
        "length": [request.length],
        "max_length": [len(request.prompt) + request.max_new_tokens],
        "prompt_len": [len(request.prompt)],
        "cut_len": [request.cut_len],
        "output_start": [len(request.prompt)],
        "num_evicted": [group.evicted(request.cut_len) for group in limits.groups],
        "end_tokens": [*request.end_tokens, *[-1] * MAX_END_TOKENS][:MAX_END_TOKENS],
        **{name: [in_float32(numbers[name])] for name in options.NEUTRAL},
        "num_biases": [len(biases)],
        "num_begin_biases": [len(asked.begin_suppress_tokens or ())],
        **dict(zip(("bias_ids", "bias_values"), zip(*biases, strict=True), strict=False)),
        "seed": divmod(request.seed, 2**32),
        "sample": [request.sample],
    }
