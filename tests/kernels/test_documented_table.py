"""The manual's table of ops, options and backends says what the code does."""

import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels
from pallas_kernels import backends
from pallas_kernels.attention import dispatch

PAGE = (Path(__file__).parents[2] / "docs" / "attention.md").read_text()
HEADER, _, *LINES = [
    [cell.strip(" `") for cell in line.strip("|").split("|")]
    for line in PAGE.split("## What each backend serves")[1].split("\n## ")[0].splitlines()
    if line.startswith("|")
]
E4M3 = "float8_e4m3fn"
ROWS = {
    "none": {},
    "traced scales": {"scale": jnp.float32(1), "out_scale": jnp.float32(2)},
    "causal=False": {"causal": False},
    "window_left": {"window_left": 3},
    "mask": {"mask": jnp.ones((2, 2, 2), bool)},
    "sinks": {"sinks": jnp.zeros(4)},
    "logits_soft_cap": {"logits_soft_cap": 50.0},
    "alibi_slopes": {"alibi_slopes": jnp.zeros(4)},
    "mask with slopes": {"mask": jnp.ones((2, 2, 2), bool), "alibi_slopes": jnp.zeros(4)},
    "score_mod": {"score_mod": lambda score, head, query, key: score - key},
    "return_lse": {"return_lse": True},
    'layout="NHD"': {"layout": "NHD"},
    "e4m3 output": {"out_dtype": E4M3},
    "NVFP4 output": {"out_dtype": "nvfp4"},
    "float32 output": {"out_dtype": "float32"},
    "fp8 queries": {"q_type": E4M3},
    "fp8 keys": {"k_type": E4M3},
    "float32": {"q_type": "float32", "k_type": "float32"},
    **{f"heads of {d}": {"d": d} for d in (32, 64, 80, 96, 256, 512)},
    "keys of 192, values of 128": {"d": 192, "value_d": 128},
    "pages of 5": {"page_size": 5},
}


def trace(op, q_type="bfloat16", k_type="bfloat16", d=None, value_d=None, **options):
    latent, shape = op == "mla_decode", jax.ShapeDtypeStruct
    d = d or (576 if latent else 128)
    q = shape((2, 2, 4, d) if op.endswith("decode") else (4, 4, d), q_type)
    starts, paged = shape((3,), "int32"), [shape((2, 3), "int32"), shape((2,), "int32")]
    if op == "ragged_attention":
        args = [*(shape((9, 2, size), k_type) for size in (d, value_d or d)), starts, starts]
    elif latent:
        args = [shape((3, options.pop("page_size", 16), d), k_type), *paged]
    else:
        axes = (2, options.pop("page_size", 16))[:: -1 if "layout" in options else 1]
        args = [*(shape((3, *axes, size), k_type) for size in (d, value_d or d)), *paged]
        args += [starts] * (op != "paged_decode")
    jax.eval_shape(
        functools.partial(getattr(pallas_kernels, op), **{"scale": 1} | options), q, *args
    )


@pytest.mark.parametrize("op", HEADER[1:])
def test_each_cell(op, monkeypatch):
    """It stops at the choice of a backend. The contract and lowering tests go on from there."""

    class Chosen(Exception):
        pass

    def choose(op, backend, unsupported, *arrays):
        raise Chosen(backends.choose_backend(backend, unsupported, traced=True))

    monkeypatch.setattr(dispatch, "implementation", choose)
    monkeypatch.setattr(backends, "has_triton", lambda: True)
    assert [line[0] for line in LINES] == list(ROWS)
    for line, backend in itertools.product(LINES, ("mosaic", "triton", "xla")):
        served = backend[0].upper() in line[HEADER.index(op)]
        with pytest.raises(Chosen if served else (TypeError, ValueError)):
            trace(op, backend=backend, **ROWS[line[0]])
