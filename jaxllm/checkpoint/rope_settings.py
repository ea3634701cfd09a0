"""No RoPE setting of config.json is dropped: jaxllm applies it, or the family reads it."""

import re
from collections.abc import Set
from typing import Any

from jaxllm.config import rope_scaling
from jaxllm.models.families import BUILT_IN
from jaxllm.models.families.family import FULL, SLIDING, Family, Values, read_rope

ABOUT_ROPE = re.compile(r"(^|_)(m?rope|rotary)(_|$)")
USUAL = ("rope_theta", "rope_scaling", "rope_parameters", "rope_interleaved")
PARTIAL = "partial_rotary_factor"


class Watched(dict[str, Any]):
    """Adds each name that is looked up, at any depth, to `names`."""

    def __init__(self, values: Values, names: set[str]) -> None:
        super().__init__(
            {name: Watched(x, names) if isinstance(x, dict) else x for name, x in values.items()}
        )
        self._names = names

    def __getitem__(self, name: str) -> Any:
        self._names.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._names.add(name)
        return super().get(name, default)


def read(values: Values, family: Family, read_by_family: Set[str]) -> dict[str, Any]:
    """The fields of `Config`, without the settings that the family answers for."""
    fields = read_rope(values)
    unread = [PARTIAL] if fields.pop(PARTIAL) != 1 else []
    by_layer_type = values.get("rope_parameters") or {}
    if by_layer_type.get(SLIDING) not in (None, by_layer_type.get(FULL)):
        unread.append(SLIDING)
    if family not in BUILT_IN:  # those are tested against transformers, which reads no others
        named = (name for name, x in values.items() if ABOUT_ROPE.search(name) and x is not None)
        unread += [name for name in named if name not in (*USUAL, PARTIAL)]
    if unread := [name for name in unread if name not in read_by_family]:
        raise ValueError(
            f"it has RoPE settings for {', '.join(unread)}, which the family "
            f"{family.model_type!r} does not read; docs/models.md shows how a family reads one"
        )
    # `Config` refuses the unknown ones that remain.
    for name in read_by_family - rope_scaling.KNOWN:
        fields["rope_scaling"].pop(name, None)
    return fields
