"""LoRA adapters, against the one that PEFT wrote in reference/make_research.py."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm import lora
from jaxllm.layers import linear
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.quant.leaves import LORA
from tests import models
from tests.checkpoint.test_quantize import assert_equal, widened

BASE, PEFT = models.REFERENCE / "models/qwen2", models.REFERENCE / "research"
TOKENS, EXPECTED = np.load(BASE / "expected.npz")["tokens"][None], np.load(PEFT / "expected.npz")
KEY = jax.random.key(0)


def assert_like_peft(params):
    np.testing.assert_allclose(jaxllm.forward(params, TOKENS)[0], EXPECTED["adapted"], atol=1e-4)


def shaken(adapter, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype("float32"), adapter)


@pytest.fixture(scope="module")
def base():
    return jaxllm.load(BASE, dtype="float32")


def test_unmerged_merged_and_removed(base):
    tuned = jaxllm.load(BASE, dtype="float32", adapter=PEFT)
    assert_like_peft(tuned)
    assert_like_peft(lora.merge(tuned))
    assert jax.tree.structure(lora.merge(tuned)) == jax.tree.structure(base)
    assert_equal(tuned.with_adapter(None), base)


@pytest.mark.parametrize("tokens", [(1,), (2, 5), (linear.FEW_TOKENS + 1,)])
def test_an_adapter_on_wide_inputs(tokens):
    """Few tokens are multiplied in chunks of their inputs, and many are not."""
    rng, inputs = np.random.default_rng(0), 3 * linear.SPLIT
    shapes = (*tokens, inputs), (6, inputs), (4, inputs), (6, 4)
    x, weight, a, b = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    weights = {"weight": weight, "weight" + LORA[0]: a, "weight" + LORA[1]: b}
    found = linear.Linear((6,), False, ExecutionConfig()).apply({"params": weights}, x)
    np.testing.assert_allclose(found, x @ (weight + b @ a).T, atol=1e-3)


@pytest.mark.slow
def test_a_mesh():
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])
    tuned = jaxllm.load(BASE, dtype="float32", adapter=PEFT, mesh=mesh)
    assert_like_peft(tuned)
    assert_like_peft(lora.merge(tuned))


def test_saving(base, tmp_path):
    adapter = lora.load(base, PEFT)
    lora.save(adapter, tmp_path / "out")
    (tmp_path / "out/tokenizer.json").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        lora.save(adapter, tmp_path / "out")
    lora.save(adapter, tmp_path / "out", overwrite=True)
    assert_equal(lora.load(base, tmp_path / "out"), adapter)
    assert (tmp_path / "out/tokenizer.json").read_text() == "mine"
    with pytest.raises(FileExistsError, match="holds no adapter"):
        lora.save(adapter, shutil.copytree(BASE, tmp_path / "model"), overwrite=True)
    with pytest.raises(ValueError, match="no hooks and no adapter"):
        jaxllm.save(base.with_adapter(adapter), tmp_path / "both")


def test_a_new_adapter(base):
    adapter = lora.init(
        base, KEY, rank={"q_proj": 2, "layers.1.mlp.down_proj": 3, "1.mlp.down_proj": 9}
    )
    shapes = {name[6:]: (x["a"].shape, x["b"].shape) for name, x in adapter.weights.items()}
    assert shapes == {
        "layers.0.self_attn.q_proj": ((2, 32), (32, 2)),
        "layers.1.self_attn.q_proj": ((2, 32), (32, 2)),
        "layers.1.mlp.down_proj": ((3, 24), (32, 3)),
    }
    assert_equal(lora.merge(base.with_adapter(adapter)), base)
    assert len(lora.init(base, KEY).weights) == 14
    with pytest.raises(ValueError, match=r"no 'query'; their matrices are \['down_proj'"):
        lora.init(base, KEY, targets=["query"])
    with pytest.raises(ValueError, match="made for another model"):
        models.reference("head_dim")[0].with_adapter(adapter)


@pytest.mark.slow
def test_it_trains_on_a_quantised_base(base):
    small, adapter = jaxllm.load(BASE, dtype="float32", quantize="int4"), lora.load(base, PEFT)

    def gradient(model):
        return jax.jit(jax.grad(lambda a: jaxllm.score(model(a), TOKENS, [48]).sum()))(adapter)

    found = gradient(small.with_adapter)
    expected = gradient(lambda adapter: lora.merge(widened(small).with_adapter(adapter)))
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.linalg.norm(a - b) < 1e-4 * np.linalg.norm(b)
    with pytest.raises(ValueError, match="is quantised"):
        lora.merge(small.with_adapter(adapter))


@pytest.mark.slow
def test_an_engine_swaps_adapters_and_hooks_without_compiling(params, compilations):
    def variant(seed):
        vector = np.random.default_rng(seed).normal(size=32).astype("float32")
        hook = jax.tree_util.Partial(add, vector)
        adapter = shaken(lora.init(params, KEY, rank=2, alpha=seed + 1), seed)
        return params.with_adapter(adapter).with_hooks({0: hook})

    def add(vector, hidden, _):
        return hidden + vector

    first, second, prompts = variant(0), variant(1), models.prompts(20)
    engine = jaxllm.Engine(first, **models.SMALL_POOL)
    before = engine.generate(prompts, max_new_tokens=8)
    compilations.clear()
    engine.sleep()
    engine.update_params(second)
    after = engine.generate(prompts, max_new_tokens=8)
    assert not compilations and not engine.stats.prefix_hit_tokens and before != after
    models.assert_greedy(first, before)
    models.assert_greedy(second, after)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "uses DoRA"),
        ({"peft_type": "IA3"}, "the peft_type 'IA3'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "trained biases"),
        *(
            ({"init_lora_weights": name}, f"init_lora_weights='{name}'")
            for name in ("pissa_niter_4", "OLoRA", "corda", "astra", "loftq", "lora_ga", "newer")
        ),
        ({"kasa_config": {"beta": 0.1}}, "kasa_config"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"use_newer_variant": True}, "use_newer_variant"),
        ({"r": 5}, "of rank 5"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
    ],
)
def test_refusals(base, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        lora.load(base, with_settings(tmp_path, changes))


@pytest.mark.parametrize(
    "changes",
    [
        *({"init_lora_weights": name} for name in (True, "Gaussian", "orthogonal", "mica", "nora")),
        {"init_lora_weights": "eva", "eva_config": {"rho": 2.0}},
        {"lora_dropout": 0.1, "task_type": "CAUSAL_LM", "layers_to_transform": [0, 1]},
        {"use_newer_variant": False, "newer_config": None},
    ],
)
def test_settings_that_change_nothing(base, tmp_path, changes):
    assert_like_peft(base.with_adapter(lora.load(base, with_settings(tmp_path, changes))))


def with_settings(tmp_path, changes):
    path = shutil.copytree(PEFT, tmp_path / "copy") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path.parent
