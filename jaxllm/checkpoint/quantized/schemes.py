"""What `quantization_config` says about a checkpoint's matrices, and what is refused."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

from jaxllm import arguments
from jaxllm.checkpoint import hf_weights
from jaxllm.checkpoint.tensor_files import Tensor
from jaxllm.quant.rounding import Quantize

REMEDY = (
    "jaxllm reads compressed-tensors (fp8, or int4 with 16-bit activations), fp8, MXFP4, and 4-bit "
    "GPTQ and AWQ. Use such a checkpoint, or the original one with quantize='int4' or 'w8a8'"
)
CT_FORMATS = {
    ("float", 8): ("float-quantized", "naive-quantized"),
    ("int", 4): ("pack-quantized",),
}


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How one matrix is stored.

    Attributes:
        layout: `gptq` is version 1 as GPTQModel writes it from 0.9 on, and `gptq_old` as others do.
        block: The rows and the columns that share a scale. `None` means all of them.
    """

    layout: Literal["fp8", "pack-quantized", "gptq_old", "gptq", "gptq_v2", "awq"]
    block: tuple[int | None, int | None]
    has_zeros: bool = False
    round_activations: bool = False


FP8_BY_TENSOR = Scheme("fp8", (None, None), round_activations=True)


@dataclasses.dataclass(frozen=True)
class Schemes:
    """The tensors decide which modules are quantised, so the config's `ignore` is not needed.

    Attributes:
        by_target: A target is a module's name, `re:` and a pattern for it, or `Linear` for any.
    """

    by_target: Mapping[str, Scheme]
    mxfp4: bool = False

    @property
    def kind(self) -> Quantize | None:
        """Enough to estimate the model's size."""
        layouts = {scheme.layout for scheme in self.by_target.values()}
        return "fp8" if layouts == {"fp8"} else "int4" if layouts or self.mxfp4 else None

    def of(self, module: str) -> Scheme | None:
        names = hf_weights.spellings(module)
        patterns = [t for t in self.by_target if t.startswith("re:")]
        patterns = [t for t in patterns if any(re.match(t[3:], name) for name in names)]
        found = (self.by_target.get(target) for target in (*names, *sorted(patterns), "Linear"))
        return next(filter(None, found), None)

    def given(self, tensors: Mapping[str, Tensor]) -> "Schemes":
        """fp8 that names no block size has one scale a matrix, or else transformers' default."""
        scales = (x for name, x in tensors.items() if name.endswith(".weight_scale_inv"))
        if self.of("Linear") == FP8_BY_TENSOR and any(math.prod(x.shape) > 1 for x in scales):
            return Schemes({"Linear": Scheme("fp8", (128, 128))})
        return self


def from_hf(file: Mapping[str, Any]) -> Schemes | None:
    """Takes all of config.json."""
    if file.get("quantization"):
        _refuse("MLX's quantisation")
    if not (settings := file.get("quantization_config") or file.get("compression_config")):
        return None
    settings = _object("quantization_config", settings)
    match settings.get("quant_method"):
        case "compressed-tensors":
            return Schemes(_compressed_tensors(settings))
        case "mxfp4":  # gpt-oss's experts, which their tensors' names give away
            return Schemes({}, mxfp4=True)
        case "fp8":
            return Schemes({"Linear": _fp8(settings)})
        case "gptq" | "awq":
            return Schemes({"Linear": _gptq_or_awq(settings)})
        case method:
            _refuse(f"the quant_method {arguments.brief(method)}")


def _fp8(settings: Mapping[str, Any]) -> Scheme:
    if settings.get("weight_scale_semantics"):
        _refuse("GPTQModel's fp8, whose scales divide (weight_scale_semantics),")
    if (block := settings.get("weight_block_size")) is None:
        return FP8_BY_TENSOR
    return Scheme("fp8", _block("weight_block_size", block))


def _gptq_or_awq(settings: Mapping[str, Any]) -> Scheme:
    method = settings["quant_method"]
    if (bits := settings.get("bits", 4)) != 4:
        _refuse(f"{method} with bits={arguments.brief(bits)}")
    if settings.get("rotation"):
        _refuse(f"{method} with a rotation")
    if rounding := settings.get("activation"):
        _refuse(f"{method} with rounded activations (activation={arguments.brief(rounding)})")
    if settings.get("adapter"):
        _refuse(f"{method} with an adapter that corrects it")
    if settings.get("is_marlin_format"):
        _refuse(f"{method} in the format 'marlin'")
    size = settings.get("group_size", 128)
    for override in _object("dynamic", settings.get("dynamic") or {}).values():
        own = _object("an entry of dynamic", override)
        if (own.get("bits", bits), own.get("group_size", size)) != (bits, size):
            _refuse(f"{method} with settings that differ between matrices (dynamic)")
    block = (1, None if size == -1 else arguments.integer("group_size", size))
    named = (settings.get(key) for key in ("checkpoint_format", "format", "version"))
    match method, str(next(filter(None, named), "default")).lower():
        case "gptq", "gptq" | "default":
            return Scheme("gptq" if _by_gptqmodel(settings) else "gptq_old", block, has_zeros=True)
        case "gptq", "gptq_v2":
            return Scheme("gptq_v2", block, has_zeros=True)
        case "awq", "gemm" | "default":
            return Scheme("awq", block, has_zeros=True)
        case _, other:
            _refuse(f"{method} in the format {other!r}")


def _by_gptqmodel(settings: Mapping[str, Any]) -> bool:
    writers = _object("meta", settings.get("meta") or {}).get("quantizer")
    version = re.search(r"gptqmodel:(\d+)\.(\d+)", str(writers).lower())
    return version is not None and (int(version[1]), int(version[2])) >= (0, 9)


def _compressed_tensors(settings: Mapping[str, Any]) -> dict[str, Scheme]:
    sparsity = _object("sparsity_config", settings.get("sparsity_config") or {})
    if sparsity.get("format", "dense") != "dense":
        _refuse(f"sparse storage ({sparsity['format']})")
    if settings.get("transform_config"):
        _refuse("a transform of the activations (transform_config)")
    if (cache := settings.get("kv_cache_scheme")) and _type(cache) != ("float", 8):
        _refuse("a KV cache in {}{}".format(*_type(cache)))
    schemes: dict[str, Scheme] = {}
    for name, group in _object("config_groups", settings.get("config_groups") or {}).items():
        if _object(name, group).get("weights"):  # a group without them is for attention's inputs
            targets = group.get("targets")
            if not isinstance(targets, list) or not all(isinstance(t, str) for t in targets):
                raise ValueError(f"the targets of {name} must be a list of strings")
            for pattern in (target[3:] for target in targets if target.startswith("re:")):
                try:
                    re.compile(pattern)
                except re.error as error:
                    raise ValueError(f"the target {pattern!r} of {name}: {error}") from None
            schemes |= dict.fromkeys(targets, _config_group(group, settings.get("format")))
    return schemes


def _config_group(group: Mapping[str, Any], default_format: object) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    stored = _type(weights)
    name, format = "{}{} weights".format(*stored), group.get("format") or default_format
    if format not in CT_FORMATS.get(stored, ()):
        _refuse(f"compressed-tensors with {name} in the format {arguments.brief(format)}")
    in_fp8, has_zeros = stored == ("float", 8), not weights.get("symmetric", True)
    if inputs and not (in_fp8 and _type(inputs) == stored):
        _refuse("compressed-tensors with {} and {}{} activations".format(name, *_type(inputs)))
    if in_fp8 and has_zeros:
        _refuse("fp8 with zero points")
    block: tuple[int | None, int | None]
    match weights.get("strategy"):
        case "channel":
            block = (1, None)
        case "group":
            block = (1, arguments.integer("group_size", weights.get("group_size")))
        case "tensor" if in_fp8:
            block = (None, None)
        case "block" if in_fp8:
            block = _block("block_structure", weights.get("block_structure"))
        case strategy:
            _refuse(f"compressed-tensors with {name} and the strategy {arguments.brief(strategy)}")
    return Scheme("fp8" if in_fp8 else "pack-quantized", block, has_zeros, bool(inputs))


def _type(settings: object) -> tuple[str, int]:
    settings = _object("a scheme", settings)
    bits = arguments.integer("num_bits", settings.get("num_bits", 8))
    return str(settings.get("type", "int")), bits


def _block(name: str, sizes: object) -> tuple[int, int]:
    if not isinstance(sizes, list) or len(sizes) != 2:
        raise ValueError(f"{name} must be a list of two sizes, not {arguments.brief(sizes)}")
    return arguments.integer(name, sizes[0]), arguments.integer(name, sizes[1])


def _object(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be an object, not {arguments.brief(value)}")
    return value


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"{what} is not supported. {REMEDY}")
