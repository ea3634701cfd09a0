"""Decode of sequences whose page tables begin alike, and the plan that finds them."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels
from pallas_kernels.attention.mosaic import prefixes, uneven_splits
from pallas_kernels.mosaic import launch
from tests.kernels.problems import Problem, tree_mask


@jax.jit(static_argnums=(2, 3))
def planned(blocks, common, at_once, capacity):
    segments = prefixes.segments(blocks, common, capacity)
    return uneven_splits.cut(segments, 64 * blocks, at_once, capacity)


def blocks_read(blocks, common, capacity=16):
    return planned(np.int32(blocks), np.int32(common), 33, capacity).spans[:, 3].sum()


COUNTS = st.lists(st.integers(0, 9) | st.integers(0, 2048), min_size=12, max_size=12)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(COUNTS, COUNTS)
@pytest.mark.parametrize(("at_once", "capacity"), [(2, 3), (40, 16), (33, 1)])
def test_each_sequence_gets_each_of_its_blocks_once(at_once, capacity, blocks, common):
    limits = [count - 1 if count else 2048 for count in blocks]
    common = np.int32([0, *map(min, common[1:], limits, limits[1:])])
    plan = jax.device_get(
        planned(np.int32(blocks), common if capacity > 1 else None, at_once, capacity)
    )
    spans, partials = uneven_splits.Span(*plan.spans.T), []
    assert (np.diff(spans.blocks) <= 0).all()
    even = max(spans.blocks.sum() / at_once, max(blocks) / uneven_splits.MOST) + 1
    assert spans.blocks[0] <= max(even, uneven_splits.FEWEST_BLOCKS)
    for sequence, count in enumerate(blocks):
        seen = []
        for partial, split, member in plan.parts[sequence, : plan.num_parts[sequence]]:
            lead, members, first, length, first_partial, _ = plan.spans[split]
            assert (lead + member, first_partial + member) == (sequence, partial)
            assert member < members <= capacity
            assert (common[lead + 1 : lead + members] >= first + length).all()
            seen += range(first, first + length)
            partials.append(partial)
        assert seen == list(range(count))
    assert len(set(partials)) == len(partials)
    assert max(partials, default=0) < plan.most_partials


@pytest.mark.parametrize(
    ("blocks", "common", "read"),
    [
        ([130] * 32, [0, *[128] * 31], 2 * 128 + 32 * 2),
        ([50] * 12, [0, 48, 48, 48] + [32, 48, 48, 48] * 2, 32 + 3 * 16 + 12 * 2),
        ([50] * 12, [0, 48, 48, 48] + [1, 48, 48, 48] * 2, 3 * 48 + 12 * 2),
        ([11, 21, 501, 501, 501, 501], [0, 10, 20, 500, 500, 500], 11 + 21 + 500 + 4),
        ([50, 0, 50, 50], [0, 48, 48, 48], 48 + 3 * 2),
        ([9] * 4, [0, 1, 1, 1], 4 * 9),
    ],
    ids=["two tiles", "two levels", "a tiny first level", "a chain", "a gap", "too little"],
)
def test_what_is_shared_is_read_once(blocks, common, read):
    assert blocks_read(blocks, common) == read


# A group of three with an ended sample in it, one that shares nothing, and two groups under a
# system prompt, the first of which begins with an ended sample.
LENS = [400, 0, 390, 513, 70, 0, 800, 771, 840, 900, 899]
SHARED = [0, 384, 384, 384, 0, 0, 0, 768, 768, 384, 896]
LATENT = {"d": 576, "value_d": 512, "heads": (16, 1), "scale": 0.07, "page_size": 64}
CASES = {
    "plain": {},
    "a tree, sinks and a cap": {
        "lens": [n or 780 for n in LENS],
        "q_len": 3,
        "mask": tree_mask(np.random.default_rng(0), len(LENS), 3),
        "with_sinks": True,
        "logits_soft_cap": 5.0,
    },
    "fp8": {"pool_dtype": "float8_e4m3fn", "d": 128, "page_size": 64, "return_lse": True},
    "odd heads": {"heads": (9, 3), "layout": "NHD", "traced": True, "out_scale": 0.5},
    "a tile of two": {"q_len": 3, "heads": (7, 1), "d": 96, "dtype": "float16"},
    "wide heads": {"d": 256, "causal": False, "with_sinks": True, "return_lse": True},
    "heads of 512": {"d": 512, "heads": (4, 1), "page_size": 64, "return_lse": True},
    "heads of 512 in fp8": {"d": 512, "heads": (16, 1), "pool_dtype": "float8_e4m3fn"},
    "latent": LATENT | {"with_sinks": True},
    "latent in fp8": LATENT | {"pool_dtype": "float8_e4m3fn", "q_len": 2},
    "alibi": {"with_alibi": True},
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
@pytest.mark.interpreted(2)
@pytest.mark.slow
def test_groups_beside_sequences_that_share_nothing(backend, options, monkeypatch):
    """On a GPU so small that there are more splits than places."""
    monkeypatch.setattr(launch, "multiprocessors", lambda: 1)
    options = dict(options)
    lens, q_len = options.pop("lens", LENS), options.pop("q_len", 1)
    problem = Problem(lens, [q_len] * len(lens), shared=SHARED, **options)
    problem.check(problem.decode(backend))


def test_one_sequences_nan_reaches_no_other(backend):
    problem = Problem([400, 400, 400], [1] * 3, shared=[0, 384, 384])
    clean = problem.decode(backend)
    problem.q[1][:] = problem.v_pages[problem.table[1, 24]] = np.nan
    found = problem.decode(backend)
    np.testing.assert_array_equal(found[::2], clean[::2])
    assert np.isnan(found[1].astype(np.float32)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("pool_dtype", [None, "float8_e4m3fn"])
@pytest.mark.parametrize(("q_len", "sizes"), [(1, [37, 1, 2, 16, 5]), (1, [2] * 40), (8, [5, 3])])
def test_large_groups(pool_dtype, q_len, sizes):
    rng = np.random.default_rng(0)
    prompts = np.repeat(rng.integers(600, 2500, len(sizes)), sizes)
    shared = np.where(np.diff(prompts, prepend=0), 512, prompts) * (np.arange(len(prompts)) > 0)
    lens = (prompts + rng.integers(q_len, 300, len(prompts))).tolist()
    options = {"page_size": 64, "pool_dtype": pool_dtype, "shared": shared.tolist(), "d": 128}
    problem = Problem(lens, [q_len] * len(lens), (32, 8), **options)
    problem.check(problem.decode("mosaic"))


def test_a_plan_of_another_kind_is_refused():
    problem = Problem([400, 400], [1] * 2, shared=[0, 384])
    q = np.stack(problem.q)
    with pytest.raises(TypeError, match="plan must come from plan_cascade"):
        pallas_kernels.cascade_decode(q, *problem.paged, plan=True)

    def with_more_queries(q, k, v, table, lens):
        plan = pallas_kernels.plan_cascade(q, k, table, lens, backend="mosaic")
        more = q.repeat(2, axis=1)
        return pallas_kernels.cascade_decode(more, k, v, table, lens, plan=plan, backend="mosaic")

    with pytest.raises(ValueError, match="queries of another shape"):
        jax.eval_shape(with_more_queries, q, *problem.paged)
