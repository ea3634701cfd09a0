"""Checkpoints that hold all of a layer's experts in one tensor, to plain matrices and back.

gpt-oss stores its experts transposed, or else in MXFP4: `_blocks` has two codes in a byte, and
`_scales` a byte for each 32 of them.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from jaxllm import dtypes
from jaxllm.checkpoint.tensor_files import Tensor, check_tensor
from jaxllm.config.model import Config
from jaxllm.models.hf_layout import Part, layout
from jaxllm.quant import leaves
from pallas_kernels.gemm import CODES_PER_WORD, PACKED

GROUP = 32


def unstacked(tensors: Mapping[str, Tensor], config: Config, label: str) -> dict[str, Tensor]:
    tensors = dict(tensors)
    for part, name, shape in _stacked_parts(config):
        if f"{name}_blocks" in tensors:
            tensors |= _from_mxfp4(tensors, part, name, shape, label)
        elif _is_transposed(part):
            stored = check_tensor(
                name, tensors.pop(name, None), (shape[0], *shape[:0:-1]), dtypes.FLOATS, label
            )
            tensors[part.name] = _reshaped(stored.map(lambda x: x.mT, shape), part.shape)
        else:
            stored = check_tensor(name, tensors.pop(name, None), shape, dtypes.FLOATS, label)
            tensors[part.name] = _reshaped(stored, part.shape)
    return tensors


def stacked(tensors: Mapping[str, Tensor], config: Config) -> tuple[dict[str, Tensor], bool]:
    """The tensors as the family stores them, and whether its experts are in MXFP4."""
    tensors, in_mxfp4 = dict(tensors), False
    for part, name, shape in _stacked_parts(config):
        tensor = tensors.pop(part.name)
        if (scales := tensors.pop(part.name + leaves.SCALES, None)) is None:
            tensor = _reshaped(tensor, shape)
            turned = (shape[0], *shape[:0:-1])
            tensors[name] = tensor.map(lambda x: x.mT, turned) if _is_transposed(part) else tensor
        elif scales.dtype == np.uint8:
            groups, in_mxfp4 = (*shape[:2], shape[2] // GROUP), True
            tensor = tensor.map(
                lambda x: np.ascontiguousarray(x).view(np.uint8), tensor.shape, np.uint8
            )
            tensors[f"{name}_blocks"] = _reshaped(tensor, (*groups, GROUP // 2))
            tensors[f"{name}_scales"] = _reshaped(
                scales.map(np.transpose, scales.shape[::-1]), groups
            )
        else:
            raise ValueError(
                f"compressed-tensors cannot hold the quantised experts of a {config.model_type}; "
                "save it with format='jaxllm'"
            )
    return tensors, in_mxfp4


def _from_mxfp4(
    tensors: dict[str, Tensor], part: Part, name: str, shape: tuple[int, ...], label: str
) -> dict[str, Tensor]:
    (rows, inputs), groups = part.shape, (*shape[:2], shape[2] // GROUP)
    blocks, scales = (
        check_tensor(key, tensors.pop(key, None), own, ["uint8"], label)
        for key, own in ((f"{name}_blocks", (*groups, GROUP // 2)), (f"{name}_scales", groups))
    )
    words = rows, inputs // CODES_PER_WORD
    return {
        part.name: blocks.map(lambda x: x.view(PACKED).reshape(words), words, PACKED),
        part.name + leaves.SCALES: scales.map(lambda x: x.reshape(rows, -1).T, (groups[2], rows)),
    }


def _stacked_parts(config: Config) -> Iterator[tuple[Part, str, tuple[int, ...]]]:
    """Each with its name in the checkpoint, and its shape with an axis of experts."""
    for part, *_ in layout(config).values():
        if part.stacked and config.moe:
            name, count = part.name, config.moe.num_experts
            if part.stacked.bare:
                name = name.removesuffix(".weight").replace(".bias", "_bias")
            yield part, name, (count, part.shape[0] // count, *part.shape[1:])


def _is_transposed(part: Part) -> bool:
    return bool(part.stacked and part.stacked.like_gpt_oss) and len(part.shape) == 2


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor.map(lambda x: x.reshape(shape), shape)
