"""The settings of each kind of RoPE, checked and frozen."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from jaxllm import arguments

ORIGINAL = "original_max_position_embeddings"
# For each kind: the settings that it needs, and those that it may have.
KINDS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "proportional": ((), ("factor",)),
    "dynamic": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), (ORIGINAL,)),
    "yarn": (
        (),
        (
            "factor",
            ORIGINAL,
            "attention_factor",
            "mscale",
            "mscale_all_dim",
            "beta_fast",
            "beta_slow",
            "truncate",
        ),
    ),
    "longrope": (("short_factor", "long_factor"), ("factor", ORIGINAL, "attention_factor")),
}
# Published configs also have settings of another kind than their own, and two more for yarn.
# transformers' RoPE reads none of those.
KNOWN = {name for needed, optional in KINDS.values() for name in (*needed, *optional)}
KNOWN |= {"rope_type", "type", "finetuned", "attn_factor"}


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    rope_type: str = "default"
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()

    @staticmethod
    def parse(
        given: "RopeScaling | Mapping[str, Any] | None", max_positions: int, rotary_dim: int
    ) -> "RopeScaling":
        if isinstance(given, RopeScaling):
            given = given.as_dict()
        if not isinstance(given, Mapping | None):
            raise arguments.WrongType(
                f"rope_scaling must be a mapping, not {arguments.brief(given)}"
            )
        values = {name: value for name, value in (given or {}).items() if value is not None}
        kind = values.get("rope_type", values.get("type", "default"))
        needed, optional = KINDS[arguments.choice("rope_type", kind, KINDS)]
        if unknown := sorted(values.keys() - KNOWN):
            raise ValueError(
                f"jaxllm does not know the RoPE settings {unknown}, and ignoring them could change "
                "the model. Remove those that have no effect, or have a jaxllm.Family read them"
            )
        if "attn_factor" in values:
            warnings.warn(
                "The RoPE setting 'attn_factor' is unknown to transformers, so jaxllm ignores it "
                "too. YaRN's gain is called attention_factor.",
                stacklevel=2,
            )
        if missing := [name for name in needed if name not in values]:
            raise ValueError(f"rope_type {kind!r} needs {' and '.join(missing)}")
        if kind == "default" and values.get("factor", 1) != 1 and "rope_type" not in values:
            raise ValueError("rope_scaling has a factor, but no rope_type that says what it scales")

        kept = {n: _check(n, values[n], rotary_dim) for n in (*needed, *optional) if n in values}
        if kind not in ("default", "linear", "proportional"):
            kept.setdefault(ORIGINAL, max_positions)
            kept.setdefault("factor", max_positions / kept[ORIGINAL])
        return RopeScaling(kind, **kept)

    def as_dict(self) -> dict[str, Any]:
        needed, optional = KINDS[self.rope_type]
        values = {name: getattr(self, name) for name in ("rope_type", *needed, *optional)}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def follows_length(self) -> bool:
        """Whether a token's angles depend on the length of its prompt."""
        return self.rope_type in ("dynamic", "longrope")

    def rotation(self, prompt_len: int) -> int:
        """Equal for two prompts exactly when their tokens rotate alike."""
        if not self.follows_length or prompt_len <= self.original_max_position_embeddings:
            return 0
        return prompt_len if self.rope_type == "dynamic" else 1


def _check(name: str, value: Any, rotary_dim: int) -> Any:
    if name == ORIGINAL:
        return arguments.integer(name, value)
    if name == "truncate":
        return arguments.flag(name, value)
    if name in ("short_factor", "long_factor"):
        if not isinstance(value, list | tuple) or len(value) != rotary_dim // 2:
            raise ValueError(f"{name} must list {rotary_dim // 2} numbers, one per rotating pair")
        return tuple(arguments.number(name, item) for item in value)
    return arguments.number(name, value, zero=name.startswith("mscale"))
