"""Hugging Face's tensors, fused into jaxllm's weights and split again. No value changes."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxllm.checkpoint.tensor_files import Tensor, check_shapes
from jaxllm.config.model import Config
from jaxllm.models.hf_layout import EMBEDDING, HEAD, Part, layout, outputs_of, shapes
from jaxllm.models.weight_layout import weight_shapes
from jaxllm.quant import leaves
from jaxllm.quant.leaves import ORDER, SUFFIXES, VALUES

# What torch.compile, DDP, FSDP, activation checkpointing and a multimodal model put into the names.
WRAPPERS = re.compile(
    r"\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module|language_model)\."
)
# Old checkpoints store a buffer that follows from the configuration.
# The others belong to images, to sound, or to a layer for drafting.
IGNORED = re.compile(
    r"rotary_emb\.inv_freq$|\b(vision_tower|multi_modal_projector|visual|vision_embedder"
    r"|embed_vision|audio_tower|embed_audio|mtp)\."
)
OWN_KEYS = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


def ignored(name: str) -> bool:
    return bool(IGNORED.search(name))


def spellings(module: str) -> tuple[str, ...]:
    """A module's name, and those that it has inside a multimodal model."""
    return module, module.replace("model.", "model.language_model.", 1), f"language_model.{module}"


def without_later_layers(tensors: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """DeepSeek-V3 has a layer after its last, for drafting, which transformers skips too."""
    layers = {name: re.match(r"model\.layers\.(\d+)\.", name) for name in tensors}
    return {
        n: tensors[n] for n, m in layers.items() if not m or int(m[1]) < config.num_hidden_layers
    }


def without_unread_keys(tensors: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """A layer that shares another's keys and values may still be stored with weights for them."""
    sharing = {str(n) for n, spec in enumerate(config.layer_specs) if spec.shares_kv}
    return {n: x for n, x in tensors.items() if not ((m := OWN_KEYS.match(n)) and m[1] in sharing)}


def under_usual_names(tensors: Mapping[str, Tensor], label: str) -> dict[str, Tensor]:
    """Without wrappers, and with the prefix that a model saved without its head lacks."""
    names: dict[str, str] = {}
    for name in tensors:
        usual = re.sub(
            r"^(?=(layers|embed\w+|per_layer\w+|norm)\.)", "model.", WRAPPERS.sub("", name)
        )
        if names.setdefault(usual, name) != name:
            raise ValueError(f"{label} has both {names[usual]} and {name}; remove one of them")
    return {usual: tensors[name] for usual, name in names.items()}


def fuse(config: Config, tensors: Mapping[str, Tensor], label: str) -> dict[str, Tensor]:
    """A quantised matrix among `tensors` has its leaves beside it, as in `params.weights`."""
    tensors = dict(tensors)
    if config.tie_word_embeddings and HEAD in tensors:
        head = tensors.pop(HEAD)
        if not _equal(tensors.setdefault(EMBEDDING, head), head):
            raise ValueError(
                f"{label} sets tie_word_embeddings, but its {HEAD} differs from {EMBEDDING}; "
                "set it to false to use both"
            )
    quantized = {name: x.shape for name, x in tensors.items() if leaves.is_quantized(name, tensors)}
    check_shapes(tensors, shapes(config) | quantized, label)

    fused = {}
    for name, parts in layout(config).items():
        if len({_format(tensors, part.name) for part in parts}) > 1:
            names = ", ".join(part.name for part in parts[:3])
            raise ValueError(
                f"{names} in {label} are not quantised alike, and "
                "jaxllm fuses them into one matrix; quantise all of them with one scheme, or none"
            )
        outputs = outputs_of(name, weight_shapes(config)[name])
        for suffix in SUFFIXES:
            found = [tensors.get(part.name + suffix) for part in parts]
            if any(found):
                fused[name + suffix] = _joined(found, parts, outputs, suffix)
    return fused


def split(config: Config, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A leaf's parts follow each other, so reading in order reads each leaf once."""
    read = {suffix: functools.lru_cache(1)(lambda n: weights[n].read()) for suffix in SUFFIXES}

    def cut(name: str, suffix: str, part: Part) -> Tensor:
        leaf, outputs = weights[name + suffix], outputs_of(name, weight_shapes(config)[name])
        if suffix == ORDER:
            first = np.unravel_index(part.rows(outputs)[0], outputs)
            return leaf.map(
                lambda x: np.broadcast_to(x, weight_shapes(config)[name])[first], part.shape[1:]
            )
        before, after = _around(leaf.shape, len(outputs), suffix)

        def rows() -> np.ndarray:
            whole = read[suffix](name + suffix).reshape(*before, -1, *after)
            return whole if part.is_whole else whole.take(part.rows(outputs), axis=len(before))

        return Tensor((*before, part.shape[0], *after), leaf.dtype, rows)

    return {
        part.name + suffix: cut(name, suffix, part)
        for name, parts in layout(config).items()
        for part in parts
        for suffix in SUFFIXES
        if name + suffix in weights
    }


def _format(tensors: Mapping[str, Tensor], name: str) -> object:
    """What must be equal in the parts of one matrix."""
    if (scales := tensors.get(name + leaves.SCALES)) is None:
        return None
    return tensors[name].dtype, scales.shape[:-1], name + leaves.ZEROS in tensors


def _around(shape: tuple[int, ...], axes: int, suffix: str) -> tuple[tuple[int, ...], ...]:
    """A leaf's sizes before and after its `axes` of outputs."""
    return ((), shape[axes:]) if suffix == VALUES else (shape[:-axes], ())


def _joined(found: list[Any], parts: list[Part], outputs: tuple[int, ...], suffix: str) -> Tensor:
    """One leaf from its parts, whose rows become the axes `outputs`."""
    if suffix == ORDER:
        return _joined_orders(found, parts, outputs)
    before, after = _around(found[0].shape, 1, suffix)
    shape, dtype = (*before, *outputs, *after), jnp.result_type(*(x.dtype for x in found))
    if parts[0].is_whole:
        return found[0].map(lambda x: x.reshape(shape), shape)

    def read() -> np.ndarray:
        leaf = np.empty((*before, math.prod(outputs), *after), dtype)
        for part, tensor in zip(parts, found, strict=True):
            leaf.swapaxes(0, len(before))[part.rows(outputs)] = tensor.read().swapaxes(
                0, len(before)
            )
        return leaf.reshape(shape)

    return Tensor(shape, dtype, read)


def _joined_orders(
    found: list[Tensor | None], parts: list[Part], outputs: tuple[int, ...]
) -> Tensor:
    """The parts have the same inputs, so their activation order is nearly always the same too."""
    inputs, axes = parts[0].shape[-1], len(parts[0].pieces[0])
    orders = [np.arange(inputs, dtype=np.int32) if x is None else x.read() for x in found]
    if all(np.array_equal(order, orders[0]) for order in orders):
        return Tensor.of(orders[0])
    joined = np.empty((*(n if i < axes else 1 for i, n in enumerate(outputs)), inputs), np.int32)
    for part, order in zip(parts, orders, strict=True):
        for piece in part.pieces:
            joined[piece] = order
    return Tensor.of(joined)


def _equal(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.shape == b.shape and np.array_equal(a.read(), b.read()))
