"""`max_num_tokens`, `n` and `loss` change no value and no gradient. `kl_divergence` is here too."""

import functools

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.core.packing import Packing
from tests import models
from tests.models import exhaustive, slow
from tests.research.test_score import assert_trees_close

# The second group has a row with another prompt, and the third a row that is all prompt.
PROMPTS, LENGTHS = np.repeat([9, 12, 5], 3), np.array([20, 10, 15, 14, 20, 13, 5, 8, 0])
PROMPTS[8], TOKENS = 0, np.array(models.prompts(*[20] * 9)) % 64
for row, length in enumerate(PROMPTS):
    TOKENS[row, :length] = TOKENS[row // 3 * 3, :length]
TOKENS[4, 6] += 1
ADVANTAGES = np.linspace(-1, 2, 9, dtype="f")[:, None]
SMALLEST_FOR_KERNELS = {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
ALL = {"return_entropy": True, "return_greedy": True, "top_logprobs": 3}


def terms(logprobs, entropy=0.0, greedy=None, top=None):
    return ADVANTAGES * logprobs + 0.3 * entropy + (top.logprobs[..., 1] if top else 0)


def differentiated(score, trained, summed=False, **options):
    """The loss and its gradient, with traced lengths, and the results unless the loss is summed."""

    def loss(trained, tokens, lengths):
        if summed:
            return 2 * score(trained, tokens, lengths, loss=terms, **options), None
        found = score(trained, tokens, lengths, **options)
        return 2 * terms(*found if isinstance(found, tuple) else [found]).sum(), found

    return jax.jit(jax.value_and_grad(loss, has_aux=True))(trained, TOKENS, LENGTHS)


def check(trained, score=jaxllm.score, summed=False, packing=None, **options):
    packing = packing or {"max_num_tokens": 32, "n": 3}
    (total, results), gradient = differentiated(score, trained, summed, **options, **packing)
    (expected, padded), exact = differentiated(score, trained, **options)
    assert_trees_close((total, gradient), (expected, exact), atol=5e-4, rtol=1e-4)
    if not summed:
        assert_trees_close(results, padded, atol=1e-4)


@pytest.mark.slow
def test_all_results_and_their_gradient(params):
    check(params, prompt_lengths=PROMPTS, temperature=0.7, **ALL)


@pytest.mark.parametrize(
    "name",
    [
        slow("gpt_oss"),
        *map(exhaustive, ["gemma2", "deepseek_v2", "longrope", "dynamic", "mistral"]),
        *map(exhaustive, ["qwen3_5_moe", "lfm2", "gemma4_shared", "gemma4_moe"]),
    ],
)
def test_a_summed_loss(name):
    check(models.with_fading(models.reference(name)[0]), summed=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "packing", [{"max_num_tokens": 1}, {"max_num_tokens": 10**6}, {"n": 3}, {"n": 9}]
)
def test_sizes(params, packing):
    check(params, packing=packing, remat=True)


@pytest.mark.exhaustive
def test_documents(params):
    check(params, packing={"max_num_tokens": 30}, segment_ids=TOKENS.cumsum(axis=1) // 150)


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.exhaustive
def test_an_adapter_on_a_quantised_base_on_a_mesh(summed):
    config = models.tiny(hidden_size=128, intermediate_size=256).config
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    base = jaxllm.init(config, jax.random.key(0), mesh=mesh, quantize="int4")
    adapter = jax.tree.map(lambda x: x + 0.01, jaxllm.lora.init(base, jax.random.key(1), rank=2))

    def score(adapter, *inputs, **options):
        found = jaxllm.score(base.with_adapter(adapter), *inputs, **options)
        return jax.sharding.reshard(found, jax.NamedSharding(mesh, jax.P()))

    check(adapter, score, summed)


@pytest.mark.exhaustive
def test_the_gradient_reaches_what_a_hook_or_the_loss_closes_over(params):
    def loss(vector, **options):
        steered = params.with_hooks({0: lambda hidden, _: hidden + vector})
        return jaxllm.score(steered, TOKENS, LENGTHS, loss=lambda x: x * vector[0], **options)

    found, expected = (
        jax.grad(functools.partial(loss, **options))(jnp.ones(32)) for options in ({"n": 3}, {})
    )
    assert_trees_close(found, expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("n", [1, 4, 16])
def test_every_row_gets_room_of_its_own(n):
    plan, rng = jax.jit(Packing.plan, static_argnums=(2, 3, 4)), np.random.default_rng(0)
    for _ in range(50):
        lengths = rng.integers(rng.choice([0, 28]), 31, 32, "int32")
        common = np.minimum(lengths, rng.integers(0, 31, 32 // n, "int32").repeat(n))
        found = jax.device_get(plan(lengths, common, n, 40, 30))
        assert (found.shared <= common).all() and (n > 1 or not found.shared.any())
        for bin_ in range(found.bins.max() + 1):
            rows = found.order[found.bins[found.order] == bin_]
            ends = np.cumsum((lengths - found.shared)[rows])
            assert found.starts[rows].tolist() == [0, *ends[:-1]] and ends[-1] <= 40
            assert lengths[rows].sum() <= max(found.keys, 40)


def test_groups_fill_their_bins():
    """Each takes 100 + 4 * 25 tokens, so two fit in a bin."""
    found = Packing.plan(jnp.full(16, 125), jnp.full(16, 100), 4, 400, 125)
    assert found.bins.tolist() == [0] * 8 + [1] * 8


@pytest.mark.slow
def test_the_memory_does_not_follow_the_batch():
    config = models.tiny(intermediate_size=512).config

    def temporaries(batch):
        def loss(params, tokens, lengths):
            return jaxllm.score(params, tokens, lengths, max_num_tokens=512).sum()

        inputs = models.abstract(config), np.ones((batch, 256), int), np.ones(batch, int)
        return jax.jit(jax.grad(loss)).lower(*inputs).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(64) < 1.1 * temporaries(4)


@pytest.mark.parametrize("form", [slow("packed"), *map(exhaustive, ["padded", "mesh"])])
def test_kl_divergence(params, form, tmp_path):
    """The teacher has another width, and a head that a mesh does not divide."""
    teacher = jaxllm.init(
        jaxllm.Config(
            vocab_size=models.VOCAB,
            hidden_size=64,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=2,
            tie_word_embeddings=True,
        ),
        jax.random.key(1),
    )
    both = params, jax.tree.map(lambda x: 4 * x, teacher)

    def from_logits(both, tokens, lengths):
        own, other = (jax.nn.log_softmax(jaxllm.forward(p, tokens)[:, :-1] / 2) for p in both)
        return (jnp.exp(own) * (own - other)).sum(axis=2) * (jnp.arange(1, 20) < lengths[:, None])

    expected = differentiated(from_logits, both)
    if form == "mesh":
        mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
        for name, one in zip("ab", both, strict=True):
            jaxllm.save(one, tmp_path / name)
        both = [jaxllm.load(tmp_path / name, dtype="float32", mesh=mesh) for name in "ab"]
    options = {"temperature": 2} | ({} if form == "padded" else {"max_num_tokens": 32, "n": 3})
    found = differentiated(lambda both, *x: jaxllm.kl_divergence(*both, *x, **options), both)
    assert_trees_close(found, expected, atol=5e-4, rtol=1e-4)


@pytest.mark.slow
def test_top_logprobs_and_their_gradient(params):
    def from_logits(params, tokens, lengths):
        top = jax.lax.top_k(jax.nn.log_softmax(jaxllm.forward(params, tokens)[:, :-1]), 3)
        top = [x * (jnp.arange(1, 20) < lengths[:, None])[..., None] for x in top]
        return top[0].sum(), top

    def from_score(*inputs):
        _, top = jaxllm.score(*inputs, top_logprobs=3)
        return top.logprobs.sum(), top

    found, expected = (
        jax.jit(jax.grad(f, has_aux=True))(params, TOKENS, LENGTHS)
        for f in (from_score, from_logits)
    )
    assert_trees_close(found, expected, atol=5e-4, rtol=1e-4)


def test_bad_arguments(params):
    for message, options in {
        "9 rows do not make groups of n=2": {"n": 2},
        "max_num_tokens must be at least 1": {"max_num_tokens": 0},
        "n is for rows that share a prompt": {"n": 3, "segment_ids": TOKENS},
        "top_logprobs must be at most 258": {"top_logprobs": 259},
        "loss must be a function": {"loss": 1},
        "loss must return a term for each token": {"loss": jnp.sum},
        "sparse cannot go with": {"n": 3, "sparse": jaxllm.RocketKV()},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            jaxllm.score(params, TOKENS, LENGTHS, **options)
    with pytest.raises(ValueError, match="vocabularies must be alike"):
        jaxllm.kl_divergence(params, models.reference("qwen2")[0], TOKENS, LENGTHS)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "moe", [None, jaxllm.MoEConfig(num_experts=2, experts_per_token=2, intermediate_size=128)]
)
def test_on_the_kernels(moe):
    """Every token takes both experts, so that rounding changes no choice."""
    params = models.tiny(hidden_size=128, head_dim=64, sliding_window=200, moe=moe)
    tokens, lengths = np.array(models.prompts(*[700] * 8)), np.arange(8) * 57 + 301
    tokens[:, :300] = tokens[::4, :300].repeat(4, axis=0)

    def results(**options):
        def loss(params, lengths):
            return jaxllm.score(params, tokens, lengths, loss=jnp.negative, **options)

        return jax.tree.leaves(jax.jit(jax.grad(loss))(params, lengths))

    with jax.default_matmul_precision("highest"):
        exact = results(backend="xla")
    packed = results(backend="mosaic", dtype="float16", n=4, max_num_tokens=1024)
    for found, expected in zip(packed, exact, strict=True):
        assert np.linalg.norm(found - expected) <= 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("options", [slow({"n": 3, "max_num_tokens": 64}), exhaustive({})])
def test_the_gradient_lowers_for_hopper(options):
    """Neither the vocabulary nor the tokens are a whole number of tiles."""
    config = jaxllm.Config(vocab_size=328, qk_norm=True, **SMALLEST_FOR_KERNELS)

    def loss(params):
        return jaxllm.score(params, TOKENS, LENGTHS, loss=terms, backend="mosaic", **options)

    lowered = (
        jax.jit(jax.grad(loss)).trace(models.abstract(config)).lower(lowering_platforms=("cuda",))
    )
    for name in ("matmul_logsumexp", "split_and_rotate_gradient", "keys_gradient"):
        assert name in lowered.as_text()


@pytest.mark.parametrize(
    "backend", [exhaustive("interpret"), pytest.param("mosaic", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("options", [{"max_num_tokens": 64}, {}], ids=["packed", "padded"])
def test_bfloat16_on_the_kernels_is_as_close_as_in_xla(backend, options):
    config = jaxllm.Config(vocab_size=328, qk_norm=True, logits_scaling=0.5, **SMALLEST_FOR_KERNELS)
    params = jax.tree.map(lambda x: x * 4, jaxllm.init(config, jax.random.key(0), dtype="float32"))

    def gradient(**options):
        found = differentiated(jaxllm.score, params, True, temperature=0.7, **options)
        return jax.flatten_util.ravel_pytree(found)[0]

    with jax.default_matmul_precision("highest"):
        exact = gradient(backend="xla")
    ours, peer = (gradient(backend=name, dtype="bfloat16", **options) for name in (backend, "xla"))
    assert np.linalg.norm(ours - exact) < 1.5 * np.linalg.norm(peer - exact)


@pytest.mark.parametrize("options", [slow({}), exhaustive({"max_num_tokens": 32})])
def test_the_loss_is_read_afresh_in_each_call(params, options):
    held = {}

    def loss(logprobs):
        return held["factor"] * logprobs

    def both(factor):
        found = []
        for held["factor"] in (factor, -2 * factor):
            found.append(jaxllm.score(params, TOKENS, LENGTHS, loss=loss, **options))
        return found

    for first, second in (both(1.0), jax.jit(both)(1.0)):
        np.testing.assert_allclose(second, -2 * first, rtol=1e-6)


@pytest.mark.exhaustive
def test_a_loss_that_is_nan_on_zeros_and_a_scaled_one_in_float16(params):
    def gradient(**options):
        def loss(params, factor):
            mean = lambda x: factor * x.sum(axis=1) / (x != 0).sum(axis=1)  # noqa: E731
            return 2.0**16 * jaxllm.score(params, TOKENS[:8], LENGTHS[:8], loss=mean, **options)

        return jax.flatten_util.ravel_pytree(jax.jit(jax.grad(loss, (0, 1)))(params, 1e-6))[0]

    exact = gradient()
    np.testing.assert_allclose(gradient(max_num_tokens=32)[-1], exact[-1], rtol=1e-5)
    errors = gradient(max_num_tokens=32, dtype="float16") - exact
    assert np.linalg.norm(errors[:-1]) < 0.02 * np.linalg.norm(exact[:-1])
