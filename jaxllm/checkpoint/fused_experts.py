"""Experts as transformers holds them in memory, given the names of the family's checkpoints.

A saved state dict has this form, and so does `save_pretrained(save_original_format=False)`:
`gate_up_proj` is `[experts, 2 * width, hidden]`, and `down_proj` `[experts, hidden, width]`.
"""

import functools
import re
from collections.abc import Mapping

from jaxllm import dtypes
from jaxllm.checkpoint.tensor_files import AT_ONCE, Tensor, check_tensor
from jaxllm.config.model import Config
from jaxllm.models.hf_layout import Part, layout

NAME = re.compile(r"model\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\.(.+)")
WEIGHT_NAMES = {
    "gate.weight": "router",
    "router.weight": "router",
    "experts.gate_up_proj": "experts_gate_up.weight",
    "experts.down_proj": "experts_down.weight",
}


def unfused(tensors: Mapping[str, Tensor], config: Config, label: str) -> dict[str, Tensor]:
    found, parts_of = dict(tensors), layout(config)
    # A thread reads a tensor's parts in turn.
    latest = functools.lru_cache(AT_ONCE)(lambda name: tensors[name].read())

    def cut(name: str, parts: list[Part], experts: int) -> list[Tensor]:
        rows, inputs = parts[0].shape
        shape, fused = (experts, len(parts) * rows // experts, inputs), tensors[name]
        if fused.dtype.name not in dtypes.FLOATS:
            raise ValueError(
                f"{name} in {label} is both fused and quantised, which is not supported; save the "
                "model with save_original_format=True"
            )
        check_tensor(name, fused, shape, None, label)

        def part(index: int) -> Tensor:
            return Tensor(
                (rows, inputs), fused.dtype, lambda: latest(name).reshape(-1, rows, inputs)[index]
            )

        return list(map(part, range(len(parts))))

    for name, tensor in tensors.items():
        match = NAME.fullmatch(name)
        parts = match and parts_of.get(f"layer_{match[1]}.mlp.{WEIGHT_NAMES.get(match[2])}")
        if not (parts and config.moe) or parts[0].name in tensors:
            continue
        if (stacked := parts[0].stacked) and stacked.like_gpt_oss:  # it has only the one form
            continue
        del found[name]
        whole = stacked or name.endswith(".weight")
        pieces = [tensor] if whole else cut(name, parts, config.moe.num_experts)
        found |= {part.name: piece for part, piece in zip(parts, pieces, strict=True)}
    return found
