"""What a step sends to the device, and where it leaves its logits."""

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.engine.parcel import Parcel
from tests import models


def test_a_parcel_keeps_every_bit():
    contents = {
        "table": np.arange(-3, 9, dtype=np.int32).reshape(4, 3).T,
        "settings": (np.array([1e-30, -0.0, np.inf], np.float32), None),
        "seed": np.array([[2**32 - 1, 2**31]], np.uint32),
        "scalar": np.int32(7),
        "empty": np.zeros(0, np.int32),
    }
    parcel = Parcel.of(contents)
    assert len(jax.tree.leaves(parcel)) == 1

    def described(tree):
        return jax.tree.map(lambda x: (x.shape, x.dtype, x.tobytes()), tree)

    assert described(jax.jit(Parcel.open)(parcel)) == described(contents)


def test_each_array_starts_where_a_kernel_can_read_it():
    parcel = Parcel.of([np.full(size, size, np.int32) for size in (1, 65, 64, 3)])
    starts = [parcel.words.tolist().index(size) for size in (1, 65, 64, 3)]
    assert [4 * start for start in starts] == [0, 256, 768, 1024]


@pytest.mark.parametrize("draft", [None, jaxllm.NGram(2)])
def test_decode_steps_write_their_logits_over_the_last(params, draft):
    engine = jaxllm.Engine(params, draft=draft, max_batch_size=1, max_seq_len=64)
    engine.add(*models.prompts(5), max_new_tokens=20)
    engine.step()
    held = []  # so that no address is free to be used again
    for _ in range(4):
        engine.step()
        logits = engine._loop.runner._logits
        held.append((logits, logits.unsafe_buffer_pointer()))
    assert len({address for _, address in held}) == 1
