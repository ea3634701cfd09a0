"""After `warmup`, no request compiles anything."""

import pytest

import jaxllm
from tests import models


@pytest.mark.parametrize("draft", [models.slow(jaxllm.NGram(2)), models.slow(None)])
@pytest.mark.all_shapes
def test_nothing_compiles_afterwards(params, compilations, draft):
    sizes = {"max_batch_size": 3, "max_num_tokens": 48, "page_size": 8, "max_seq_len": 104}
    engine = jaxllm.Engine(params, draft=draft, **sizes)
    engine.add(*models.prompts(20), max_new_tokens=8)
    updates = engine.step() + engine.step()
    engine.warmup()
    assert compilations
    compilations.clear()

    while engine.busy:
        updates += engine.step()
    done = [updates[-1].completion]
    for lengths in ([1], [5, 70], [40, 3, 9, 20]):
        done += engine.generate(models.prompts(*lengths, seed=1), max_new_tokens=5)
    asked = {"temperature": 1, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2, "n": 2}
    engine.generate(models.prompts(11), max_new_tokens=3, **asked)
    assert compilations == [] and engine.stats.pages_in_use == 0
    models.assert_greedy(params, done)
