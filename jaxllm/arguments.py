"""Checks of the plain values that users pass, with messages that name them."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Sequence

# What other engines call our options.
ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_num_seqs": "max_batch_size",
    "max_model_len": "max_seq_len",
    "max_num_batched_tokens": "max_num_tokens",
    "block_size": "page_size",
}


class WrongType(TypeError):
    """A caller's mistake, as opposed to the `TypeError` that a bug raises."""


def integer(name: str, value: object, least: int = 1, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise WrongType(f"{name} must be an integer, not {brief(value)}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most}, not {brief(value)}")
    return int(value)


def number(name: str, value: object, *, zero: bool = False, most: float = math.inf) -> float:
    """A finite number above 0 (or from 0, with `zero`), up to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise WrongType(f"{name} must be a number, not {brief(value)}")
    if not (value < 1e300 and 0 <= value <= most and (zero or value != 0)):  # type: ignore[operator]
        low, high = "at least 0" if zero else "above 0", f"at most {most:g}"
        raise ValueError(
            f"{name} must be {low} and {'finite' if most == math.inf else high}, not {brief(value)}"
        )
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise WrongType(f"{name} must be true or false, not {brief(value)}")
    return value


def pair(name: str, value: object, parts: str) -> tuple[object, object]:
    if not (isinstance(value, Sequence) and len(value) == 2):
        raise WrongType(f"{name} must be ({parts}), not {brief(value)}")
    return value[0], value[1]


def choice[T](name: str, value: T, choices: Collection[T]) -> T:
    if value not in list(choices):
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, not {brief(value)}"
        )
    return value


def known(kind: str, names: Iterable[str], allowed: Collection[str]) -> None:
    """Refuses the first name that is not allowed, and suggests what was meant."""
    for name in names:
        if name not in allowed:
            # However alike their names, a minimum is no slip for another setting, nor the reverse.
            alike = [other for other in allowed if (name[:3] == "min") == (other[:3] == "min")]
            close = difflib.get_close_matches(ALIASES.get(name, name[:80]), alike, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(allowed)}"
            raise WrongType(f"unknown {kind} {brief(name)}; {hint}")


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
