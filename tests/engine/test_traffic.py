"""The engine's property test: under any traffic, each sample has the logprobs that it has alone.

Requests arrive while others run, share prefixes, have several samples, end at end tokens and stop
strings that the host cannot foresee, and are cancelled, preempted and restarted.
"""

import collections
import dataclasses
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.core import step
from jaxllm.engine import buckets, waiting
from jaxllm.models.params import cast
from tests import models
from tests.models import exhaustive, slow

SIZES = {**models.SMALL_POOL, "max_num_tokens": 16, "steps_per_launch": 4}
LONGEST = 64  # tokens of a prompt and its output, beyond any stem
STEM = 384  # tokens with which all prompts begin, where pages are read together
SNAP = jaxllm.SnapKV(window_size=4, kernel_size=3, prompt_budget=12)
ROCKET = jaxllm.RocketKV(window_size=4, kernel_size=3, prompt_budget=12, topk=3, evict_every=9)
ADAPTIVE = jaxllm.SnapKV(window_size=3, kernel_size=1, prompt_budget=0.4, adaptive_heads=True)
H2O = jaxllm.H2O(window_size=3, prompt_budget=12, evict_every=5, adaptive_heads=True)
KVZIP = jaxllm.KVzip(prompt_budget=0.5, reconstruction=jaxllm.Reconstruction(chunk_size=16))


def reference(name):
    """With the byte tokenizer for stop strings, and without the checkpoint's own end token."""
    return models.with_defaults(models.reference(name)[0]).replace(
        tokenizer=models.byte_tokenizer()
    )


def for_kernels(**changes):
    return models.tiny(dtype="float16", hidden_size=256, intermediate_size=256, **changes)


def hybrid_for_kernels():
    net = jaxllm.DeltaNetConfig(num_key_heads=2, num_value_heads=4)
    return for_kernels(layers=[jaxllm.LayerSpec(recurrent=True), jaxllm.LayerSpec()], delta_net=net)


def drafted(params, drafter, **options):
    return params, {"draft": jaxllm.DraftModel(drafter, **options), "max_num_tokens": 32}


def learned(params, kind, **options):
    """With its random weights, only the shared noise gets drafts accepted."""
    drafter = jaxllm.drafters.init(params, jax.random.key(0), kind=kind, num_drafts=2, **options)
    return params, {"draft": drafter, "max_num_tokens": 32}


def on_kernels(params, options):
    return params, options | {"backend": "mosaic", "page_size": 16, "num_pages": 10}


def with_stem(params, options):
    sizes = {"page_size": 16, "num_pages": 70, "max_num_tokens": 128, "max_seq_len": STEM + LONGEST}
    return params, options | sizes | {"stem": STEM}


def invariant(params, options):
    return cast(params, jnp.dtype("bfloat16")), options | {"batch_invariant": True}


@pytest.fixture(autouse=True)
def small_sizes_count_as_large(monkeypatch):
    monkeypatch.setattr(waiting, "PREFIX_STEP", 8)
    monkeypatch.setattr(buckets, "CASCADE_SLOTS", STEM)
    monkeypatch.setattr(step, "LONG_STEP", 48)


# Each gives a model, and the engine's options beyond `SIZES`.
FORMS = {
    "plain": lambda: (models.tiny(), {}),
    "window": lambda: (models.tiny(sliding_window=12), {"num_pages": 10}),
    "some windows": lambda: (reference("qwen2_mixed"), {}),
    "latent": lambda: (reference("deepseek_v3"), {}),
    "ngram": lambda: (models.tiny(), {"draft": jaxllm.NGram(3), "max_num_tokens": 32}),
    "chain": lambda: drafted(models.tiny(), models.similar(models.tiny()), num_drafts=3),
    "tree": lambda: drafted(models.tiny(), models.similar(models.tiny()), tree=(2, 1)),
    "windowed tree": lambda: drafted(reference("olmo3"), reference("mistral"), tree=(2, 1)),
    "eviction": lambda: (models.tiny(), {"sparse": SNAP, "page_size": 4}),
    "selection and evict_every": lambda: (
        models.tiny(),
        {"sparse": ROCKET},
    ),
    "adaptive": lambda: (
        reference("qwen2_mixed"),
        {"sparse": ADAPTIVE, "page_size": 4, "num_pages": 24},
    ),
    "h2o": lambda: (models.tiny(), {"sparse": H2O, "draft": jaxllm.NGram(2)}),
    "kvzip": lambda: (models.tiny(), {"sparse": KVZIP, "warm": True}),
    "score_mod": lambda: drafted(models.with_fading(models.tiny()), models.tiny(), tree=(2, 1)),
    "latent score_mod": lambda: (models.with_fading(reference("deepseek_v3")), {}),
    "eagle3": lambda: learned(reference("qwen2_mixed"), "eagle3"),
    "dspark": lambda: learned(
        models.tiny(sliding_window=12), "dspark", num_layers=1, markov_rank=4
    ),
    "hybrid": lambda: drafted(hybrid := reference("qwen3_5"), models.similar(hybrid), num_drafts=2),
    "convolutions": lambda: (reference("lfm2"), {}),
    "evicting hybrid": lambda: (
        reference("qwen3_next"),
        {"sparse": SNAP, "page_size": 4, "num_pages": 24},
    ),
    "hybrid dflash": lambda: learned(reference("qwen3_5_moe"), "dflash", num_layers=1),
    "shared keys": lambda: (reference("gemma4_shared"), {"draft": jaxllm.NGram(2)}),
    "shared keys, adaptive": lambda: (reference("gemma4_shared"), {"sparse": H2O}),
    "long steps": lambda: (reference("gemma4_shared"), {"max_num_tokens": 48}),
    "warm": lambda: (models.tiny(), {"warm": True}),
    "stem": lambda: with_stem(models.tiny(), {}),
    "invariant": lambda: invariant(
        *drafted(windows := reference("qwen2_mixed"), models.similar(windows), num_drafts=2)
    ),
    "invariant experts": lambda: invariant(
        *with_stem(models.with_adapter(reference("qwen3_moe")), {"warm": True})
    ),
    "invariant on kernels": lambda: invariant(
        *with_stem(*on_kernels(*drafted(models.with_adapter(for_kernels()), for_kernels())))
    ),
    "invariant heads of 128 on kernels": lambda: invariant(
        *with_stem(*on_kernels(for_kernels(head_dim=128), {}))
    ),
    "cascade on kernels": lambda: with_stem(*on_kernels(for_kernels(), {})),
    "tree and cascade on kernels": lambda: with_stem(*FORMS["tree on kernels"]()),
    "latent cascade on kernels": lambda: with_stem(
        *on_kernels(
            for_kernels(
                latent=jaxllm.LatentConfig(),
                head_dim=64,
                num_attention_heads=16,
                num_key_value_heads=16,
            ),
            {},
        )
    ),
    "score_mod on kernels": lambda: on_kernels(
        *drafted(models.with_fading(for_kernels()), for_kernels(), tree=(2, 1))
    ),
    "eagle3 on kernels": lambda: on_kernels(*learned(for_kernels(), "eagle3")),
    "dflash on kernels": lambda: on_kernels(*learned(for_kernels(), "dflash", num_layers=2)),
    "hybrid on kernels": lambda: on_kernels(
        *drafted(hybrid_for_kernels(), for_kernels(), num_drafts=2)
    ),
    "hybrid on kernels, without drafts": lambda: on_kernels(hybrid_for_kernels(), {}),
    "heads of 512 on kernels": lambda: on_kernels(for_kernels(head_dim=512), {}),
    "kernels": lambda: on_kernels(for_kernels(), {}),
    "tree on kernels": lambda: on_kernels(
        *drafted(for_kernels(), models.similar(for_kernels()), tree=(2, 1))
    ),
}


def random_request(rng, texts, vocab, warm, cuts):
    """A warm engine holds back the first that ask for further scores, until it has compiled."""
    prompt = rng.choice(texts)[: len(texts[0]) - 36 + rng.randint(0, 36)]
    prompt += [rng.randrange(vocab) for _ in range(rng.randint(not prompt, 6))]
    stops = [chr(rng.randrange(1, vocab)) for _ in range(rng.choice([0, 0, 6]))]
    sampling = jaxllm.Sampling(
        max_new_tokens=rng.randint(1, LONGEST - 42),
        temperature=rng.choice([0, 0.7, 1, 1.5]),
        top_p=rng.choice([1, 0.9]),
        seed=rng.randrange(1000),
        n=rng.choice([1, 1, 1, 3]),
        stop_token_ids=rng.sample(range(vocab), rng.choice([0, 4, 16, 24])),  # the device knows 16
        stop=stops,
        suppress_tokens=range(128, models.VOCAB) if stops else (),  # so that each token is a letter
        logprobs=True,
        top_logprobs=2 if warm and len(prompt) % 7 == 0 else None,
        prompt_logprobs=warm and len(prompt) % 9 == 0,
        cache_salt=[None, None, "one", "another"][len(prompt) % 4],
        evict_at=19 if cuts and len(prompt) >= 19 and len(prompt) % 3 else None,
    )
    return prompt, sampling


def preempt_the_newest(scheduler):
    """Between two launches, only a request that decodes would wait for its last tokens."""
    if (newest := next(reversed(scheduler.running), None)) and newest.steps_in_flight:
        scheduler.preempt(newest)


def traffic(engine, num_samples, seed, stem, warm, cuts):
    """Returns each sample's settings, index and completion."""
    rng, vocab = random.Random(seed), min(engine.params.config.vocab_size, 128)
    first = [rng.randrange(vocab) for _ in range(stem)]
    texts = [first + [rng.randrange(vocab) for _ in range(36)] for _ in range(3)]
    asked, streamed, done, running = {}, collections.defaultdict(list), [], 0
    while len(done) + running < num_samples or engine.busy:
        while len(done) + running < num_samples and rng.random() < 2 / (running + 3):
            prompt, sampling = random_request(rng, texts, vocab, warm, cuts)
            asked[engine.add(prompt, sampling=sampling)] = sampling
            running += sampling.n
        if asked and rng.random() < 0.05:
            engine.cancel(max(max(asked) - rng.randrange(4), 0))
        if rng.random() < 0.005:
            engine.sleep()
        if len(done) % 50 == 49:
            engine.update_params(engine.params, keep_cache=True)
        if rng.random() < 0.03:  # under `evict_every`, a full pool seldom does it
            preempt_the_newest(engine._loop.scheduler)
        for update in engine.step(rng.choice([1, None])):
            streamed[update.request_id, update.sample] += update.token_ids
            if completion := update.completion:
                assert streamed.pop((update.request_id, update.sample)) == completion.token_ids
                done.append((asked[update.request_id], update.sample, completion))
                running -= 1
    assert not running and engine.stats.pages_in_use == 0
    return done


def assert_ends_in_time(sampling, done):
    ends = [t in sampling.stop_token_ids or chr(t) in sampling.stop for t in done.token_ids]
    assert not any(ends[:-1]) and any(ends) == (done.finish_reason == "stop")
    assert (len(ends) == sampling.max_new_tokens) == (done.finish_reason == "length") or any(ends)


def errors_beside_forward(params, samples, stem):
    """How far each sample's logprobs lie from `forward`'s, and a greedy one's from the top."""
    for some in itertools.batched(samples, 64):
        tokens = np.zeros((64, stem + LONGEST), np.int32)
        for row, (*_, done) in zip(tokens, some, strict=False):
            text = done.prompt_token_ids + done.token_ids
            row[: len(text)] = text
        with jax.default_matmul_precision("highest"):
            logits = np.asarray(jaxllm.forward(params, tokens, dtype="float32", backend="xla"))
        for own, (sampling, _, done) in zip(logits, some, strict=False):
            own = own[len(done.prompt_token_ids) - 1 :][: len(done.token_ids)]
            own = own[:, : 128 if sampling.suppress_tokens else None] / (sampling.temperature or 1)
            logprobs = own - np.logaddexp.reduce(own, axis=1, keepdims=True)
            expected = [logprobs[np.arange(len(own)), done.token_ids]]
            expected += [] if sampling.temperature else [logprobs.max(axis=1)]
            yield np.abs(np.array(expected) - done.logprobs).max(initial=0)


def errors_beside_running_alone(engine, samples):
    """A salt of its own keeps each run away from the pages of all others."""
    for salt, (sampling, index, done) in enumerate(samples):
        alone = dataclasses.replace(sampling, n=index + 1, cache_salt=str(salt))
        expected = engine.generate([done.prompt_token_ids], sampling=alone)[index]
        count = len(done.token_ids)
        assert done.token_ids == expected.token_ids[:count]
        yield np.abs(np.subtract(done.logprobs, expected.logprobs[:count])).max(initial=0)


def errors_beside_score(params, samples, stem):
    """Of the samples that suppress no token."""
    for temperature in {sampling.temperature for sampling, *_ in samples}:
        alike = [x for s, _, x in samples if s.temperature == temperature and not s.suppress_tokens]
        for some in itertools.batched(alike, 16):
            tokens = np.zeros((16, stem + LONGEST), np.int32)
            for row, done in zip(tokens, some, strict=False):
                text = done.prompt_token_ids + done.token_ids
                row[: len(text)] = text
            lengths, options = [tokens.shape[1]] * 16, {"temperature": temperature}
            scores = np.asarray(
                jaxllm.score(params, tokens, lengths, **options, batch_invariant=True)
            )
            for own, done in zip(scores, some, strict=False):
                own = own[len(done.prompt_token_ids) - 1 :][: len(done.token_ids)]
                yield np.abs(own - done.logprobs).max(initial=0)


def check(form, num_samples, seed=0, tolerance=1e-4):
    params, options = FORMS[form]()
    stem, warm = options.pop("stem", 0), options.pop("warm", False)
    engine = jaxllm.Engine(params, **SIZES | options)
    if warm:
        engine.warmup()
    cuts = "sparse" in options and not options["sparse"].evict_every
    samples = traffic(engine, num_samples, seed, stem, warm, cuts)
    assert engine._loop.runner._cascade or not stem or options.get("batch_invariant")
    stats, reasons = engine.stats, {done.finish_reason for *_, done in samples}
    assert stats.preemptions and stats.prefix_hit_tokens and len(reasons) == 3
    assert stats.accepted_tokens or "draft" not in options
    if options.get("batch_invariant"):
        alone = errors_beside_running_alone(engine, samples)
        errors, tolerance = np.array([*alone, *errors_beside_score(params, samples, stem)]), 0
    elif "sparse" in options:
        errors = np.array(list(errors_beside_running_alone(engine, samples)))
    else:
        errors = np.array(list(errors_beside_forward(params, samples, stem)))
    wrong = np.count_nonzero(~(errors <= tolerance))
    print(f"{form}: {wrong} of {len(samples)} wrong; the greatest error is {errors.max():.2g}")
    assert not wrong
    for sampling, _, done in samples:
        assert_ends_in_time(sampling, done)


@pytest.mark.parametrize(
    "form",
    [
        "plain",
        *map(slow, ["some windows", "chain", "warm"]),
        *map(slow, ["selection and evict_every", "adaptive", "hybrid", "invariant"]),
        *map(exhaustive, ["convolutions", "evicting hybrid", "hybrid dflash"]),
        *map(exhaustive, ["shared keys", "shared keys, adaptive", "long steps"]),
        *map(exhaustive, ["h2o", "kvzip", "invariant experts"]),
        *map(exhaustive, ["window", "ngram", "tree", "windowed tree", "eviction", "stem"]),
        *map(exhaustive, ["latent", "score_mod", "latent score_mod", "eagle3", "dspark"]),
    ],
)
def test_each_sample_is_right(form):
    check(form, 600 if form == "plain" else 250)


@pytest.mark.gpu
@pytest.mark.parametrize("form", [form for form in FORMS if "kernels" in form])
def test_each_sample_is_right_on_the_kernels(form):
    """The model is in float16, and the oracle in float32."""
    check(form, 1000 if "cascade" in form else 2000, tolerance=0.05)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", [form for form in FORMS if "kernels" not in form])
def test_the_long_form(form):
    check(form, 2000, seed=1)
