"""What each option must do, on every backend and in every attention op."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels.attention import xla
from tests.kernels import oracle
from tests.kernels.problems import Problem, packed, tree_mask

pytestmark = pytest.mark.slow

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
EACH = {
    "traced, sinks, alibi and a cap": {
        "logits_soft_cap": 1.5,
        "scale": 0.2,
        "out_scale": 0.25,
        "traced": True,
        "with_sinks": True,
        "with_alibi": True,
        "return_lse": True,
    },
    "fp8": {"d": 256, "q_dtype": E4M3, "pool_dtype": E5M2, "layout": "NHD"},
    "scales": {"scale": 0.2, "out_scale": -3.0, "out_dtype": "float16"},
    "alibi": {"with_alibi": True, "return_lse": True, "heads": (4, 2), "scale": 0.2},
    "full": {"causal": False, "layout": "NHD", "heads": (2, 2)},
    "256": {"logits_soft_cap": 0.7, "d": 256, "window_left": 100, "page_size": 64},
}


@pytest.mark.parametrize("options", EACH.values(), ids=EACH)
def test_each_option(any_backend, options):
    """Some rows see no key, and a sequence has more queries than keys."""
    problem = Problem([0, 2, 290], [3] * 3, **options)
    problem.check(problem.decode(any_backend))
    problem = Problem([0, 5, 290], [2, 9, 130], **options)
    problem.check(problem.prefill(any_backend, before=3, after=2))


@pytest.mark.parametrize("options", [{"window_left": 100}, {"pool_dtype": E4M3}], ids=str)
def test_heads_of_96(backend, options):
    problem = Problem([2, 290], [2, 2], d=96, **options)
    problem.check(problem.decode(backend))
    problem = Problem([5, 290], [9, 130], d=96, **options)
    problem.check(problem.prefill(backend))


def test_heads_of_256_in_one_split(any_backend):
    problem = Problem([20, 70], [2, 2], d=256)
    problem.check(problem.decode(any_backend))


@pytest.mark.interpreted(0)
def test_alibi_both_ways_over_packed_keys(any_backend):
    problem = Problem([70, 150], [9, 140], causal=False, with_alibi=True, traced=True)
    problem.check(problem.ragged(any_backend, before=4, after=61))


def test_alibi_in_a_tree_follows_the_depth():
    mask = tree_mask(np.random.default_rng(0), 2, 6)
    problem = Problem([9, 140], [6, 6], (4, 2), mask=mask, with_alibi=True)
    problem.check(problem.decode("xla"))


OF_512 = {
    "plain": {"with_sinks": True, "return_lse": True},
    "fp8": {"pool_dtype": E4M3, "heads": (4, 2), "layout": "NHD", "page_size": 64},
    "a window, alibi and a cap": {"window_left": 70, "with_alibi": True, "logits_soft_cap": 1.5},
    "full": {"causal": False, "dtype": "float16", "traced": True, "out_scale": 0.5},
}


@pytest.mark.parametrize("options", OF_512.values(), ids=OF_512)
def test_heads_of_512(backend, options):
    problem = Problem([0, 2, 290], [3] * 3, d=512, **options)
    problem.check(problem.decode(backend))
    problem = Problem([0, 5, 150], [2, 9, 130], d=512, **options)
    problem.check(problem.prefill(backend, before=3, after=2))


@pytest.mark.parametrize("options", OF_512.values(), ids=OF_512)
@pytest.mark.interpreted(0)
def test_heads_of_512_over_packed_keys(backend, options):
    problem = Problem([21, 0, 150], [21, 2, 70], d=512, **options)
    problem.check(problem.ragged(backend, before=4, after=61))


@pytest.mark.parametrize(("heads", "lens"), [((16, 1), [5, 290]), ((8, 2), [9, 70])], ids=str)
@pytest.mark.interpreted(0)
def test_trees_with_heads_of_512(backend, heads, lens):
    """Two tiles of rows in several splits, and one tile in one split."""
    problem = Problem(lens, [5, 5], heads, 512, mask=tree_mask(np.random.default_rng(0), 2, 5))
    problem.check(problem.decode(backend))


@pytest.mark.gpu
@pytest.mark.parametrize("pool_dtype", [None, E4M3])
@pytest.mark.parametrize("heads", [(16, 1), (8, 2)], ids=str)
def test_long_sequences_with_heads_of_512(heads, pool_dtype):
    options = {"heads": heads, "d": 512, "page_size": 64, "pool_dtype": pool_dtype}
    problem = Problem([5000, 77, 1300, 900], [1, 77, 1100, 1], **options)
    problem.check(problem.mixed("mosaic", after=11))


def drawn(seed):
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    dtype, causal = pick("bfloat16", "float16"), pick(True, True, False)
    return rng, {
        "seed": seed,
        "dtype": dtype,
        "q_dtype": pick(None, E4M3, E5M2) if dtype == "bfloat16" else None,
        "pool_dtype": pick(None, None, E4M3, E5M2),
        "out_dtype": pick(None, "bfloat16"),
        "d": pick(64, 128, 256),
        "page_size": pick(16, 48, 64, 256),
        "layout": pick("HND", "NHD"),
        "causal": causal,
        "window_left": pick(-1, 5, 140) if causal else -1,
        "scale": pick(None, 0.05),
        "out_scale": pick(1.0, 7.0),
        "traced": pick(False, True),
        "with_sinks": pick(False, True),
        "return_lse": pick(False, True),
    }


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.interpreted(0)
def test_random_combinations(any_backend, small, seed):
    rng, options = drawn(seed)
    options["heads"] = (3, 1) if small else [(12, 4), (8, 1), (2, 2)][seed % 3]
    lens = rng.integers(0, 300 if small else 900, 2 if small else 7).tolist()
    if seed % 3 == 0:
        mask = tree_mask(rng, len(lens), 5) if seed % 2 else None
        problem = Problem([n + 5 for n in lens], [5] * len(lens), mask=mask, **options)
        problem.check(problem.decode(any_backend))
    else:
        problem = Problem([*lens, 50], [*rng.integers(0, 200, len(lens)).tolist(), 1], **options)
        run = problem.ragged if seed % 3 == 2 else problem.prefill if seed == 1 else problem.mixed
        problem.check(run(any_backend, before=seed, after=11))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.interpreted(0)
def test_ragged(any_backend, causal):
    options = {"causal": causal, "d": 128, "heads": (4, 2), "return_lse": True}
    problem = Problem([70, 0, 3, 200], [70, 2, 6, 9], **options)
    problem.check(problem.ragged(any_backend, before=4, after=61))


@pytest.mark.parametrize("options", [{}, {"causal": False, "pool_dtype": E4M3}], ids=str)
def test_ragged_values_of_another_size(backend, options):
    problem = Problem([33, 260], [33, 140], (2, 2), d=192, value_d=128, **options)
    problem.check(problem.ragged(backend))


def test_ragged_keeps_a_neighbours_nan_out(any_backend):
    problem = Problem([21, 30, 21], [21, 30, 21])
    q, starts = packed(problem.q)
    k, v = (
        packed([x[0] * np.nan, x[1], x[2] * np.nan])[0].astype(q.dtype)
        for x in (problem.keys, problem.values)
    )
    out = pallas_kernels.ragged_attention(q, k, v, starts, starts, backend=any_backend)
    np.testing.assert_array_equal(out[21:51], problem.ragged(any_backend)[21:51])


@pytest.mark.parametrize(
    ("heads", "q_len", "options"),
    [
        (16, 1, {"page_size": 64}),
        (16, 2, {"page_size": 32, "pool_dtype": E4M3}),
        (128, 1, {"page_size": 16, "dtype": "float16", "return_lse": True}),
        (24, 3, {"page_size": 128, "with_sinks": True, "traced": True, "out_scale": 2.0}),
        (16, 5, {"page_size": 32, "window_left": 70, "q_dtype": E4M3}),
        (16, 2, {"page_size": 64, "causal": False, "out_dtype": "float16", "with_alibi": True}),
    ],
    ids=str,
)
@pytest.mark.interpreted(2)
def test_mla(backend, small, heads, q_len, options):
    lens = [5, 200] if small else [5, 64, 65, 700] * (40 if q_len == 2 else 1)
    mask = tree_mask(np.random.default_rng(0), len(lens), q_len) if q_len == 5 else None
    lens[0] = 0 if heads == 128 else lens[0]
    options = options | {"value_d": 512, "scale": 192**-0.5, "mask": mask}
    problem = Problem(lens, [q_len] * len(lens), (heads, 1), 576, **options)
    problem.check(problem.decode(backend))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.interpreted(0)
def test_random_combinations_in_mla(backend, seed):
    rng, options = drawn(seed)
    options |= {"d": 576, "value_d": 512, "scale": 0.07, "pool_dtype": None, "layout": "HND"}
    problem = Problem(rng.integers(0, 250, 2).tolist(), [2, 2], (40, 1), **options)
    problem.check(problem.decode(backend))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["xla", "mosaic", "triton"])
def test_ragged_keys_above_two_billion_elements(name):
    problem, offset = Problem([128], [3], (32, 32), d=128), 2**31 // (32 * 128)
    k, v = (jnp.pad(x[0], ((offset, 0), (0, 0), (0, 0))) for x in (problem.keys, problem.values))
    starts = np.array([0, 3]), np.array([offset, offset + 128])
    problem.check(pallas_kernels.ragged_attention(problem.q[0], k, v, *starts, backend=name))


@pytest.mark.parametrize("op", ["ragged", "decode"])
def test_a_direct_call_hands_its_keys_on_without_a_copy(op, monkeypatch):
    seen, run = [], xla.paged_prefill if op == "ragged" else xla.mla_decode

    def spy(q, keys, *rest):
        seen.append(keys.k)
        return run(q, keys, *rest)

    monkeypatch.setattr(xla, "paged_prefill" if op == "ragged" else "mla_decode", spy)
    problem = Problem([40], [1], d=576, value_d=512, scale=0.07)
    problem.check(getattr(problem, op)("xla"))
    assert isinstance(seen[0], np.ndarray)


@pytest.mark.interpreted(0)
def test_merged_parts_equal_the_whole(any_backend):
    """A shared prefix seen in full, and each sequence's own keys causally."""
    problem = Problem([100], [30], with_sinks=True)
    q, k, v = problem.q[0], problem.keys[0], problem.values[0]
    parts = [
        pallas_kernels.ragged_attention(
            q,
            k,
            v,
            np.array([0, 30]),
            np.array(bounds),
            return_lse=True,
            backend=any_backend,
            **more,
        )
        for bounds, more in (
            ([0, 70], {"causal": False}),
            ([70, 70], {"causal": False}),
            ([70, 100], {"sinks": problem.sinks}),
        )
    ]
    out, lse = pallas_kernels.merge_attention(*zip(*parts, strict=True))
    problem.check(out)
    np.testing.assert_allclose(lse, problem.expected[1], atol=1e-4)
    out, lse = pallas_kernels.merge_attention(*(jnp.stack([x, x]) for x in parts[1]))
    assert not pallas_kernels.merge_attention([out * np.nan], [lse])[0].any()
    assert out.dtype == q.dtype and not out.any() and (lse == -np.inf).all()


def test_quantised_outputs(any_backend):
    problem = Problem([40, 3], [2, 2], dtype="float16")
    exact = problem.expected[0].reshape(2, 2, 2, 64)

    def run(**options):
        args = (np.stack(problem.q), *problem.paged)
        return pallas_kernels.paged_decode(*args, backend=any_backend, **options)

    out = run(out_dtype=jnp.float8_e4m3fn, out_scale=400)
    assert out.dtype == jnp.float8_e4m3fn and np.abs(exact * 400).max() > 448
    expected = np.clip(exact * 400, -448, 448)
    np.testing.assert_allclose(np.float32(out), expected, rtol=2**-4, atol=400 * 3 * 2**-11)

    (codes, scales), lse = run(out_dtype="nvfp4", nvfp4_scale=400, return_lse=True)
    assert (codes.shape, scales.shape, lse.shape) == ((2, 2, 2, 32), (4, 8), (2, 2, 2))
    expected = oracle.nvfp4(np.asarray(run(out_scale=400)).reshape(4, -1))
    np.testing.assert_array_equal(oracle.unpacked(codes).reshape(4, -1), expected[0])
    np.testing.assert_array_equal(scales, expected[1])


def test_a_traced_scale_that_is_not_positive_gives_nan(any_backend):
    problem = Problem([40], [1])
    args = (np.stack(problem.q), *problem.paged)
    run = jax.jit(
        lambda scale: pallas_kernels.paged_decode(*args, scale=scale, backend=any_backend)
    )
    assert np.isnan(run(0.0)).all() and np.isnan(run(-1.0)).all()


def test_a_soft_cap_uncovers_no_key_of_the_sequence_before(backend):
    problem = Problem([20, 9], [20, 9], logits_soft_cap=1.0, return_lse=True)
    problem.check(problem.ragged(backend))
