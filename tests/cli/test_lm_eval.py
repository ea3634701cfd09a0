"""The model for lm-eval. reference/check_lm_eval.py compares it with lm-eval's own."""

import json
import types

import jax
import numpy as np
import pytest
import tokenizers

import jaxllm
from tests import models

pytestmark = pytest.mark.slow
CONTEXT = "The months of the year are January, February,"


@pytest.fixture
def harness():
    return pytest.importorskip("jaxllm.entrypoints.lm_eval", reason="needs the extra lm-eval")


def requests(*arguments):
    return [types.SimpleNamespace(args=args) for args in arguments]


def logprob(params, old, new):
    rows = jax.nn.log_softmax(jaxllm.forward(params, [(old + new + [0] * 128)[:128]])[0])
    return float(rows[len(old) - 1 + np.arange(len(new)), np.array(new)].sum())


def test_the_three_kinds_of_request(harness, params):
    model, ids = (
        harness.JaxLLM(params, max_length=50, **models.SMALL_POOL),
        [256, *CONTEXT.encode()],
    )
    (text,) = model.generate_until(requests((CONTEXT, {"until": [], "max_gen_toks": 4})))
    (cut,) = model.generate_until(requests((CONTEXT, {"until": text[2], "max_gen_toks": 4})))
    assert len(text) == 4 and cut == text.partition(text[2])[0]

    hits = model.engine.stats.prefix_hit_tokens
    found = model.loglikelihood(requests((CONTEXT, " March, April"), (CONTEXT, text), ("", "Hi")))
    pairs = (ids[8:], b" March, April"), (ids, text.encode()), ([256], b"Hi")
    expected = [logprob(params, old, list(new)) for old, new in pairs]
    np.testing.assert_allclose([value for value, _ in found], expected, atol=1e-3)
    assert [greedy for _, greedy in found] == [False, True, False]
    assert model.engine.stats.prefix_hit_tokens - hits == 40

    ids += CONTEXT.encode()
    expected = logprob(params, [256], ids[:50]) + logprob(params, ids[40:50], ids[50:])
    np.testing.assert_allclose(
        model.loglikelihood_rolling(requests((CONTEXT * 2,))), [expected], atol=1e-3
    )


def with_words(params, template=""):
    """Token N is the word `wN`, spelt as SentencePiece does, with the space before it."""
    vocab = {f"▁w{token}": token for token in range(models.VOCAB)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "▁w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.decoder = tokenizers.decoders.Metaspace()
    settings = {"bos_token": "▁w256", "chat_template": template}
    files = {"tokenizer.json": core.to_str(), "tokenizer_config.json": json.dumps(settings)}
    files = {name: text.encode() for name, text in files.items()}
    return params.replace(tokenizer=type(params.tokenizer)(files))


def test_a_reply_has_no_leading_space_and_no_reasoning(harness, params):
    def reply(until=(), **options):
        model = harness.JaxLLM(with_words(params), max_length=50, **models.SMALL_POOL, **options)
        asked = "w40 w41 w42", {"until": list(until), "max_gen_toks": 7}
        return model.generate_until(requests(asked))[0]

    tokens = [40, 41, 42]
    for _ in range(7):
        logits = jaxllm.forward(params, [tokens + [0] * (128 - len(tokens))])[0]
        tokens.append(int(logits[len(tokens) - 1].argmax()))
    words = [f"w{token}" for token in tokens[3:]]
    assert reply() == " ".join(words)
    assert reply(until=[" w"]) == words[0]
    assert words[2] == words[4] not in words[5:]  # the last of them ends the reasoning
    for end in (words[4], tokens[7], str(tokens[7])):
        assert reply(think_end_token=end, enable_thinking=True) == " ".join(words[5:])
    assert reply(until=[" w"], think_end_token=words[4]) == words[0]  # it stopped before that
    assert reply(think_end_token="</think>") == reply(think_end_token=200) == " ".join(words)


def test_chat_templates(harness, params):
    template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        "{{ messages[0].content }} {{ enable_thinking }} {{ effort }}"
    )
    model = harness.JaxLLM(
        with_words(params, template), enable_thinking=False, chat_template_args={"effort": "low"}
    )
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    with pytest.warns(UserWarning, match="refuses a system turn"):
        assert model.apply_chat_template(chat) == "Hi False low"

    with pytest.raises(ValueError, match="needs a think_end_token"):
        harness.JaxLLM(params, enable_thinking=True)
    with pytest.raises(ValueError, match="--model_args as JSON"):
        harness.JaxLLM(params, chat_template_args="effort=low")
    thinking = harness.JaxLLM(params, enable_thinking=True, think_end_token="</think>")
    with pytest.raises(ValueError, match="is for tasks that generate"):
        thinking.loglikelihood(requests((CONTEXT, " March")))


def test_a_prefix_token(harness, params):
    model = harness.JaxLLM(params, max_length=50, prefix_token_id=ord("#"), **models.SMALL_POOL)
    found = model.loglikelihood(requests(("", "Hi"), ("#H", "i"), ("H", "i")))
    pairs = (b"#", b"Hi"), (b"#H", b"i"), ([models.BOS, *b"H"], b"i")
    expected = [logprob(params, list(old), list(new)) for old, new in pairs]
    np.testing.assert_allclose([value for value, _ in found], expected, atol=1e-3)


def test_dtype_auto_is_the_checkpoints_type(harness, params, tmp_path):
    jaxllm.save(jax.tree.map(lambda w: w.astype("float16"), params), tmp_path, format="hf")
    assert harness.JaxLLM(tmp_path, dtype="auto").params.dtype == "float16"
    assert harness.JaxLLM(params, dtype="auto").params is params


@pytest.mark.exhaustive
def test_the_command_under_a_policy(harness, cli, folder, params, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"q": CONTEXT, "a": "March"}))
    task = {"task": "months", "dataset_path": "json", "output_type": "loglikelihood"}
    task |= {
        "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path)}
    }
    task |= {"test_split": "train", "doc_to_text": "q", "doc_to_target": "a"}
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    model = f"pretrained={folder},sparse=streamingllm:prompt_budget=8;sinks=2"
    asked = "--tasks", "months", "--include_path", tmp_path, "--output_path", tmp_path / "out"
    assert not cli("lm-eval", "--model", "jaxllm", "--model_args", model, *asked).status
    (path,) = (tmp_path / "out").rglob("results*.json")
    tokens, policy = (
        [256, *CONTEXT.encode(), *b"March"],
        jaxllm.StreamingLLM(prompt_budget=8, sinks=2),
    )
    expected = jaxllm.score(params, [tokens], [51], prompt_lengths=[46], sparse=policy).sum()
    found = json.loads(path.read_text())["results"]["months"]["perplexity,none"]
    np.testing.assert_allclose(np.log(found), -expected, atol=1e-3)
