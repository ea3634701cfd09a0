"""`Params` on a mesh, and as each device sees them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from jaxllm import devices
from jaxllm.model import llama
from jaxllm.model.params import Params
from jaxllm.model.sharding import DATA, MODEL, SHARED_OUT, AnyMesh, Split
from pallas_kernels.backends import Backend


def split_of(params: Params) -> Split:
    return Split(params.mesh, params._parts or (params.mesh.shape[MODEL] if params.mesh else 1))


def whole_on(params: Params, mesh: AnyMesh) -> Params:
    """A model that every device of the mesh runs whole."""
    return dataclasses.replace(params, mesh=mesh, _parts=1)


def specs(params: Params) -> Params:
    """The same pytree, with each weight's `PartitionSpec` in its place."""
    split = split_of(params)

    def spec(path: Any, _: Array) -> P:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return split.weight_spec(params.config, name)

    return dataclasses.replace(params, weights=jax.tree.map_with_path(spec, params.weights))


def as_share(params: Params) -> Params:
    """Inside `Split.run`, the weights as the smaller model that they are there."""
    if params.mesh is None:
        return params
    parts = split_of(params).parts
    sizes = {name: getattr(params.config, name) // parts for name in SHARED_OUT}
    config = dataclasses.replace(params.config, **sizes)
    return dataclasses.replace(params, config=config, mesh=None, _parts=parts)


def over_rows(function: Callable[..., Any], params: Params, rows: Any, *whole: Any) -> Any:
    """Calls `function(share, rows, *whole)` on each device's weights and part of the batch.

    The first axis of every array in `rows` is the batch, and that of every result a multiple of it.
    """
    split, count = split_of(params), len(jax.tree.leaves(rows)[0])
    by_row = P(DATA) if split.data_parts > 1 else P()
    found = split.run(
        lambda params, *rest: function(as_share(params), *rest),
        (params, jax.tree.map(split.pad_rows, rows), *whole),
        (specs(params), by_row, *[P()] * len(whole)),
        by_row,
    )
    if missing := -count % split.data_parts:
        return jax.tree.map(lambda x: x[: len(x) // (count + missing) * count], split.place(found))
    return found


def run_model(params: Params, *inputs: Any, remat: bool = False, backend: Backend = "xla") -> Any:
    """`params` are those of one device."""
    model = llama.Llama(params.config, split_of(params), remat, backend)
    return model.apply({"params": params.weights}, *inputs)


def bytes_per_device(params: Params) -> int:
    if (parts := split_of(params).parts) == 1:
        return devices.nbytes(params)

    def held(spec: P, weight: Array) -> int:
        return devices.nbytes(weight) // (parts if MODEL in spec else 1)

    return sum(jax.tree.leaves(jax.tree.map(held, specs(params), params)))
