"""Drafters in the engine change how many steps it takes, and nothing else."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.core import step
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.sizing import choose_limits
from tests import models
from tests.models import exhaustive, similar, slow, tokens_of
from tests.sparse.test_engine import ROCKET
from tests.sparse.test_engine import SIZES as SPARSE_SIZES

(TEXT,) = models.prompts(60)
PROMPTS = [TEXT[:41], TEXT[:1], TEXT, TEXT[:6] * 5, TEXT[:41]]
SIZES = {
    "page_size": 8,
    "max_batch_size": 4,
    "max_seq_len": 128,
    "num_pages": 18,
    "max_num_tokens": 48,
}
ASKED = {"max_new_tokens": 50, "logprobs": True}


DRAFTERS = {
    "ngram": lambda params: jaxllm.NGram(),
    "chain": lambda params: jaxllm.DraftModel(similar(params), num_drafts=3),
    "tree": lambda params: jaxllm.DraftModel(similar(params), tree=(2, 2, 1)),
}


@pytest.fixture
def moved(monkeypatch):
    """A list that gains the number of rows that each rewind moves."""
    counts, keep_accepted = [], step.keep_accepted

    def spy(cache, tables, nodes, path, accepted):
        places = np.arange(path.shape[1])
        moves = (places < accepted[:, None]) & (tables[0].kv_lens[:, None] > 0) & (path != places)
        jax.debug.callback(counts.append, moves.sum())
        return keep_accepted(cache, tables, nodes, path, accepted)

    monkeypatch.setattr(step, "keep_accepted", spy)
    with models.traced_afresh():
        yield counts


def assert_like_plain(params, drafter, asked=ASKED, **options):
    plain = SPARSE_SIZES if "sparse" in options else models.SMALL_POOL
    expected = jaxllm.Engine(params, **plain | options).generate(PROMPTS, **asked)
    engine = jaxllm.Engine(params, draft=drafter, **SIZES | options)
    found = engine.generate(PROMPTS, **asked)
    assert tokens_of(found) == tokens_of(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)
        np.testing.assert_allclose(ours.logprobs or 0, theirs.logprobs or 0, atol=1e-4)
    stats = engine.stats
    assert 0 < stats.accepted_tokens < stats.drafted_tokens and stats.pages_in_use == 0
    return stats


@pytest.mark.parametrize("name", ["ngram", exhaustive("chain")])
def test_greedy_output_with_prefix_hits_and_preemption(params, name):
    stats = assert_like_plain(params, DRAFTERS[name](params))
    assert stats.preemptions and stats.prefix_hit_tokens
    assert_like_plain(params, DRAFTERS[name](params), {"max_new_tokens": 50})


@pytest.mark.exhaustive
def test_a_tree_moves_its_accepted_rows(params, moved):
    engine = jaxllm.Engine(params, draft=DRAFTERS["tree"](params), **SIZES)
    models.assert_greedy(params, engine.generate(PROMPTS, max_new_tokens=50))
    assert engine.stats.preemptions and engine.stats.prefix_hit_tokens and sum(moved) > 10


@pytest.mark.exhaustive
def test_a_chain_under_rocketkv(params):
    stats = assert_like_plain(params, DRAFTERS["chain"](params), sparse=ROCKET)
    assert stats.preemptions and stats.prefix_hit_tokens


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [None, ROCKET], ids=["dense", "rocketkv"])
def test_several_steps_in_a_launch_draw_the_same_tokens(params, sparse):
    def run(steps):
        options = SIZES | {"sparse": sparse, "steps_per_launch": steps}
        engine = jaxllm.Engine(params, draft=DRAFTERS["chain"](params), **options)
        done = engine.generate(PROMPTS[:2], max_new_tokens=30, temperature=0.8, seed=0)
        return tokens_of(done), engine.stats.accepted_tokens, engine.stats.drafted_tokens

    assert run(4) == run(1)


@pytest.mark.exhaustive
def test_a_tree_with_a_sliding_window_and_a_penalty():
    params = models.tiny(sliding_window=12)
    assert_like_plain(params, DRAFTERS["tree"](params), ASKED | {"repetition_penalty": 1.3, "n": 2})


@pytest.mark.exhaustive
def test_a_contiguous_cache_up_to_the_last_position(params):
    options = {"cache_layout": "contiguous", "max_seq_len": 128, "draft": DRAFTERS["tree"](params)}
    (done,) = jaxllm.generate(params, [TEXT], **options)
    assert len(done.token_ids) == 68
    models.assert_greedy(params, [done])


class Oracle(jaxllm.Drafter):
    """Drafts a known text, in the second branch."""

    text: jax.Array
    tree: tuple = (2, 1, 1, 1)
    nonsense: int = 10**6

    def propose(self, tokens, length):
        return jnp.full(8, self.nonsense).at[1::2].set(self.text[length + jnp.arange(4)])


@pytest.mark.exhaustive
def test_output_counts_and_cache_end_at_an_accepted_end_token(params):
    (plain,) = jaxllm.generate(params, [TEXT[:13]], max_new_tokens=12)
    end = plain.token_ids[2]
    assert end not in plain.token_ids[:2]
    drafter = Oracle(jnp.array(TEXT[:13] + plain.token_ids))
    engine = jaxllm.Engine(params, draft=drafter, **SIZES | {"page_size": 2})
    (done,) = engine.generate([TEXT[:13]], stop_token_ids=[end])
    assert (done.token_ids, done.finish_reason) == (plain.token_ids[:3], "stop")
    stats = engine.stats
    assert (stats.generated_tokens, stats.drafted_tokens, stats.accepted_tokens) == (3, 4, 2)
    again = engine.generate([TEXT[:13] + plain.token_ids[:8]], max_new_tokens=4)
    assert engine.stats.prefix_hit_tokens == 16 and again[0].token_ids == plain.token_ids[8:]
    (cut,) = engine.generate([TEXT[:13]], stop=plain.text[2:4])
    assert cut.text == plain.text[:2]


@pytest.mark.slow
def test_a_model_drafting_for_itself_is_always_right_even_when_sampling(params):
    engine = jaxllm.Engine(params, draft=jaxllm.DraftModel(params, num_drafts=3), **SIZES)
    engine.generate([TEXT[:9]], max_new_tokens=41, temperature=0.8, seed=0)
    assert engine.stats.accepted_tokens == engine.stats.drafted_tokens == 30


@pytest.mark.slow
def test_settings_compile_nothing_and_seeds_repeat(params, compilations):
    def run(**asked):
        drafter = DRAFTERS["chain"](params)
        options = SIZES | {"draft": drafter, "max_new_tokens": 9}
        return tokens_of(jaxllm.generate(params, [TEXT], **options, **asked))

    run()
    compilations.clear()
    asked = {"temperature": 1.2, "top_p": 0.9, "repetition_penalty": 1.1}
    assert run(**asked, seed=1) == run(**asked, seed=1) != run(**asked, seed=2)
    assert not compilations


@pytest.mark.parametrize("name", [slow("chain"), *map(models.exhaustive, ["tree", "ngram"])])
def test_a_seed_gives_the_text_that_it_gives_without_drafts(params, name):
    asked = {"temperature": 0.6, "top_p": 0.95, "presence_penalty": 0.1, "seed": 3, "n": 2}
    assert assert_like_plain(params, DRAFTERS[name](params), ASKED | asked).preemptions


def test_the_number_of_drafts_follows_the_batch(params):
    def drafts(drafter, **options):
        limits = choose_limits(params, EngineOptions(draft=drafter, **options).for_target(params))
        return [limits.nodes(rows) - 1 for rows in (1, 8, 32, 64, 128, 256)]

    assert drafts(jaxllm.NGram(7)) == [7, 7, 7, 3, 1, 0]
    assert drafts(jaxllm.NGram(7), max_num_tokens=32) == [7, 3, 0, 0, 0, 0]
    assert drafts(DRAFTERS["tree"](params)) == [10, 10, 6, 2, 0, 0]


@pytest.mark.slow
def test_new_weights_keep_live_requests(params):
    engine = jaxllm.Engine(params, draft=DRAFTERS["chain"](params), **SIZES)
    engine.add(TEXT[:9], max_new_tokens=30)
    other, before, done = models.swap_weights(engine, steps=4)
    models.assert_greedy(params, [dataclasses.replace(done, token_ids=before)])
    after = {"prompt_token_ids": TEXT[:9] + before, "token_ids": done.token_ids[len(before) :]}
    models.assert_greedy(other, [dataclasses.replace(done, **after)])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 7, 7, 1, 2], [3, 4, 5]),  # the longest match
        ([2, 3, 4, 5, 2, 6, 7, 8, 2], [6, 7, 8]),  # the latest
        ([5, 1, 2, 1, 2], [1, 2, 1]),  # a text that repeats itself
        ([1, 2, 3], [-1, -1, -1]),
        ([0], [-1, -1, -1]),
    ],
)
def test_ngram(text, expected):
    tokens = jnp.array([*text, *text, *[0] * 30][:24])
    assert jaxllm.NGram(num_drafts=3).propose(tokens, len(text)).tolist() == expected


@pytest.mark.slow
def test_refusals(params):
    def engine(draft, **options):
        return jaxllm.Engine(params, draft=draft, **SIZES | options)

    class Short(jaxllm.Drafter):
        tree = (2, 1)

        def propose(self, tokens, length):
            return tokens[:2]

    wider = params.replace(config=dataclasses.replace(params.config, vocab_size=300))
    files = dict(params.tokenizer.files)
    files["tokenizer.json"] = files["tokenizer.json"].replace(b"<0x41>", b"A")
    renamed = params.replace(tokenizer=type(params.tokenizer)(files))
    for call, message in [
        (lambda: engine(jaxllm.DraftModel(wider)), "another vocabulary: 300 tokens"),
        (lambda: engine(jaxllm.DraftModel(renamed)), "another vocabulary: token 65 is 'A'"),
        (lambda: engine(params), "must be a drafter"),
        (lambda: engine(DRAFTERS["tree"](params), sparse=ROCKET), "chains only"),
        (lambda: engine(jaxllm.NGram(step_tokens=0)), "step_tokens must be at least 1"),
        (lambda: engine(Short()).generate([[1]]), "array of 4 integers"),
        (lambda: engine(jaxllm.Drafter()), "tree lists how many children"),
        (lambda: jaxllm.NGram(num_drafts=0), "at least 1"),
        (lambda: jaxllm.DraftModel(params, tree=(9, 9, 9)), "more than 127 drafts"),
        (lambda: jaxllm.DraftModel(params, num_drafts=4, tree=(2, 2)), "give one"),
        (lambda: jaxllm.DraftModel("a/name"), "must come from jaxllm.load"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
