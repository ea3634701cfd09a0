"""`forward` and `score`, and their gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from tests import models
from tests.models import slow

TOKENS, LENGTHS = np.array(models.prompts(20, 20, 20)), np.array([20, 7, 0])


def assert_trees_close(found, expected, **tolerances):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, **tolerances)


def from_logits(params, tokens, temperature=1, **options):
    logprobs = jax.nn.log_softmax(jaxllm.forward(params, tokens, **options)[:, :-1] / temperature)
    return jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=2)[..., 0]


@pytest.mark.parametrize(
    ("name", "remat"),
    [("biases", False), slow("qwen3", True), slow("qwen3_5", True)]
    + [
        models.exhaustive(name, True)
        for name in ("gemma2", "mistral", "olmo3", "gpt_oss", "deepseek_v2", "gemma4_shared")
    ],
)
def test_gradients_and_hidden_states_are_those_of_transformers(name, remat):
    # Gemma 2's gradients reach 42, so the tolerance is near float32's own error. It holds for the
    # machine code that users get.
    jax.config.update("jax_disable_most_optimizations", False)
    params, expected = models.reference(name)
    tokens, folder = expected["tokens"][None], models.REFERENCE / "gradients" / name
    logprobs = from_logits if name == "qwen3" else functools.partial(jaxllm.score, lengths=[48])
    found = jax.jit(jax.grad(lambda p: logprobs(p, tokens, remat=remat).sum()))(params)
    assert_trees_close(found, jaxllm.load(folder, dtype="float32"), atol=1e-4, rtol=1e-4)
    logits, hidden = jaxllm.forward(params, tokens, return_hidden=True)
    np.testing.assert_allclose(logits[0], expected["forward"], atol=1e-4)
    np.testing.assert_allclose(np.concatenate(hidden), np.load(folder / "hidden.npy"), atol=1e-4)


@pytest.mark.slow
def test_padding_scores_zero_whatever_it_holds(params):
    used = np.arange(20) < LENGTHS[:, None]
    score = lambda p: jaxllm.score(p, np.where(used, TOKENS, -100), LENGTHS, temperature=0.5)  # noqa: E731
    expected = lambda p: from_logits(p, TOKENS, 0.5) * used[:, 1:]  # noqa: E731
    np.testing.assert_allclose(score(params), expected(params), atol=1e-4)
    gradients = [jax.jit(jax.grad(lambda p, f=f: f(p).sum()))(params) for f in (score, expected)]
    assert_trees_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["dynamic", "longrope"])
@pytest.mark.slow
def test_a_row_rotates_by_its_own_length(name):
    params, expected = models.reference(name)
    tokens = expected["tokens"][None]
    found = jaxllm.score(params, tokens, [12])[:, :11]
    np.testing.assert_allclose(found, from_logits(params, tokens[:, :12]), atol=1e-4)


@pytest.mark.parametrize(
    "name", [slow("longrope"), *map(models.exhaustive, ["gpt_oss", "gemma2", "deepseek_v2"])]
)
def test_packed_documents_are_as_they_are_alone(name):
    """An id that comes again begins a new document. Those of the padding do not count."""
    params, expected = models.reference(name)
    tokens, sizes = expected["tokens"][None], [30, 1, 12]
    ids = np.repeat([7, 0, 7, 7], [*sizes, 5])[None]
    documents = np.split(tokens, np.cumsum(sizes), axis=1)[:3]

    def packed(params, ids):
        logprobs = jaxllm.score(params, tokens, [43], segment_ids=ids)
        logits = jaxllm.forward(params, tokens[:, :43], segment_ids=ids[:, :43])
        return logprobs.sum(), (logprobs, logits)

    def alone(params, ids):
        logprobs = [jnp.pad(from_logits(params, one), ((0, 0), (0, 1))) for one in documents]
        logprobs = jnp.concatenate([*logprobs, jnp.zeros((1, 4))], axis=1)
        logits = jnp.concatenate([jaxllm.forward(params, one) for one in documents], axis=1)
        return logprobs.sum(), (logprobs, logits)

    found, expected = (jax.jit(jax.grad(f, has_aux=True))(params, ids) for f in (packed, alone))
    assert_trees_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.gpu
def test_packed_documents_on_the_kernels():
    """Soft caps, sinks and a window, and more places for a document than are compared pairwise."""
    shape = {"hidden_size": 128, "head_dim": 64, "sliding_window": 200, "attention_sinks": True}
    params = models.tiny(attn_logit_softcapping=20.0, **shape)
    tokens = np.array(models.prompts(1500, 1500))
    ids = np.cumsum(np.random.default_rng(0).random(tokens.shape) < 0.01, axis=1)

    def results(**options):
        def loss(params, ids):
            logprobs = jaxllm.score(params, tokens, [1500, 700], segment_ids=ids, **options)
            return logprobs.sum(), logprobs

        return jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(params, ids))

    with jax.default_matmul_precision("highest"):
        exact = results(backend="xla")
    for found, expected in zip(results(backend="mosaic", dtype="float16"), exact, strict=True):
        assert np.linalg.norm(found - expected) <= 0.02 * np.linalg.norm(expected)


def test_a_traced_token_outside_the_vocabulary_scores_nan(params):
    found = jax.jit(jaxllm.score)(params, np.array([[1, 2, 258], [1, 2, 3]]), np.array([3, 3]))
    assert np.isnan(found[0, 1]) and np.isfinite(found[1]).all()


def temporaries(length, **shape):
    config = jaxllm.Config(hidden_size=32, intermediate_size=256, num_attention_heads=2, **shape)
    params = jax.eval_shape(lambda: jaxllm.init(config, jax.random.key(0)))
    loss = lambda p, tokens: jaxllm.score(p, tokens, [length] * 64).sum()  # noqa: E731
    compiled = jax.jit(jax.grad(loss)).lower(params, np.ones((64, length), int)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_score_and_its_gradient_never_hold_all_logits():
    assert temporaries(64, vocab_size=50_001, num_hidden_layers=1) < 64 * 64 * 50_001 * 4 / 4


def test_remat_keeps_a_layers_input_and_nothing_of_its_inside(params):
    def kept(remat):
        _, backward = jax.vjp(lambda p: jaxllm.score(p, TOKENS, LENGTHS, remat=remat), params)
        return [x.shape for x in jax.tree.leaves(backward) if x.shape[:2] == TOKENS.shape]

    inner = (*TOKENS.shape, params.config.intermediate_size)
    assert inner in kept(remat=False) and inner not in kept(remat=True)


def test_params_may_carry_weights_of_ones_own(params):
    more = params.replace(weights={**params.weights, "adapters": {0: jnp.ones(3)}})
    with pytest.warns(UserWarning, match=r"has adapters\.0, for which"):
        found = jaxllm.forward(more, TOKENS)
    np.testing.assert_array_equal(found, jaxllm.forward(params, TOKENS))


def test_bad_arguments(params):
    for message, options in {
        "lengths must lie in 0..20": {"lengths": [21, 1, 1]},
        "prompt_lengths must lie between 0 and lengths": {"prompt_lengths": [1, 8, 0]},
        "temperature must be at least 0": {"temperature": float("nan")},
        "remat must be true or false": {"remat": "yes"},
        "backend must be one of 'auto', 'mosaic', 'cudnn', 'xla'": {"backend": "triton"},
        r"segment_ids must be \[batch=3, length=20\]": {"segment_ids": LENGTHS},
        "cannot go with segment_ids": {"segment_ids": TOKENS, "prompt_lengths": [1, 1, 0]},
        "backend='cudnn' needs": {"backend": "cudnn"},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            jaxllm.score(params, TOKENS, **{"lengths": LENGTHS} | options)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["mosaic", "cudnn"])
@pytest.mark.parametrize(("length", "window"), [(1, None), (77, None), (300, 50)])
def test_fused_attention_agrees_with_float32(length, window, backend):
    params = models.tiny(hidden_size=128, head_dim=64, sliding_window=window)
    tokens = np.array(models.prompts(length, length))

    def results(**options):
        def loss(params):
            logits = jaxllm.forward(params, tokens, remat=True, **options)
            return jax.nn.log_softmax(logits)[..., 40].sum(), logits

        return jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(params))

    with jax.default_matmul_precision("highest"):
        exact = results(backend="xla")
    for found, expected in zip(results(backend=backend, dtype="float16"), exact, strict=True):
        assert np.linalg.norm(found - expected) <= 0.02 * np.linalg.norm(expected)
