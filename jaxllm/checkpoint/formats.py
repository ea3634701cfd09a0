"""The two folder formats. Both open to a `Checkpoint`, whose weights are still on disk."""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxllm import dtypes
from jaxllm.checkpoint import fused_experts, hf_config, hf_weights, stacked_experts, tensor_files
from jaxllm.checkpoint.folder import ADAPTER, CONFIGS, GENERATION, HF_CONFIG, MANIFEST, Folder
from jaxllm.checkpoint.manifest import Manifest
from jaxllm.checkpoint.quantized import export, kv_scales, schemes, unpack
from jaxllm.checkpoint.quantized.rounding import rounded
from jaxllm.checkpoint.tensor_files import Tensor
from jaxllm.config.model import Config
from jaxllm.models import hf_layout
from jaxllm.models.generation_config import (
    SPECIAL_IDS,
    GenerationConfig,
    does_nothing,
    end_tokens,
    settings_in,
)
from jaxllm.models.params import KVScales
from jaxllm.models.weight_layout import weight_shapes
from jaxllm.quant import leaves, rounding
from jaxllm.quant.rounding import Quantize
from jaxllm.text import tokenizer as tokenizer_files
from jaxllm.text.tokenizer import Tokenizer
from pallas_kernels.gemm import check_quantized

type Check = Callable[[Config, Quantize | None], object]
type _Model = tuple[Config, dict[str, Tensor], bool, KVScales | None]  # a Checkpoint's first fields


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    config: Config
    weights: dict[str, Tensor]
    round_activations: bool
    kv_scales: KVScales | None
    generation_config: GenerationConfig
    tokenizer: Tokenizer | None
    tokenizer_files: dict[str, bytes]

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    @property
    def dtype(self) -> np.dtype:
        return self.weights["embedding"].dtype

    def astype(self, dtype: np.dtype) -> Self:
        """Quantised matrices stay as they are."""
        weights = {
            name: weight
            if leaves.keeps_its_type(name, self.weights, dtype)
            else weight.astype(dtype, name)
            for name, weight in self.weights.items()
        }
        return dataclasses.replace(self, weights=weights)

    def quantized(self, quantize: Quantize | None) -> Self:
        """Weights are rounded only once. "fp8" and "w8a8" have the same weights."""
        if quantize is None:
            return self
        stored = rounding.kind(self.weights, self.round_activations)
        if stored and (stored == "int4") != (quantize == "int4"):
            in_mxfp4 = any(matrix.is_mxfp4 for matrix in leaves.matrices(self.weights).values())
            name = "MXFP4" if in_mxfp4 else stored
            raise ValueError(
                f"the checkpoint is in {name} already, and "
                f"rounding it again to {quantize} would add the errors of both; leave out "
                "quantize, or start from a checkpoint in 16 bits"
            )
        by_group = (m.group_size for m in leaves.matrices(self.weights).values())
        if quantize == "w8a8" and any(by_group):
            raise ValueError(
                "w8a8 needs a scale for each output channel, and this checkpoint has one for each "
                "block or group; leave out quantize, or start from the original checkpoint"
            )
        weights = self.weights if stored else rounded(self.weights, quantize)
        rounds = self.round_activations if quantize == "int4" else quantize == "w8a8"
        return dataclasses.replace(self, weights=weights, round_activations=rounds)


def read(folder: Folder, check: Check = lambda *_: None) -> Checkpoint:
    """`check` sees the configuration, and how it is quantised, before any download."""
    converted = folder.has(MANIFEST)
    if not converted and not folder.has(HF_CONFIG):
        raise FileNotFoundError(
            f"{folder.label} has neither {HF_CONFIG} nor {MANIFEST}, so it is no checkpoint"
            f"{_other_format(folder)}"
        )
    if folder.has(ADAPTER):
        raise ValueError(
            f"{folder.label} holds a PEFT adapter ({ADAPTER}) beside its weights; move it to a "
            "folder of its own, and pass that as adapter= to apply it"
        )
    values = folder.json(MANIFEST if converted else HF_CONFIG)
    generation = _read_generation(folder, values)
    read_model = _read_converted if converted else _read_hf
    config, weights, rounds, cache_scales = read_model(folder, values, check)
    files = _tokenizer_files(folder)
    tokenizer = _read_tokenizer(folder, files)
    end = tokenizer.eos_token_id if tokenizer else None
    if end is not None and end < config.vocab_size:
        generation = generation.with_end_tokens(end)
    return Checkpoint(config, weights, rounds, cache_scales, generation, tokenizer, files)


def _read_converted(folder: Folder, values: dict[str, Any], check: Check) -> _Model:
    with _blame(folder, MANIFEST):
        manifest = Manifest.from_dict(values)
    config = manifest.config
    check(config, manifest.quantize)
    weights = _read_tensors(folder, "weights", manifest.stored_types)
    tensor_files.check_shapes(weights, weight_shapes(config) | manifest.quantized, folder.label)
    check_weights(weights, config, folder.label)
    return config, weights, manifest.round_activations, manifest.kv_scales


def _read_hf(folder: Folder, values: dict[str, Any], check: Check) -> _Model:
    with _blame(folder, HF_CONFIG):
        config, stored_as = hf_config.from_hf(values), schemes.from_hf(values)
    check(config, stored_as.kind if stored_as else None)
    types, label = tensor_files.QUANTIZED_TYPES if stored_as else tensor_files.TYPES, folder.label
    tensors = hf_weights.under_usual_names(_read_tensors(folder, "model", types), label)
    tensors = hf_weights.without_unread_keys(tensors, config)
    config = hf_config.tied_as_stored(config, values, has_head=hf_layout.HEAD in tensors)
    if values.get("num_nextn_predict_layers") or values.get("num_mtp_layers"):
        tensors = hf_weights.without_later_layers(tensors, config)
    tensors = fused_experts.unfused(tensors, config, label)
    tensors = stacked_experts.unstacked(tensors, config, label)
    tensors, cache_scales = kv_scales.split_off(tensors, config, label)
    rounds = False
    if stored_as:
        modules = hf_layout.linear_modules(config)
        tensors, rounds = unpack.unpacked(tensors, modules, stored_as, label)
        tensors = unpack.without_unused_zeros(tensors, hf_layout.shapes(config))
    weights = hf_weights.fuse(config, tensors, label)
    check_weights(weights, config, label)
    return config, weights, rounds, cache_scales


def _read_tensors(folder: Folder, stem: str, types: Mapping[str, Any]) -> dict[str, Tensor]:
    if not tensor_files.exist(folder, stem):
        raise FileNotFoundError(
            f"{folder.label} has no {stem}.safetensors, nor an index of shards"
            f"{_other_format(folder)}"
        )
    return tensor_files.read(folder, stem, hf_weights.ignored, types)


def check_weights(weights: Mapping[str, Tensor], config: Config, label: str) -> None:
    matrices = {n: m for n, m in leaves.matrices(weights).items() if leaves.is_matrix(n)}
    for name, matrix in matrices.items():
        check_quantized(matrix, f"{name} in {label}")
    plain = {name: x for name, x in weights.items() if leaves.matrix_of(name) not in matrices}
    tensor_files.check_shapes(plain | matrices, weight_shapes(config), label)  # type: ignore[arg-type]
    for name, weight in plain.items():
        tensor_files.check_tensor(name, weight, weight.shape, dtypes.FLOATS, label)


def write(
    checkpoint: Checkpoint, folder: Path, format: str, advance: Callable[[float], None]
) -> None:
    config, generation = checkpoint.config, checkpoint.generation_config.as_dict()
    quantization = checkpoint.round_activations, checkpoint.kv_scales
    manifest = Manifest.of(config, checkpoint.weights, *quantization)
    if format == "hf":
        values = hf_config.to_hf(config) | {name: generation.get(name) for name in SPECIAL_IDS}
        config = dataclasses.replace(config, model_type=str(values["model_type"]))
        tensors = hf_weights.split(config, checkpoint.weights)
        tensors, in_mxfp4 = stacked_experts.stacked(tensors, config)
        if in_mxfp4 and manifest.kv_scales:
            raise ValueError("an MXFP4 checkpoint cannot hold kv_scales; use format='jaxllm'")
        if in_mxfp4:
            values["quantization_config"] = export.MXFP4
        elif manifest.quantize or manifest.kv_scales:
            modules = hf_layout.linear_modules(config)
            tensors, values["quantization_config"] = export.exported(
                tensors, modules, *quantization
            )
            tensors |= kv_scales.as_tensors(manifest.kv_scales or (), config)
        _write_json(folder / HF_CONFIG, values | {"torch_dtype": checkpoint.dtype.name})
        tensor_files.write(folder, "model", tensors, advance)
    else:
        _write_json(folder / MANIFEST, manifest.as_dict())
        tensor_files.write(folder, "weights", checkpoint.weights, advance)
    _write_json(folder / GENERATION, generation)
    for name, content in checkpoint.tokenizer_files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _read_generation(folder: Folder, config_values: dict[str, Any]) -> GenerationConfig:
    """As in transformers, the settings in config.json count only where they are the only ones.
    The end tokens of both files count."""
    values = old = settings_in(config_values)
    if folder.has(GENERATION):
        values = folder.json(GENERATION)
        if unused := [n for n, v in old.items() if n not in values and not does_nothing(n, v)]:
            warnings.warn(
                f"{HF_CONFIG} of {folder.label} sets {', '.join(unused)}, which is not applied, "
                f"because {GENERATION} holds the generation settings.",
                stacklevel=4,
            )
    with _blame(folder, HF_CONFIG):
        levels = hf_config.text_config(config_values), config_values
    ids = {name: own[name] for own in levels for name in SPECIAL_IDS if own.get(name) is not None}
    with _blame(folder, f"{HF_CONFIG} or {GENERATION}"):
        if isinstance(values.get("do_sample"), str):
            raise ValueError("do_sample must be true or false, without quotes")
        return GenerationConfig.from_dict(ids | values).with_end_tokens(*end_tokens(ids))


def _tokenizer_files(folder: Folder) -> dict[str, bytes]:
    """Beside a tokenizer.json, the older forms of the vocabulary are read only to be saved again.
    transformers does not download them, so a cache that lacks them is complete."""
    files = {}
    for name in tokenizer_files.files_among(folder.names()):
        optional = name in tokenizer_files.OLDER_FORMS and folder.has("tokenizer.json")
        with contextlib.suppress(OSError) if optional else contextlib.nullcontext():
            files[name] = folder.path(name).read_bytes()
    return files


def _read_tokenizer(folder: Folder, files: dict[str, bytes]) -> Tokenizer | None:
    try:
        return Tokenizer(files) if tokenizer_files.readable(files) else None
    except ValueError as error:
        raise ValueError(f"in {folder.label}, {error}; {folder.remedy(*files)}") from None


def _other_format(folder: Folder) -> str:
    for name in folder.names():
        inside = name.rpartition("/")[0]
        if (
            inside
            and name.endswith(".safetensors")
            and any(folder.has(f"{inside}/{c}") for c in CONFIGS)
        ):
            return f". It has {name}; for that model pass subfolder={inside!r}"
    if folder.has(ADAPTER):
        return ". It holds an adapter; load its base model, with adapter= (--adapter) for this one"
    for name in folder.names():
        if name.endswith((".bin", ".pt", ".pth")):
            return (
                f". {name} is a pickle, which can run code, so jaxllm never opens it; load the "
                "model in transformers and write it with save_pretrained"
            )
        if name.endswith(".gguf"):
            return f". {name} is GGUF, which jaxllm does not read; use the safetensors original"
    return ""


@contextlib.contextmanager
def _blame(folder: Folder, name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot use {name} of {folder.label}: {error}") from None


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
