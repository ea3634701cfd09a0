"""The options that the attention ops share: their checks, and what they do to the result."""

import dataclasses
import numbers
from typing import Any, Literal, Self, TypedDict

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import checks
from pallas_kernels.attention.operands import Attended, AttentionConfig
from pallas_kernels.attention.score_mod import ScoreMod, TracedScoreMod
from pallas_kernels.backends import Backend
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.quantize import check_nvfp4, quantize_nvfp4, saturate

NVFP4 = "nvfp4"
OUT_TYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn", NVFP4)


class Options(TypedDict, total=False):
    """docs/attention.md gives their meaning."""

    out_scale: float | Float[Array, ""]
    causal: bool
    window_left: int
    logits_soft_cap: float | None
    sinks: Float[Array, " q_heads"] | None
    alibi_slopes: Float[Array, " q_heads"] | None
    score_mod: ScoreMod | None
    return_lse: bool
    out_dtype: DTypeLike | Literal["nvfp4"] | None
    nvfp4_scale: float | Float[Array, ""] | None
    nvfp4_start_row: int | None
    backend: Backend


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """One call's options, checked. A backend follows `config`, and `result` does the rest."""

    config: AttentionConfig
    backend: Backend = dataclasses.field(metadata={"static": True})
    # The output's type, if a kernel cannot write it.
    quantized: str | None = dataclasses.field(metadata={"static": True})
    start_row: int | None = dataclasses.field(metadata={"static": True})
    has_own_score_mod: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def checked(
        cls, q: Float[Array, "... q_heads d"], value_size: int, scale: Any, options: Options
    ) -> Self:
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"unknown option {unknown[0]!r}; every attention op takes {known}")
        causal = checks.flag("causal", options.get("causal", True))
        window_left = checks.window(options.get("window_left", -1), causal)
        sinks, slopes = (_per_head(name, options, q) for name in ("sinks", "alibi_slopes"))
        scales = [
            checks.factor("scale", q.shape[-1] ** -0.5 if scale is None else scale),
            checks.factor("out_scale", options.get("out_scale", 1.0), positive=False),
        ]

        out_type, start_row = _out_type(options.get("out_dtype"), q), options.get("nvfp4_start_row")
        if out_type == NVFP4:
            check_nvfp4(jax.ShapeDtypeStruct((1, q.shape[-2], value_size), jnp.float32), start_row)
            if (global_scale := options.get("nvfp4_scale")) is not None:
                scales[1] *= checks.factor("nvfp4_scale", global_scale)
        elif start_row is not None or options.get("nvfp4_scale") is not None:
            raise ValueError("nvfp4_scale and nvfp4_start_row need out_dtype='nvfp4'")
        quantized = out_type if out_type in (NVFP4, "float8_e4m3fn") else None
        if quantized:  # once scaled, all that these can hold lies within float16's range
            out_type = "float32" if q.dtype == jnp.float32 else "float16"

        cap, own = _soft_cap(options.get("logits_soft_cap")), options.get("score_mod")
        fixed = all(isinstance(scale, numbers.Real) for scale in scales)
        config = AttentionConfig(
            out_dtype=jnp.dtype(out_type),
            fixed_scales=(scales[0], scales[1]) if fixed else (1.0, 1.0),
            causal=causal,
            window_left=window_left,
            logits_soft_cap=cap,
            return_lse=checks.flag("return_lse", options.get("return_lse", False)),
            batch_invariant=batch_invariant.value,
            traced_scales=None if fixed else _traced(*scales),
            sinks=sinks,
            alibi_slopes=slopes,
            score_mod=TracedScoreMod.of(cap, slopes, own),
        )
        return cls(config, options.get("backend", "auto"), quantized, start_row, own is not None)

    def no_keys(self, rows: tuple[int, ...], value_size: int) -> Attended:
        sinks = -jnp.inf if self.config.sinks is None else self.config.sinks
        return jnp.zeros((*rows, value_size), self.config.out_dtype), jnp.full(
            rows, sinks, jnp.float32
        )

    def result(self, attended: Attended) -> Any:
        out: Any = attended[0]
        if self.quantized == NVFP4:
            out = quantize_nvfp4(out, start_row=self.start_row)
        elif self.quantized:
            out = saturate(out, self.quantized)
        return (out, attended[1]) if self.config.return_lse else out


def _soft_cap(cap: Any) -> float | None:
    if cap is not None and not isinstance(cap, numbers.Real):
        raise TypeError(f"logits_soft_cap must be a Python number or None, not {cap!r}")
    return None if cap is None else float(checks.factor("logits_soft_cap", cap))


def _per_head(name: str, options: Any, q: Float[Array, "... q_heads d"]) -> Array | None:
    if (values := options.get(name)) is None:
        return None
    checks.check_per_head(name, values, q.shape[-2])
    return jnp.asarray(values, jnp.float32)


def _out_type(asked: Any, q: Float[Array, "..."]) -> str:
    if asked is None:
        return "bfloat16" if q.dtype in checks.FP8 else q.dtype.name
    try:
        name = asked if isinstance(asked, str) else jnp.dtype(asked).name
    except TypeError:
        name = repr(asked)
    if name not in OUT_TYPES:
        raise ValueError(f"out_dtype must be one of {', '.join(OUT_TYPES)}, not {name}")
    return name


def _traced(scale: Any, out_scale: Any) -> Float[Array, " 2"]:
    """A scale that is not positive cannot be refused here, so it gives NaN on every backend."""
    return jnp.array([scale, jnp.where(scale > 0, out_scale, jnp.nan)], jnp.float32)
