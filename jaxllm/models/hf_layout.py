"""Which of Hugging Face's tensors make up each of jaxllm's weights."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxllm.config.model import Config
from jaxllm.models.families import FAMILIES
from jaxllm.models.families.family import LLAMA_MODULES, Modules, Stacked
from jaxllm.models.weight_layout import weight_shapes
from jaxllm.quant import leaves

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
OUTSIDE_LAYERS = {"embedding": EMBEDDING, "norm.scale": "model.norm.weight", "head": HEAD}
KERNEL = "conv_kernel"  # `[*channels, 1, size]`, as torch has a convolution of each channel alone
Q_K_V = np.s_[:, :-2], np.s_[:, -2], np.s_[:, -1]


class Part(NamedTuple):
    """The rows of Hugging Face's tensor `name` are those of `weight[piece]`, piece after piece."""

    name: str
    shape: tuple[int, ...]
    pieces: tuple[tuple[int | slice, ...], ...]
    stacked: Stacked | None = None  # then the checkpoint has it in another shape

    def rows(self, outputs: tuple[int, ...]) -> np.ndarray:
        """Their indices, once the weight's axes `outputs` are flattened."""
        indices = _indices(outputs)
        if self._interleaves:
            return indices.swapaxes(1, -1).ravel()
        return np.concatenate([indices[piece].ravel() for piece in self.pieces])

    @property
    def is_whole(self) -> bool:
        return self.pieces == ((),) and not self._interleaves

    @property
    def _interleaves(self) -> bool:
        return bool(self.stacked and self.stacked.like_gpt_oss) and "gate_up" in self.name


@functools.lru_cache(4)
def _indices(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def layout(config: Config) -> dict[str, list[Part]]:
    own = FAMILIES.get(config.model_type, FAMILIES["llama"]).modules
    modules = {**LLAMA_MODULES, **(own(config) if callable(own) else own)}
    return {name: parts_of(name, shape, modules) for name, shape in weight_shapes(config).items()}


def outputs_of(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of a weight that Hugging Face has as one."""
    if name.endswith(KERNEL):
        return shape[:-2]
    return shape if name.endswith((".bias", ".scale")) else shape[:-1] or shape


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Of Hugging Face's tensors, if none is quantised."""
    return {part.name: part.shape for parts in layout(config).values() for part in parts}


def linear_modules(config: Config) -> dict[str, tuple[int, ...]]:
    """With the shape of each one's matrix."""
    matrices = [p for n, p in layout(config).items() if leaves.is_matrix(n) or n.endswith("router")]
    return {
        part.name.removesuffix(".weight"): part.shape
        for parts in matrices
        for part in parts
        if not part.stacked
    }


def parts_of(name: str, shape: tuple[int, ...], modules: Modules) -> list[Part]:
    if not name.startswith("layer_"):
        return [Part(str({**OUTSIDE_LAYERS, **modules}.get(name, name)), shape, ((),))]
    layer, _, rest = name.removeprefix("layer_").partition(".")
    (module, _, role), prefix = rest.rpartition("."), f"model.layers.{layer}."
    if role == KERNEL:
        module, role = rest, "weight"
    if role not in ("weight", "bias", "scale"):
        return [Part(f"{prefix}{modules.get(rest, rest)}", shape, ((),))]
    theirs, outputs = modules.get(module, module), outputs_of(name, shape)

    def part(own: str, *pieces: Any, stacked: Stacked | None = None) -> Part:
        rows = sum(_indices(outputs)[piece].size for piece in pieces)
        own = f"{prefix}{own}.{'weight' if role == 'scale' else role}"
        return Part(own, (rows, *shape[len(outputs) :]), pieces, stacked)

    if isinstance(theirs, Stacked):
        return [part(theirs.name, (), stacked=theirs)]
    if isinstance(theirs, Mapping):
        return [part(own, *pieces) for own, pieces in theirs.items()]
    if module == "attention.qkv":
        return [part(theirs, *Q_K_V)] if isinstance(theirs, str) else list(map(part, theirs, Q_K_V))
    named = {(): theirs} if isinstance(theirs, str) else {(i,): own for i, own in enumerate(theirs)}
    experts = [(index,) for index in range(shape[0])] if "{}" in str(theirs) else [()]
    return [part(own.format(*e), (*e, *i)) for e in experts for i, own in named.items()]
