"""How a quantised matrix lies in `params.weights`, and in a converted folder.

Its values keep the matrix's name. Each other field of its `QuantizedWeight` is a leaf beside them,
with a suffix: `weight`, `weight_scales`, `weight_zeros` and `weight_order`.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pallas_kernels.gemm import QuantizedWeight

VALUES, SCALES, ZEROS, ORDER = SUFFIXES = "", "_scales", "_zeros", "_order"
LORA_A, LORA_B = LORA = "_lora_a", "_lora_b"  # an adapter's, beside a matrix of any format


def is_matrix(name: str) -> bool:
    """The embedding stays as it is: a step reads few of its rows, unless it is the head too."""
    return name == "head" or name.endswith(".weight")


def is_expert(name: str) -> bool:
    return ".experts_" in name


def keeps_its_type(name: str, names: Collection[str], dtype: np.dtype) -> bool:
    """Whether the leaf ignores this type of the model. In 16 bits, that bias would change the
    routing, and those logarithms the rates of decay."""
    delicate = name.endswith((".selection_bias", ".a_log"))
    return is_quantized(name, names) or (delicate and np.dtype(dtype).itemsize < 4)


def matrix_of(name: str) -> str:
    """A leaf's name without its suffix."""
    return next((name.removesuffix(s) for s in (*SUFFIXES[1:], *LORA) if name.endswith(s)), name)


def is_quantized(name: str, names: Collection[str]) -> bool:
    """Whether the leaf belongs to a quantised matrix."""
    return matrix_of(name) + SCALES in names and not name.endswith(LORA)


def axis_of(name: str, ndim: int, axis: int, matrix_ndim: int) -> int | None:
    """The axis of a leaf that runs along this axis of its matrix, if it has one."""
    along_inputs = axis == matrix_ndim - 1
    if name.endswith((SCALES, ZEROS)):  # they may begin with an axis of groups
        grouped = ndim == matrix_ndim
        return (0 if grouped else None) if along_inputs else axis + grouped
    if name.endswith(ORDER) and axis == 0 and ndim > 1:
        return 0
    if name.endswith((ORDER, LORA_A)):
        return ndim - 1 if along_inputs else None
    return None if along_inputs and name.endswith(LORA_B) else axis


def matrices(
    leaves: Mapping[str, Any], round_activations: bool = False
) -> dict[str, QuantizedWeight]:
    """The quantised matrices among these leaves."""
    return {
        name: QuantizedWeight(
            leaves[name],
            leaves[name + SCALES],
            leaves.get(name + ZEROS),
            leaves.get(name + ORDER),
            round_activations and name != "head",
        )
        for name in leaves
        if name + SCALES in leaves
    }


def assembled(weights: Mapping[str, Any], round_activations: bool) -> dict[str, Any]:
    """Nested weights as the model takes them, with a `QuantizedWeight` for each such matrix."""
    weights = {name: value for name, value in weights.items() if isinstance(name, str)}
    others = {
        name: assembled(value, round_activations) if isinstance(value, Mapping) else value
        for name, value in weights.items()
        if not is_quantized(name, weights)
    }
    return others | matrices(weights, round_activations)
