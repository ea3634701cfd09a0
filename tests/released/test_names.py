"""The released names, arguments and fields. A later release may add to them, and nothing else."""

import ast
import functools
import inspect
import json
from inspect import Parameter
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxllm
import pallas_kernels

HERE = Path(__file__).parent
PACKAGES = {"jaxllm": jaxllm, "pallas_kernels": pallas_kernels}
SIGNATURES = {
    line.partition("(")[0]: line[line.index("(") :]
    for line in (HERE / "signatures.txt").read_text().splitlines()
    if line and not line.startswith("#")
}
FIELDS = json.loads((HERE / "fields.json").read_text())
OPTIONS = json.loads((HERE / "options.json").read_text())


def parsed(text):
    """The parameters of a signature that is written as in Python."""
    written = ast.parse(f"def function{text}: pass").body[0].args
    defaults = [None] * (len(written.args) - len(written.defaults)) + written.defaults
    kinds = [Parameter.POSITIONAL_OR_KEYWORD] * len(written.args)
    kinds += [Parameter.KEYWORD_ONLY] * len(written.kwonlyargs)
    found = [
        Parameter(item.arg, kind, default=ast.literal_eval(default) if default else Parameter.empty)
        for item, kind, default in zip(
            written.args + written.kwonlyargs, kinds, defaults + written.kw_defaults, strict=True
        )
    ]
    return found + ([Parameter(written.kwarg.arg, Parameter.VAR_KEYWORD)] if written.kwarg else [])


def breaks(released, present):
    """Says how a call that suited the released parameters could go wrong with the present ones."""
    found, by_name = [], {new.name: new for new in present}
    for index, old in enumerate(released):
        new = by_name.pop(old.name, None)
        if old.kind is Parameter.VAR_KEYWORD:
            if not any(other.kind is old.kind for other in present):
                found.append(f"**{old.name} is gone")
        elif new is None:
            found.append(f"{old.name} is gone")
        elif new.kind is not old.kind:
            found.append(f"{old.name} has become {new.kind.description}")
        elif old.kind is Parameter.POSITIONAL_OR_KEYWORD and present[index] is not new:
            found.append(f"{old.name} has moved")
        elif old.default is ... and new.default is not Parameter.empty:
            continue
        elif old.default is not Parameter.empty and repr(new.default) != repr(old.default):
            found.append(f"{old.name} has another default")
    for new in by_name.values():
        gathers = new.kind in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
        if new.default is Parameter.empty and not gathers:
            found.append(f"{new.name} is new and required")
    return found


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        ("(a, b=1, *, c=None, **options)", []),
        ("(a, b=1, d=2, *, e=3, c=None, **rest)", []),
        ("(a, b=1, **options)", ["c is gone"]),
        ("(a, b=1, *, c=None)", ["**options is gone"]),
        ("(a, d=2, b=1, *, c=None, **options)", ["b has moved"]),
        ("(a, *, b=1, c=None, **options)", ["b has become keyword-only"]),
        ("(a, b=2, *, c=None, **options)", ["b has another default"]),
        ("(a, b, *, c=None, **options)", ["b has another default"]),
        ("(a, b=1, *, c=None, d, **options)", ["d is new and required"]),
    ],
)
def test_the_comparison_allows_additions_alone(present, expected):
    assert breaks(parsed("(a, b=1, *, c=None, **options)"), parsed(present)) == expected


@pytest.mark.parametrize("package", PACKAGES)
def test_every_name_is_still_exported(package):
    paths = [name.split(".") for name in SIGNATURES]
    released = {path[1] for path in paths if path[0] == package}
    assert released and released <= set(PACKAGES[package].__all__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(params, name):
    root, *path = name.split(".")
    function = functools.reduce(getattr, path, (PACKAGES | {"params": params})[root])
    present = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    assert breaks(parsed(SIGNATURES[name]), present) == []


def cache_of(params):
    policy = jaxllm.RocketKV(prompt_budget=None)
    return jax.eval_shape(lambda: jaxllm.KVCache.create(params, 1, 64, sparse=policy))


def blank(name):
    """An instance with None for every argument of the released constructor."""
    arguments = dict.fromkeys(p.name for p in parsed(SIGNATURES[f"jaxllm.{name}"]))
    return getattr(jaxllm, name)(**arguments)


INSTANCES = {
    "CachedPrompt": lambda params: blank("CachedPrompt").replace(keys=jnp.zeros((4, 8))),
    "Completion": lambda params: blank("Completion"),
    "Config": lambda params: params.config,
    "DraftModel": jaxllm.DraftModel,
    "Engine": lambda params: jaxllm.Engine(params, num_pages=2),
    "Engine.stats": lambda params: jaxllm.Engine(params, num_pages=2).stats,
    "KVCache": cache_of,
    "KVCache.pools[0]": lambda params: jaxllm.KVCache.create(params, 1, 64).pools[0],
    "Params": lambda params: params,
    "Rollout": lambda params: blank("Rollout"),
    "SparsePolicy": lambda params: jaxllm.SparsePolicy(topk=4),
    "Update": lambda params: blank("Update"),
}


@pytest.mark.parametrize("name", FIELDS)
def test_fields(params, name):
    instance = INSTANCES[name](params) if name in INSTANCES else getattr(jaxllm, name)()
    assert [field for field in FIELDS[name] if not hasattr(instance, field)] == []


@pytest.mark.parametrize("name", ["llama-3.1-8b", "llama-3.1-70b", "llama-3.2-1b"])
def test_named_shapes(name):
    assert isinstance(jaxllm.Config.named(name), jaxllm.Config)


@pytest.mark.parametrize("options", OPTIONS["engine"], ids=json.dumps)
def test_engine_options(params, options):
    """Nothing compiles, since no prompt runs."""
    options = {"max_batch_size": 2} | options
    assert not jaxllm.Engine(params, **options).busy
    assert jaxllm.generate(params, [], **options) == []


@pytest.mark.parametrize("options", OPTIONS["sampling"], ids=json.dumps)
def test_sampling_options(params, options):
    engine = jaxllm.Engine(params, num_pages=2)
    assert jaxllm.generate(params, [], **options) == engine.generate([], **options) == []
    assert engine.cancel(engine.add("a", **options))
    assert engine.cancel(engine.add("a", sampling=jaxllm.Sampling(**options)))


def test_an_unknown_option_is_refused(params):
    engine = jaxllm.Engine(params, num_pages=2)
    for call in (
        functools.partial(jaxllm.Engine, params),
        functools.partial(jaxllm.generate, params, []),
        functools.partial(jaxllm.stream, params, "a"),
        functools.partial(engine.generate, ["a"]),
        functools.partial(engine.stream, "a"),
        functools.partial(engine.add, "a"),
    ):
        with pytest.raises(TypeError, match="no_such_option"):
            call(no_such_option=1)


def attend(op, **options):
    """Traces an attention op on one sequence of one token."""
    q, pages, latent = jnp.ones((1, 2, 64)), jnp.ones((1, 2, 16, 64)), jnp.ones((1, 16, 576))
    table, lengths, starts = jnp.zeros((1, 1), int), jnp.ones(1, int), jnp.arange(2)
    arguments = {
        "paged_decode": (q[None], pages, pages, table, lengths),
        "paged_prefill": (q, pages, pages, table, lengths, starts),
        "paged_attention": (q, pages, pages, table, lengths, starts),
        "ragged_attention": (q, q, q, starts, starts),
        "mla_decode": (jnp.ones((1, 1, 2, 576)), latent, table, lengths),
    }[op]
    return jax.eval_shape(lambda: getattr(pallas_kernels, op)(*arguments, scale=1.0, **options))


@pytest.mark.parametrize(
    "op", ["paged_decode", "paged_prefill", "paged_attention", "ragged_attention", "mla_decode"]
)
def test_attention_options(op):
    results = jax.tree.leaves(attend(op, **OPTIONS["attention"], sinks=jnp.zeros(2)))
    assert [result.dtype.name for result in results[:3]] == ["uint8", "float8_e4m3fn", "float32"]
