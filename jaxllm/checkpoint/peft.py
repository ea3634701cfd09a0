"""LoRA adapters in PEFT's folder format."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np

from jaxllm import arguments
from jaxllm.checkpoint import atomic, hf_weights, tensor_files
from jaxllm.checkpoint.folder import ADAPTER
from jaxllm.checkpoint.source import Source, open_folder
from jaxllm.config.model import Config
from jaxllm.models.adapter import Adapter, check_fits

STEM, PREFIX = "adapter_model", "base_model.model."
TENSOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
# PEFT keeps gaining variants, so a setting that is on must be one of these two kinds.
APPLIED = ("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora")
WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version"),
    # The tensors show which modules have matrices.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These are for training.
    *("inference_mode", "lora_dropout", "runtime_config", "merge_weights"),
    # These count only along with something that is checked.
    *("megatron_core", "qalora_group_size", "ensure_weight_tying", "loftq_config"),
    *("eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
# The initialisations that leave the base model's weights alone.
INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
VARIANTS = {  # only to word the refusal
    "use_dora": "DoRA",
    "bias": "trained biases",
    "lora_bias": "a bias in lora_B",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained embeddings",
    "target_parameters": "LoRA on raw parameters",
}


def read(config: Config, source: Source, revision: str | None, subfolder: str | None) -> Adapter:
    folder = open_folder(source, revision, subfolder, None)
    if not folder.has(ADAPTER) or not tensor_files.exist(folder, STEM):
        raise FileNotFoundError(
            f"{folder.label} is no adapter: that needs {ADAPTER} and {STEM}.safetensors. jaxllm "
            "never opens a pickle, so save one of those again with PEFT"
        )
    settings = folder.json(ADAPTER)
    _check_settings(settings, folder.label)
    stored = tensor_files.read(folder, STEM, hf_weights.ignored)
    tensors = {name.removeprefix(PREFIX): tensor for name, tensor in stored.items()}
    weights: dict[str, dict[str, Any]] = {}
    tensors = hf_weights.under_usual_names(tensors, folder.label)
    for name, tensor in hf_weights.without_unread_keys(tensors, config).items():
        if not (match := TENSOR.fullmatch(name)) or len(tensor.shape) != 2:
            raise ValueError(f"{folder.label} has {name}, which is no LoRA matrix of a layer")
        weights.setdefault(match[1], {})[match[2].lower()] = jnp.asarray(tensor.read(), "float32")
    if not weights:
        raise ValueError(f"{STEM}.safetensors in {folder.label} has no matrix of the text model")
    for module, pair in weights.items():
        rank = arguments.integer("r", _setting(settings, "r", "rank_pattern", module))
        if len(pair) != 2 or len(pair["a"]) != rank:
            raise ValueError(
                f"{module} in {folder.label} needs a lora_A and a lora_B of rank {rank}"
            )
    alphas = {m: _setting(settings, "lora_alpha", "alpha_pattern", m) for m in sorted(weights)}
    adapter = Adapter(
        weights,
        tuple((module, arguments.number("lora_alpha", x)) for module, x in alphas.items()),
        arguments.flag("use_rslora", settings.get("use_rslora", False)),
    )
    check_fits(adapter, config)
    return adapter


def write(adapter: Adapter, folder: Source, overwrite: bool) -> None:
    ranks = {module: len(pair["a"]) for module, pair in adapter.weights.items()}
    settings: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
    settings |= {"target_modules": sorted(ranks), "use_rslora": adapter.rslora}
    for name, pattern, values in (
        ("r", "rank_pattern", ranks),
        ("lora_alpha", "alpha_pattern", dict(adapter.alphas)),
    ):
        settings[name] = usual = Counter(values.values()).most_common(1)[0][0]
        settings[pattern] = {module: value for module, value in values.items() if value != usual}
    tensors = {
        f"{PREFIX}{module}.lora_{letter.upper()}.weight": tensor_files.Tensor.of(np.asarray(matrix))
        for module, pair in adapter.weights.items()
        for letter, matrix in pair.items()
    }
    size = sum(tensor.nbytes for tensor in tensors.values())
    with atomic.staged(folder, overwrite, size, adapter=True) as staging:
        (staging / ADAPTER).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        tensor_files.write(staging, STEM, tensors, lambda _: None, shard_bytes=2**62)


def _check_settings(settings: Mapping[str, Any], label: str) -> None:
    def refuse(what: str) -> NoReturn:
        raise ValueError(
            f"{label} uses {what}, and jaxllm applies plain LoRA only; merge the adapter into "
            "its model with PEFT, and load the result"
        )

    rest = dict(settings)
    if (kind := rest.pop("peft_type", None)) != "LORA":
        refuse(f"the peft_type {arguments.brief(kind)}")
    start = rest.pop("init_lora_weights", True)
    if (start.lower() if isinstance(start, str) else start) not in INITIALISATIONS:
        refuse(f"init_lora_weights={arguments.brief(start)}, which may change the base model")
    for name, value in rest.items():
        if name not in (*APPLIED, *WITHOUT_EFFECT) and value and value != "none":
            refuse(f"{VARIANTS.get(name, 'a setting that is not supported')} ({name})")


def _setting(settings: Mapping[str, Any], name: str, patterns: str, module: str) -> Any:
    """As in PEFT, the first pattern that matches the end of the module's name counts."""
    names = hf_weights.spellings(module)
    try:
        for pattern, value in dict(settings.get(patterns) or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", own) for own in names):
                return value
    except (TypeError, ValueError, re.error) as error:
        raise ValueError(f"{patterns} in {ADAPTER} must map patterns to numbers: {error}") from None
    return settings.get(name, 8)
