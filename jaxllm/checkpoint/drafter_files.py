"""A learned drafter's folder. Its layers' tensors have the names of a Hugging Face model's."""

import json
import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxllm import dtypes
from jaxllm.checkpoint import atomic, drafter_config, tensor_files
from jaxllm.checkpoint.folder import HF_CONFIG, Folder
from jaxllm.checkpoint.source import Source
from jaxllm.checkpoint.tensor_files import Tensor
from jaxllm.models.families.family import LLAMA_MODULES
from jaxllm.models.hf_layout import Part, outputs_of, parts_of
from jaxllm.models.weight_layout import flatten, nest
from jaxllm.speculative.learned import LearnedDrafter

STEM = "model"
# A drafter that lacks these uses the target's.
BORROWED = {"embedding": "embed_tokens", "head": "lm_head"}
MODULES = BORROWED | {name: f"markov_head.{name}" for name in ("markov_w1", "markov_w2")}
IGNORED = ("t2d", "confidence_head.", "verifier_")
TYPES = tensor_files.TYPES | {"I32": jnp.int32, "I64": jnp.int64}


def holds_a_drafter(folder: Folder) -> bool:
    return folder.has(HF_CONFIG) and drafter_config.describes_a_drafter(folder.json(HF_CONFIG))


def read(folder: Folder, dtype: np.dtype | None) -> LearnedDrafter:
    values = folder.json(HF_CONFIG)
    try:
        drafter = drafter_config.from_json(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{HF_CONFIG} in {folder.label} is no drafter's: {error}") from None
    if not tensor_files.exist(folder, STEM):
        raise FileNotFoundError(
            f"{folder.label} has no {STEM}.safetensors. jaxllm never opens a pickle, so convert a "
            "pytorch_model.bin with safetensors.torch.save_file"
        )
    stored = tensor_files.read(folder, STEM, lambda name: name.startswith(IGNORED), TYPES)
    tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in stored.items()}
    if offsets := tensors.pop("d2t", None):
        drafter = drafter.with_vocabulary(offsets.read() + np.arange(offsets.shape[0]))
    shapes = drafter.shapes()
    for name in [name for name, module in BORROWED.items() if f"{module}.weight" not in tensors]:
        del shapes[name]
    layout = {name: _parts(name, shape) for name, shape in shapes.items()}
    wanted = {part.name: part.shape for parts in layout.values() for part in parts}
    tensor_files.check_shapes(tensors, wanted, folder.label)
    dtype = dtypes.weight_type(dtype)
    weights = {
        name: _joined(name, shapes[name], parts, tensors, dtype) for name, parts in layout.items()
    }
    return drafter.replace(weights=nest(weights))


def write(drafter: LearnedDrafter, folder: Source, target: str | None, overwrite: bool) -> None:
    tensors = {}
    for name, weight in flatten(drafter.weights).items():
        outputs = outputs_of(name, weight.shape)
        rows = np.asarray(weight).reshape(math.prod(outputs), -1)
        for part in _parts(name, weight.shape):
            tensors[part.name] = Tensor.of(rows[part.rows(outputs)].reshape(part.shape))
    if (ids := drafter.token_ids) is not None:
        tensors["d2t"] = Tensor.of(ids - np.arange(len(ids), dtype=np.int64))
        tensors["t2d"] = Tensor.of(np.isin(np.arange(drafter.config.vocab_size), ids))
    text = json.dumps(drafter_config.to_json(drafter, target), indent=2, default=int) + "\n"
    with atomic.staged(folder, overwrite, sum(x.nbytes for x in tensors.values())) as staging:
        (staging / HF_CONFIG).write_text(text, encoding="utf-8")
        tensor_files.write(staging, STEM, tensors, lambda _: None, shard_bytes=2**62)


def _parts(name: str, shape: tuple[int, ...]) -> list[Part]:
    if name.startswith("layer_"):
        parts = parts_of(name, shape, LLAMA_MODULES)
        return [part._replace(name=part.name.removeprefix("model.")) for part in parts]
    return [Part(f"{MODULES.get(name, name.removesuffix('.scale'))}.weight", shape, ((),))]


def _joined(
    name: str,
    shape: tuple[int, ...],
    parts: list[Part],
    tensors: Mapping[str, Tensor],
    dtype: np.dtype,
) -> Array:
    outputs = outputs_of(name, shape)
    rows = np.empty((math.prod(outputs), *shape[len(outputs) :]), dtype)
    for part in parts:
        rows[part.rows(outputs)] = tensors[part.name].astype(dtype, part.name).read()
    return jnp.asarray(rows.reshape(shape))
