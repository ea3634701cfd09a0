"""Sparse policies as the command line spells them."""

import contextlib
import dataclasses
import runpy
from pathlib import Path
from typing import Any

from jaxllm import arguments
from jaxllm.prompt_files.fields import unique
from jaxllm.sparse.baselines import TOVA, KeyNorm, RandomEviction, StreamingLLM
from jaxllm.sparse.observed import H2O, KVzip
from jaxllm.sparse.policy import Policy, check_policy
from jaxllm.sparse.reconstruction import Reconstruction
from jaxllm.sparse.rocketkv import RocketKV
from jaxllm.sparse.snapkv import RKV, PyramidKV, SnapKV

POLICIES: dict[str, Any] = {
    "dense": None,
    "rocketkv": RocketKV,
    "snapkv": SnapKV,
    "streamingllm": StreamingLLM,
    "random": RandomEviction,
    "keynorm": KeyNorm,
    "tova": TOVA,
    "pyramidkv": PyramidKV,
    "rkv": RKV,
    "h2o": H2O,
    "kvzip": KVzip,
}
# Settings that an earlier version lacked. At these values they stay out of a batch job's digests.
NEWER_DEFAULTS = {"pooling": "max", "adaptive_heads": False} | dict.fromkeys(
    ("evict_every", "score_hidden", "accumulate", "reconstruction")
)
HELP = f"{', '.join(POLICIES)}, as in rocketkv:prompt_budget=256,topk=16; or FILE.py:NAME."


def parse_policy(text: str) -> Policy | None:
    file, _, variable = text.rpartition(":")
    if file.endswith(".py"):
        return _from_file(Path(file), variable)
    name, _, listed = text.partition(":")
    kind = POLICIES[arguments.choice("a policy", name.strip().lower(), POLICIES)]
    settings = unique(map(_setting, filter(str.strip, listed.split(","))))
    if kind is None:
        if settings:
            raise ValueError(f"dense takes no settings, but {text!r} has some")
        return None
    arguments.known(f"{name} setting", settings, [f.name for f in dataclasses.fields(kind)])
    return kind(**settings)


def describe(policy: Policy) -> dict[str, Any]:
    """Alike in every process, which a function's `repr` is not."""
    fields = {name: getattr(value, "__name__", value) for name, value in vars(policy).items()}
    plain = {
        name: value if isinstance(value, int | float | str | None) else _described(value)
        for name, value in fields.items()
        if name not in NEWER_DEFAULTS or value != NEWER_DEFAULTS[name]
    }
    return {type(policy).__name__: plain}


def _described(value: Any) -> Any:
    if isinstance(value, Reconstruction):
        return vars(value)
    is_budgets = isinstance(value, tuple) and all(isinstance(item, int) for item in value)
    return value if is_budgets else type(value).__name__


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip().lower() for part in text.partition("="))
    if not equals:
        raise ValueError(f"a policy's setting is NAME=VALUE, not {text!r}")
    values = tuple(map(_value, value.split("/")))  # a budget for each layer is 512/256/128
    return name.replace("-", "_"), values if values[1:] else values[0]


def _value(text: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return {"none": None, "true": True, "false": False}.get(text, text)


def _from_file(path: Path, variable: str) -> Policy | None:
    if not path.is_file():
        raise FileNotFoundError(f"there is no policy file {path}")
    if (policy := runpy.run_path(str(path)).get(variable)) is None:
        raise ValueError(f"{path} defines no policy named {variable!r}")
    return check_policy(policy)
