"""LoRA: make, save, load and merge an adapter. `params.with_adapter` applies one."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxllm import arguments, inputs
from jaxllm.checkpoint import peft
from jaxllm.checkpoint.source import Source
from jaxllm.models.adapter import Adapter, targetable, without_adapter
from jaxllm.models.params import Params, check_params
from jaxllm.models.sharding import specs, tensor_parallel
from jaxllm.models.weight_layout import flatten, nest
from jaxllm.quant import leaves
from pallas_kernels.promotion import standard_promotion

__all__ = ["Adapter", "init", "load", "merge", "save"]


@standard_promotion()
def init(
    params: Params,
    key: PRNGKeyArray,
    *,
    rank: int | Mapping[str, int] = 16,
    alpha: float = 32,
    targets: Sequence[str] | None = None,
    rslora: bool = False,
) -> Adapter:
    """A float32 adapter that changes nothing yet: as in PEFT, `a` is uniform and `b` is zero.

    Args:
        rank: One for all targets, or a dict with that of each.
        targets: Ends of modules' names in transformers, such as `"q_proj"` or
            `"layers.3.mlp.down_proj"`. By default, the keys of `rank`, or else all matrices.
    """
    check_params(params)
    alpha, key = arguments.number("alpha", alpha), inputs.random_key(key)
    modules = targetable(params.config)
    kinds = sorted({module.rpartition(".")[2] for module in modules})
    if targets is None:
        targets = list(rank) if isinstance(rank, Mapping) else kinds
    if isinstance(targets, str) or not targets:
        raise ValueError(f"targets must list some of {kinds}, not {arguments.brief(targets)}")
    weights: dict[str, dict[str, jax.Array]] = {}
    for target in targets:
        own = arguments.integer(
            f"the rank of {target}", rank.get(target) if isinstance(rank, Mapping) else rank
        )
        named = [(i, m) for i, m in enumerate(modules) if f".{m}".endswith(f".{target}")]
        if not named:
            raise ValueError(f"the model's layers have no {target!r}; their matrices are {kinds}")
        for index, module in named:
            outputs, width = modules[module][1].shape
            a = jax.random.uniform(jax.random.fold_in(key, index), (own, width), "float32", -1, 1)
            pair = {"a": a * width**-0.5, "b": jnp.zeros((outputs, own), jnp.float32)}
            weights.setdefault(module, pair)  # as in PEFT, the first match counts
    alphas = tuple((module, alpha) for module in sorted(weights))
    return Adapter(weights, alphas, arguments.flag("rslora", rslora))


def load(
    params: Params, source: Source, *, revision: str | None = None, subfolder: str | None = None
) -> Adapter:
    """Reads a PEFT folder or Hub id in float32, and checks that it fits the model."""
    check_params(params)
    return peft.read(params.config, source, revision, subfolder)


def save(adapter: Adapter, folder: Source, *, overwrite: bool = False) -> None:
    """Writes a folder that PEFT loads. It appears whole or not at all."""
    if not isinstance(adapter, Adapter):
        raise arguments.WrongType(f"adapter must be an Adapter, not a {type(adapter).__name__}")
    peft.write(adapter, folder, overwrite)


@standard_promotion()
def merge(params: Params) -> Params:
    """The model with its adapter added into its matrices, which then runs at full speed."""
    check_params(params)
    flat = flatten(params.weights)
    merged = without_adapter(flat)
    if len(merged) == len(flat):
        raise ValueError("params has no adapter to merge; pass params.with_adapter(adapter)")
    for name in [name for name in merged if name + leaves.LORA_A in flat]:
        if leaves.is_quantized(name, flat):
            raise ValueError(
                f"{name} is quantised, and rounding it again would lose most of the adapter; run "
                "it unmerged, or merge into the 16-bit model, save that, and quantise the result"
            )
        a, b = (flat[name + suffix].astype(jnp.float32) for suffix in leaves.LORA)
        total = flat[name].astype(jnp.float32) + jnp.matmul(b, a, precision="highest")
        merged[name] = total.astype(flat[name].dtype)
    params = dataclasses.replace(params, weights=nest(merged))
    return tensor_parallel(params).place(params, specs(params))
