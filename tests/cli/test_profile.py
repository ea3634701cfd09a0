import pytest
from jax.profiler import ProfileData

from jaxllm.evaluation.profile import seconds_by_kind

# A kernel's name, its scopes, and its start and end in milliseconds.
KERNELS = [
    ("nvjet_tst_64x8", "jit(step)/layer_0/mlp/dot_general", 10, 14),
    ("rope_and_append", "jit(step)/layer_0/cache_write/pallas_call", 15, 16),
    ("fusion_3", "jit(step)/layer_0/paged_decode/reduce", 16, 19),
    ("topk", "jit(step)/layer_0/mlp/routing/top_k", 18, 20),
    ("select", "jit(step)/layer_0/top_k/pallas_call", 20, 22),
    ("topk", "jit(step)/sampling/top_k", 25, 26),
]


def trace(device):
    events = "".join(
        f"events {{ metadata_id: {i} offset_ps: {start * 10**9} "
        f'duration_ps: {(end - start) * 10**9} stats {{ metadata_id: 1 str_value: "{scopes}" }} }}'
        for i, (_, scopes, start, end) in enumerate(KERNELS, 1)
    )
    names = "".join(
        f'event_metadata {{ key: {i} value {{ id: {i} name: "{name}" }} }}'
        for i, (name, *_) in enumerate(KERNELS, 1)
    )
    return ProfileData.from_text_proto(
        f'planes {{ name: "{device}" lines {{ name: "Stream #13(Compute)" {events} }} {names} '
        'stat_metadata { key: 1 value { id: 1 name: "name" } } }'
    )


# jaxlib warns of this in native code, where an error would abort the process.
@pytest.mark.filterwarnings("ignore:builtin type .* has no __module__:DeprecationWarning")
def test_each_moment_counts_once():
    found = seconds_by_kind(trace("/device:GPU:0"))
    expected = {
        "matmuls": 5,
        "gaps": 4,
        "attention": 3,
        "selection": 2,
        "cache writes": 1,
        "sampling": 1,
    }
    assert {kind: 1000 * seconds for kind, seconds in found.items()} == pytest.approx(expected)
    assert seconds_by_kind(trace("/host:CPU")) == {}
