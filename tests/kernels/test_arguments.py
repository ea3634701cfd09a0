"""Bad arguments are refused, and no backend stands in for another silently."""

import types
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels import backends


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
        ({"window_left": -2}, "-1 for no window"),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_decode(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pallas_kernels.paged_decode(**GOOD | change)


def test_prefill_needs_a_start_more_than_sequences():
    with pytest.raises(ValueError, match="one more entry"):
        pallas_kernels.paged_prefill(**GOOD | {"q": zeros(5, 4, 64)}, q_starts=np.array([0, 5]))


def pretend(monkeypatch, platform, capability=None):
    device = types.SimpleNamespace(
        platform=platform, compute_capability=capability, device_kind="a card"
    )
    monkeypatch.setattr(backends, "default_device", lambda: device)
    backends._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("device", "pool", "reason"),
    [
        (("gpu", "8.0"), ("bfloat16", 128, 64), "need a Hopper GPU"),
        (("gpu", "9.0"), ("float32", 128, 64), "not float32"),
        (("gpu", "9.0"), ("float16", 80, 64), "not 80"),
        (("gpu", "9.0"), ("float16", 64, 8), "multiples of 16"),
    ],
)
def test_a_gpu_falls_back_with_one_warning(monkeypatch, device, pool, reason):
    pretend(monkeypatch, *device)
    with pytest.warns(UserWarning, match=reason) as caught:
        assert [
            backends.choose_backend("auto", backends.paged_obstacle(*pool)) for _ in range(2)
        ] == ["xla", "xla"]
    assert len(caught) == 1
    with pytest.raises(ValueError, match=reason):
        backends.choose_backend("mosaic", backends.paged_obstacle(*pool))


def test_auto_is_quiet_when_nothing_better_exists(monkeypatch):
    with warnings.catch_warnings(action="error"):
        pretend(monkeypatch, "gpu", "9.0")
        assert backends.choose_backend("auto", None) == "mosaic"
        pretend(monkeypatch, "cpu")
        assert backends.choose_backend("auto", None) == "xla"
    with pytest.raises(ValueError, match="JAX runs on the cpu"):
        pallas_kernels.paged_decode(**GOOD, backend="mosaic")
