"""EAGLE-3, DFlash and DSpark, against what speculators computed on checkpoints of its own."""

import functools
import json
import shutil
from unittest import mock

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import jaxllm
from jaxllm import drafters
from jaxllm.engine import buckets
from jaxllm.speculative.learned.dflash import DFlash
from tests import models
from tests.models import exhaustive, slow

FOLDER, PROMPT, DRAFTS = models.REFERENCE / "drafters", 9, 3
NAMES = ["eagle3", "eagle3_normed", "dflash", "dspark"]
SIZES = {"page_size": 4, "max_batch_size": 8, "num_pages": 40, "max_num_tokens": 32}


@functools.cache
def reference(name):
    """The target, the drafter, the target's greedy text, and the logits for anchors from 1 on."""
    params = models.with_defaults(jaxllm.load(models.REFERENCE / "models/qwen3"))
    stored = np.load(FOLDER / name / "expected.npz")
    return params, drafters.load(params, FOLDER / name), stored["tokens"], stored["logits"]


def assert_logits(name, drafter):
    params, _, tokens, expected = reference(name)
    found = drafters.logits(params, drafter, tokens[None], 1 + np.arange(len(expected))[None])
    np.testing.assert_allclose(found[0], expected, atol=1e-4)


@pytest.mark.parametrize("name", [slow("eagle3"), slow("dspark"), *map(exhaustive, NAMES[1:3])])
def test_logits_are_those_of_speculators(name):
    assert_logits(name, reference(name)[1])


def oracle_rounds(name, start, count):
    """Up to its first wrong draft, a drafter has seen the text's own tokens."""
    _, _, tokens, logits = reference(name)
    anchor, rounds = start, 0
    while anchor < start + count - 1:
        right = logits[anchor - 1].argmax(axis=1) == tokens[anchor + 1 : anchor + 1 + DRAFTS]
        anchor, rounds = anchor + 1 + int(np.cumprod(right).sum()), rounds + 1
    return rounds


def rounds_of(engine, tokens, start, count, n=1):
    before = engine.stats.drafted_tokens
    done = engine.generate([tokens[:start].tolist()], max_new_tokens=count, n=n)
    assert models.tokens_of(done) == [tokens[start : start + count].tolist()] * n
    return (engine.stats.drafted_tokens - before) / DRAFTS / n


@pytest.mark.parametrize("name", [slow("eagle3_normed"), *map(exhaustive, ["eagle3", *NAMES[2:]])])
def test_a_greedy_run_takes_the_oracles_rounds(name):
    """Also on pages that were cached before another token, after chunks, and with `n`."""
    params, drafter, tokens, _ = reference(name)
    engine = jaxllm.Engine(params, draft=drafter, **SIZES)
    engine.generate([[*tokens[:8].tolist(), 1, 2]], max_new_tokens=2)
    assert rounds_of(engine, tokens, PROMPT, 33) == oracle_rounds(name, PROMPT, 33) < 24
    assert engine.stats.prefix_hit_tokens == 8
    assert rounds_of(engine, tokens, 22, 20, n=3) == oracle_rounds(name, 22, 20)
    engine.sleep()
    assert rounds_of(engine, tokens, 34, 8) == oracle_rounds(name, 34, 8)


@pytest.mark.slow
def test_a_whole_block_attends_through_the_pages_as_it_does_in_training(monkeypatch):
    params, drafter, tokens, _ = reference("dflash")
    drafter, drafted, real = drafter.replace(num_drafts=drafter.most_drafts), {}, DFlash.predict
    expected = drafters.logits(params, drafter, tokens[None], np.arange(len(tokens))[None])[0]

    def note(active, anchor, logits):
        drafted.update({int(anchor): logits} if active else {})

    def predict(self, net, past, *args):
        logits, drafts = real(self, net, past, *args)
        assert past.can_hold(self.block_size)
        jax.debug.callback(note, past.sequences.active[0], past.positions[0], logits[0])
        return logits, drafts

    monkeypatch.setattr(DFlash, "predict", predict)
    engine = jaxllm.Engine(params, draft=drafter, **SIZES | {"max_num_tokens": 48})
    rounds_of(engine, tokens, PROMPT, 20)
    assert len(drafted) >= 4
    for anchor, logits in drafted.items():
        np.testing.assert_allclose(logits, expected[anchor], atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.all_shapes
@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_drafter_keeps_up_while_the_batch_is_too_large_for_drafts(name, monkeypatch):
    monkeypatch.setattr(buckets, "DECODE_ROWS", (1, 8))
    params, drafter, tokens, _ = reference(name)
    engine = jaxllm.Engine(params, draft=drafter, **SIZES | {"max_num_tokens": 12})
    engine.add([3], max_new_tokens=10)
    engine.add(tokens[:PROMPT].tolist(), max_new_tokens=33)
    updates = models.drain(engine)
    assert updates[-1].completion.token_ids == tokens[PROMPT : PROMPT + 33].tolist()
    assert engine.stats.drafted_tokens == DRAFTS * oracle_rounds(name, PROMPT + 9, 24)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_on_a_mesh_and_in_rollout(params, folder, kind):
    """The drafter borrows a head that the mesh divides."""
    sharded = jaxllm.load(folder, dtype="float32", mesh=jax.make_mesh((2, 2), ("data", "model")))
    prompts, key = np.array(models.prompts(7, 7)), jax.random.key(0)
    asked = {"max_new_tokens": 30, "n": 2, "temperature": 2.0, "ignore_eos": True}

    def results(params):
        drafter = drafters.init(params, key, kind=kind, num_drafts=DRAFTS, num_layers=1)
        engine = jaxllm.Engine(params, draft=drafter, **SIZES)
        done = engine.generate(prompts.tolist(), seed=0, **asked)
        out = jaxllm.rollout(params, prompts, [7, 5], key, draft=drafter, **asked)
        logits = drafters.logits(params, drafter, prompts, [[2], [4]])
        return engine.stats.accepted_tokens, np.array(models.tokens_of(done)), out.tokens, logits

    found, expected = results(sharded), results(params)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), found, expected)
    plain = jaxllm.rollout(params, prompts, [7, 5], key, **asked)
    assert found[0] and np.array_equal(found[2], plain.tokens)


@pytest.mark.exhaustive
def test_a_quantised_target_in_bfloat16_with_master_weights():
    config = models.tiny(hidden_size=128, intermediate_size=128).config
    params = jaxllm.init(config, jax.random.key(0), quantize="int4")
    drafter = drafters.init(params, jax.random.key(1), num_layers=1, token_ids=range(0, 258, 2))
    options = {"max_new_tokens": 30, "temperature": 1, "seed": 0, **SIZES}
    found, expected = (
        jaxllm.generate(params, [[1, 2]], draft=x, **options) for x in (drafter, None)
    )
    assert models.tokens_of(found) == models.tokens_of(expected)
    out = jaxllm.rollout(
        params, [[1]], [1], jax.random.key(0), max_new_tokens=9, draft=drafter, dtype="bfloat16"
    )
    assert out.lengths.tolist() == [9]


@pytest.mark.parametrize("kind", [slow("dflash"), exhaustive("eagle3"), exhaustive("dspark")])
def test_a_trained_drafter_is_swapped_in_without_compiling(kind, compilations):
    params, _, tokens, _ = reference("dflash")
    anchors, optimizer = np.arange(0, 44)[None], optax.adam(0.01)
    wanted = tokens[anchors[..., None] + 1 + np.arange(DRAFTS)]

    @jax.jit
    def train(drafter, state):
        def loss(drafter):
            logits = drafters.logits(params, drafter, tokens[None], anchors)
            return optax.softmax_cross_entropy_with_integer_labels(logits, wanted).mean()

        changes, state = optimizer.update(jax.grad(loss)(drafter), state)
        return optax.apply_updates(drafter, changes), state

    drafter = drafters.init(params, jax.random.key(0), kind=kind, num_drafts=DRAFTS, num_layers=1)
    engine, state = jaxllm.Engine(params, draft=drafter, **SIZES), optimizer.init(drafter)
    before = rounds_of(engine, tokens, PROMPT, 33)
    for _ in range(150):
        drafter, state = train(drafter, state)
    compilations.clear()
    engine.update_params(params, draft=drafter)
    assert rounds_of(engine, tokens, PROMPT, 33) == 32 / (1 + DRAFTS) < before and not compilations
    with pytest.raises(ValueError, match="new drafter must have the kind"):
        engine.update_params(params, draft=drafter.replace(num_drafts=2))


@pytest.mark.parametrize("name", NAMES)
def test_it_saves_what_it_loaded(name, tmp_path):
    params, drafter, *_ = reference(name)
    drafters.save(drafter, tmp_path / name)
    jax.tree.map(np.testing.assert_array_equal, drafters.load(params, tmp_path / name), drafter)
    ours, theirs = (
        safetensors.numpy.load_file(x / name / "model.safetensors") for x in (tmp_path, FOLDER)
    )
    for tensor in (tensor for tensor in theirs if not tensor.startswith("confidence_head")):
        np.testing.assert_array_equal(ours[tensor], theirs[tensor], strict=True)


def rewritten(tmp_path, name, change, rename=lambda name: name):
    folder = shutil.copytree(FOLDER / name, tmp_path / name, dirs_exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(change(json.loads((folder / "config.json").read_text())))
    )
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(
        {rename(n): x for n, x in tensors.items() if rename(n)}, folder / "model.safetensors"
    )
    return folder


def test_the_other_formats(tmp_path):
    def flat(architecture, **own):
        return lambda values: (
            values["transformer_layer_config"] | {"architectures": [architecture]} | own
        )

    block = {"mask_token_id": 5, "target_layer_ids": [0, 1]}
    markov = {"block_size": 3, "markov_rank": 4, "sliding_window_non_causal": True}
    for name, change in [
        (
            "dflash",
            flat("DFlashDraftModel", block_size=5, dflash_config=block, auto_map={"a": "b"}),
        ),
        ("dflash", flat("DFlashDraftModel", dflash_config=block | {"block_size": 5})),
        ("dspark", flat("Qwen3DSparkModel", **block, **markov)),
    ]:
        params, expected, *_ = reference(name)
        found = drafters.load(params, rewritten(tmp_path, name, change), num_drafts=DRAFTS)
        jax.tree.map(np.testing.assert_array_equal, found, expected)

    def as_in_the_original(name):
        return (
            None if "fc_norm" in name or "embed" in name else name.replace("layers.0", "midlayer")
        )

    folder = rewritten(tmp_path, "eagle3", flat("LlamaForCausalLMEagle3"), as_in_the_original)
    deep = models.abstract(jaxllm.Config(**vars(params.config) | {"num_hidden_layers": 12}))
    found, expected = drafters.load(deep, folder, dtype="float32"), reference("eagle3")[1]
    assert (found.taps, found.vocabulary, found.fc_norm) == ((2, 6, 9), expected.vocabulary, False)
    jax.tree.map(np.testing.assert_array_equal, *(x.weights["layer_0"] for x in (found, expected)))
    assert drafters.load(deep, folder, dtype="float32", taps=[1, 2, 3]).taps == (1, 2, 3)

    # As SGLang reads them, these ids name the layers' outputs.
    own = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 5, 7]}, "draft_vocab_size": 32}
    for change in (flat("LlamaForCausalLM", **own), flat("Eagle3LlamaForCausalLM", **own)):
        folder = rewritten(tmp_path, "eagle3", change, as_in_the_original)
        assert drafters.load(deep, folder, dtype="float32").taps == (2, 6, 8)
    change = flat("DFlashDraftModel", dflash_config=block, is_causal=False)
    assert drafters.load(params, rewritten(tmp_path, "dflash", change)).sliding_window_non_causal


def test_a_block_gives_as_many_drafts_as_it_can(params, tmp_path):
    drafter = drafters.init(params, jax.random.key(0), block_size=np.int64(4), num_layers=1)
    drafters.save(drafter, tmp_path / "drafter")
    assert drafters.load(params, tmp_path / "drafter").num_drafts == drafter.num_drafts == 3


@pytest.mark.slow
def test_training_sees_no_further_back_than_a_windowed_target_keeps():
    params, (text,) = models.tiny(sliding_window=8), models.prompts(40)
    whole, cut = (
        drafters.logits(params, drafter, [text], [[30]])
        for window in (None, 7)
        for drafter in [
            drafters.init(
                params, jax.random.key(0), kind="eagle3", sliding_window=window and window + 1
            )
        ]
    )
    np.testing.assert_allclose(whole[0, 0, 0], cut[0, 0, 0], atol=1e-5)


def test_an_engine_casts_its_drafter_once():
    target, drafter, *_ = reference("dflash")
    kind = type(drafter)
    with mock.patch.object(kind, "astype", autospec=True, side_effect=kind.astype) as cast:
        jaxllm.Engine(target, draft=drafter, **SIZES)
    assert cast.call_count == 1


def test_refusals(params, tmp_path):
    target, drafter, tokens, _ = reference("dflash")
    key = jax.random.key(0)

    def changed(name, rename=lambda name: name, **values):
        return drafters.load(target, rewritten(tmp_path, name, lambda old: old | values, rename))

    for call, message in [
        (lambda: drafters.load(params, FOLDER / "dflash"), "another model: its vocab_size is"),
        (lambda: jaxllm.Engine(params, draft=drafter), "another model: its vocab_size is"),
        (lambda: drafters.load(target, models.REFERENCE / "models/qwen3"), "jaxllm.DraftModel"),
        (lambda: changed("dflash", aux_hidden_state_layer_ids=[1, 3]), "taps must be at most 2"),
        (lambda: changed("dflash", mask_token_id=None), "lacks mask_token_id"),
        (lambda: changed("dflash", speculators_model_type="mtp"), "must be one of 'eagle3'"),
        (lambda: changed("dspark", markov_head_type="rnn"), "markov_head_type must be"),
        (lambda: changed("dflash", lambda name: name != "fc.weight" and name), "lacks fc.weight"),
        (lambda: changed("dflash", transformer_layer_config=[1]), "must be an object"),
        (lambda: changed("dflash", is_causal=True), "only a layer with a window"),
        (lambda: drafters.load(target, FOLDER / "dflash", taps=[1]), "reads 2 layers"),
        (lambda: jaxllm.load(FOLDER / "dflash"), "jaxllm.drafters.load"),
        (lambda: drafter.replace(num_drafts=5), "at most 4 drafts"),
        (
            lambda: jaxllm.Engine(target, draft=drafter, sparse=jaxllm.SnapKV()),
            "policy that evicts",
        ),
        (lambda: drafters.init(target, key, kind="eagle3", num_layers=2), "must have one layer"),
        (lambda: drafters.init(target, key, markov_rank=2), "unknown option of dflash"),
        (lambda: drafters.init(target, key, token_ids=[1, 1]), "distinct ids"),
        (lambda: drafters.logits(target, drafter, tokens[None], [[48]]), "anchors must lie in"),
        (lambda: drafters.save(jaxllm.NGram(), tmp_path / "out"), "must come from jaxllm.drafters"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.exhaustive
def test_the_command_takes_a_learned_drafter(params, folder, cli, tmp_path):
    drafters.save(drafters.init(params, jax.random.key(0), kind="eagle3"), tmp_path / "drafter")
    plain, drafted = (
        cli("generate", folder, "Hi", "--max-new-tokens=9", *flags)
        for flags in ([], ["--draft", tmp_path / "drafter", "--num-drafts=2"])
    )
    assert (drafted.status, drafted.out) == (plain.status, plain.out) and plain.out.strip()
