"""Quantised matrices in the compressed-tensors format, which transformers and vLLM read."""

import json
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxllm.checkpoint.tensor_files import Tensor
from jaxllm.models.params import KVScales
from jaxllm.quant import leaves
from pallas_kernels.gemm import QuantizedWeight, pack_int4, unpack_int4

FP8_SCHEME = {"type": "float", "num_bits": 8, "symmetric": True}
BLOCK = 128
UNQUANTIZED = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
]
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": UNQUANTIZED}  # as gpt-oss has it


def exported(
    tensors: Mapping[str, Tensor],
    modules: Collection[str],
    round_activations: bool,
    cache_scales: KVScales | None,
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the `quantization_config`. `modules` are all the linear ones."""
    matrices = leaves.matrices(tensors)
    stored: dict[str, Tensor] = {}
    targets: dict[tuple[bool, str], list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if name in matrices:
            is_head, matrix = module == "lm_head", matrices[name]
            rounds = round_activations and not is_head
            own, group = _int4(matrix) if matrix.is_int4 else _fp8(matrix, rounds)
            stored |= {f"{module}.{key}": value for key, value in own.items()}
            targets[is_head, json.dumps(group)].append(module)
        elif not leaves.is_quantized(name, tensors):
            stored[name] = tensor
    if any(matrix.order is not None for matrix in matrices.values()):
        warnings.warn(
            "The weights are in activation order (weight_g_idx), which compressed-tensors 0.18 "
            "reads and 0.20 and later do not. jaxllm reads the folder in any case.",
            stacklevel=5,
        )

    # vLLM does not count the head as Linear, so that always has a group of its own.
    uniform = sum(not is_head for is_head, _ in targets) == 1
    groups = [
        json.loads(group) | {"targets": ["Linear"] if uniform and not is_head else names}
        for (is_head, group), names in targets.items()
    ]
    formats = {group["format"] for group in groups} or {"dense"}
    config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": sorted(m for m in {*modules, "lm_head"} if f"{m}.weight" not in matrices),
        "kv_cache_scheme": cache_scales and FP8_SCHEME | {"strategy": "tensor", "dynamic": False},
    }
    return stored, config


def _fp8(matrix: QuantizedWeight, rounds: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's tensors, and its config group."""
    outputs, size = matrix.shape[0], matrix.group_size
    scales = _by_row(matrix.scales)
    strategy = _strategy(size)
    if size == BLOCK:
        blocks = (rows := scales.read())[::BLOCK]
        if np.array_equal(blocks.repeat(BLOCK, axis=0)[:outputs], rows):
            scales = Tensor.of(blocks.copy())
            strategy = {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
    group: dict[str, Any] = {"format": "naive-quantized", "weights": FP8_SCHEME | strategy}
    if rounds and size is None:
        inputs = FP8_SCHEME | {"strategy": "token", "dynamic": True}
        group |= {"format": "float-quantized", "input_activations": inputs}
    return {"weight": matrix.values, "weight_scale": scales}, group


def _int4(matrix: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    outputs, inputs = matrix.shape
    groups, size = matrix.scales.shape[0], matrix.group_size
    if outputs % 8:
        raise ValueError(f"int4 in compressed-tensors needs a multiple of 8 outputs, not {outputs}")
    weights = {"type": "int", "num_bits": 4, "symmetric": matrix.zeros is None}
    weights |= _strategy(size if groups > 1 else None)
    words = matrix.values
    own = {
        "weight_scale": _by_row(matrix.scales),
        "weight_shape": Tensor.of(np.array(matrix.shape, np.int64)),
    }
    if matrix.zeros is not None:
        own["weight_zero_point"] = matrix.zeros.map(
            lambda x: _as_int32(pack_int4(x)).T, (outputs // 8, groups), np.int32
        )
    if matrix.order is not None:
        position = np.argsort(matrix.order.read())
        words = words.map(lambda x: pack_int4(unpack_int4(x)[:, position]), words.shape)
        own["weight_g_idx"] = Tensor.of((position // size).astype(np.int32))
        weights["actorder"] = "group"
    own["weight_packed"] = words.map(_as_int32, (outputs, inputs // 8), np.int32)
    return own, {"format": "pack-quantized", "weights": weights}


def _strategy(group_size: int | None) -> dict[str, Any]:
    return (
        {"strategy": "group", "group_size": group_size} if group_size else {"strategy": "channel"}
    )


def _by_row(scales: Any) -> Tensor:
    """As `[outputs, groups]`."""
    *groups, outputs = scales.shape
    return scales.map(lambda x: np.atleast_2d(x).T, (outputs, *(groups or [1])))


def _as_int32(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words).view(np.int32)
