"""Bad arguments are refused, and no backend stands in for another silently."""

import functools
import types
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels import backends
from pallas_kernels.attention.support import paged_unsupported


def zeros(*shape, dtype=jnp.bfloat16):
    return np.zeros(shape, dtype)


GOOD = {
    "q": zeros(2, 1, 4, 64),
    "k_pages": zeros(3, 2, 16, 64),
    "v_pages": zeros(3, 2, 16, 64),
    "page_table": zeros(2, 3, dtype=np.int32),
    "kv_lens": zeros(2, dtype=np.int32),
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": zeros(2, 4, 64)}, r"q must be \[batch, q_len, q_heads, d\]"),
        ({"q": zeros(2, 1, 3, 64)}, "3 query heads are not a multiple of 2"),
        ({"q": zeros(2, 1, 4, 32)}, "head size 32"),
        ({"q": zeros(3, 1, 4, 64)}, "one length per row of q"),
        ({"q": zeros(2, 1, 4, 64, dtype=np.float32)}, "float32, bfloat16 and bfloat16"),
        ({"v_pages": zeros(4, 2, 16, 64)}, "that of k_pages"),
        ({"page_table": zeros(2, 3)}, "must hold integers"),
        ({"kv_lens": [1, 1]}, "must be an array"),
        ({"scale": -1.0}, "positive"),
        ({"window_left": 2.5}, "window_left must be a Python int"),
        ({"logits_soft_cap": "50"}, "logits_soft_cap must be a Python number"),
        ({"page_table": zeros(2, 0, dtype=np.int32)}, "must hold a page"),
        ({"out_dtype": 3}, "out_dtype must be one of"),
        ({"window_left": -2}, "-1 for no window"),
        ({"scale": np.ones(2)}, "scale must be one number"),
        ({"out_scale": "2"}, "out_scale must be a number"),
        ({"causal": False, "window_left": 3}, "needs causal=True"),
        ({"causal": None}, "causal must be True or False"),
        ({"sinks": zeros(2)}, "a value for each query head"),
        ({"layout": "DHN"}, "layout must be 'HND' or 'NHD'"),
        ({"layout": "NHD"}, "not a multiple of 16 KV heads; pools are .pages, page_size, kv_heads"),
        ({"out_dtype": np.int8}, "out_dtype must be one of .*, not int8"),
        ({"nvfp4_scale": 2}, "need out_dtype='nvfp4'"),
        ({"out_dtype": "nvfp4", "nvfp4_start_row": -1}, "must be at least 0"),
        ({"window": 3}, "unknown option 'window'"),
        ({"q": zeros(2, 1, 4, 64, dtype=np.int8)}, "int8, bfloat16 and bfloat16"),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_decode(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pallas_kernels.paged_decode(**GOOD | change)


def test_prefill_needs_a_start_more_than_sequences():
    with pytest.raises(ValueError, match="one more entry"):
        pallas_kernels.paged_prefill(**GOOD | {"q": zeros(5, 4, 64)}, q_starts=np.array([0, 5]))


def test_the_other_ops():
    q, k, starts, table = zeros(5, 4, 64), zeros(5, 2, 64), np.array([0, 2, 5]), GOOD["page_table"]
    ragged, lens = pallas_kernels.ragged_attention, GOOD["kv_lens"]
    mixed = functools.partial(pallas_kernels.paged_attention, **GOOD | {"q": q}, q_starts=starts)
    mla = functools.partial(pallas_kernels.mla_decode, zeros(2, 1, 4, 576))
    merge = pallas_kernels.merge_attention
    for message, call in {
        "q has head size 64, but k has 32": lambda: ragged(q, k[..., :32], k, starts, starts),
        "a value for each key": lambda: ragged(q, k, k[:4], starts, starts),
        "3 query heads are not a multiple of 2": lambda: ragged(q[:, :3], k, k, starts, starts),
        "that of q_starts": lambda: ragged(q, k, k, starts, starts[:2]),
        "argument: 'scale'": lambda: mla(zeros(3, 16, 576), table, lens),
        "scale must be a number": lambda: mla(zeros(3, 16, 576), table, lens, scale=None),
        "one row for all heads": lambda: mla(zeros(3, 16, 512), table, lens, scale=1),
        "give k and v together": lambda: mixed(k=k),
        "a row for each query": lambda: mixed(k=k[:4], v=k[:4]),
        "the pools' heads": lambda: mixed(k=q, v=q),
        "pass no k or v": lambda: mixed(k=k, v=k, fused_qkv=True),
        "a fused q must hold query heads and then 2 x 2": lambda: mixed(fused_qkv=True),
        "k_scale must be positive": lambda: mixed(k_scale=0),
        "each needs an LSE": lambda: merge([q, q], [q[..., 0]]),
        "outs must be a list of arrays": lambda: merge([], []),
        "a multiple of 16 values": lambda: pallas_kernels.quantize_nvfp4(zeros(1, 3, 8)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_matmul_experts_and_selection():
    x, chosen, lens = zeros(2, 8), zeros(2, 1, dtype=np.int32), GOOD["kv_lens"]
    matmul = functools.partial(pallas_kernels.matmul, x)
    experts = x, zeros(3, 2, 4, 8), zeros(3, 8, 4), zeros(2, 1), chosen
    sparse = GOOD | {"q": zeros(2, 4, 64), "selected": zeros(2, 2, 1, dtype=np.int32)}
    for message, call in {
        r"x must be \[rows, inputs\]": lambda: pallas_kernels.matmul(zeros(), x),
        r"weight must be \[outputs, inputs\]": lambda: matmul(zeros(8)),
        "activation must be one of .*, not 'relu'": lambda: matmul(x, activation="relu"),
        "halves the outputs, but there are 3": lambda: matmul(zeros(3, 8), gated=True),
        "not 'tanh'": lambda: pallas_kernels.fused_experts(*experts, activation="tanh"),
        "scoring must be one of": lambda: pallas_kernels.route(x, 2, scoring="max"),
        "scores must be bfloat16": lambda: pallas_kernels.top_k(zeros(2, 1, 4, dtype=int), lens, 1),
        "5 does not divide": lambda: pallas_kernels.sparse_decode(**sparse, summary_size=5),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_nothing_to_attend_to():
    q, none, starts = zeros(5, 4, 64), zeros(0, 2, 64), np.array([0, 5])
    options = {"return_lse": True, "backend": "xla"}
    for args in ((starts, starts * 0), (starts[:1], starts[:1])):
        out, lse = pallas_kernels.ragged_attention(q, none, none, *args, **options)
        assert out.shape == q.shape and not out.any() and (lse == -np.inf).all()
    out = pallas_kernels.paged_attention(
        **GOOD | {"q": q[:0]}, q_starts=np.zeros(3, int), **options
    )[0]
    assert [x.shape for x in out] == [(0, 4, 64), (0, 4)]


def pretend(monkeypatch, platform, capability=None, has_triton=True):
    device = types.SimpleNamespace(
        platform=platform, compute_capability=capability, device_kind="a card"
    )
    monkeypatch.setattr(backends, "default_device", lambda: device)
    monkeypatch.setattr(backends, "has_triton", lambda: has_triton)
    backends._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("device", "pool", "reason", "named"),
    [
        (("gpu", "7.5"), ("bfloat16", 128, 64), "from Ampere on", "triton"),
        (("gpu", "gfx942"), ("bfloat16", 128, 64), "need a Hopper GPU", "mosaic"),
        (("gpu", "8.0", False), ("bfloat16", 128, 64), "needs jax-triton", "triton"),
        (("gpu", "9.0"), ("float32", 128, 64), "not float32", "mosaic"),
        (("gpu", "9.0"), ("float16", 80, 64), "not 80", "triton"),
        (("gpu", "9.0", False), ("float16", 64, 8), "multiples of 16", "mosaic"),
    ],
)
def test_a_gpu_falls_back_with_one_warning(monkeypatch, device, pool, reason, named):
    pretend(monkeypatch, *device)
    unsupported = paged_unsupported(*pool)
    with pytest.warns(UserWarning, match=reason) as caught:
        assert [backends.choose_backend("auto", unsupported) for _ in range(2)] == ["xla", "xla"]
    assert len(caught) == 1
    with pytest.raises(ValueError, match=reason):
        backends.choose_backend(named, unsupported)


@pytest.mark.parametrize(
    ("device", "page_size", "chosen"),
    [
        (("gpu", "9.0"), 64, "mosaic"),
        (("gpu", "9.0"), 8, "triton"),
        *((("gpu", capability), 64, "triton") for capability in ("8.0", "8.9", "10.0", "12.0")),
        (("cpu",), 64, "xla"),
    ],
)
def test_auto_is_quiet_when_nothing_better_exists(monkeypatch, device, page_size, chosen):
    pretend(monkeypatch, *device)
    with warnings.catch_warnings(action="error"):
        unsupported = paged_unsupported("bfloat16", 128, page_size)
        assert backends.choose_backend("auto", unsupported) == chosen


@pytest.mark.parametrize("name", ["mosaic", "triton"])
def test_a_gpus_backend_is_refused_on_the_cpu(monkeypatch, name):
    pretend(monkeypatch, "cpu")
    with pytest.raises(ValueError, match="JAX runs on the cpu"):
        pallas_kernels.paged_decode(**GOOD, backend=name)
