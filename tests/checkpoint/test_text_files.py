"""Tokenizers, templates and generation settings, in the places where checkpoints keep them."""

import io
import json
import string
import warnings

import pytest
import sentencepiece
import tokenizers

import jaxllm
from jaxllm.text import tokenizer
from tests import models

CHAT = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
WITH_TOOLS = "{{ tools[0].function.name }}:{{ messages[0].content }}"


def letters():
    """`<s>` is 1, `</s>` 2, `▁` 3, `z` 4, `y` 5 and `x` 6. Of 35 tokens, `[stop]` is the last."""
    names = ["<unk>", "<s>", "</s>", "▁", *string.ascii_lowercase[::-1], *"[].,", "[stop]"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens(["<s>", "</s>", "[stop]"])
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    return core.to_str()


@pytest.fixture
def written(copy):
    source = copy()

    def write(files, **config):
        for name, content in ({"tokenizer.json": letters()} | files).items():
            (path := source.path / name).parent.mkdir(exist_ok=True)
            if content is None:
                path.unlink(missing_ok=True)
            elif isinstance(content, bytes):
                path.write_bytes(content)
            else:
                path.write_text(content if isinstance(content, str) else json.dumps(content))
        return source.write(**config)

    return write


@pytest.mark.slow
def test_the_end_token_of_the_tokenizer_ends_the_text_too(params, tmp_path):
    (free,) = jaxllm.generate(params, "hi", max_new_tokens=8)
    jaxllm.save(models.with_defaults(params, eos_token_id=2), tmp_path, format="hf")
    end = free.token_ids[3]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": f"<0x{end:02X}>"}))
    loaded = jaxllm.load(tmp_path)
    assert loaded.generation_config.eos_token_ids == (2, end)
    (done,) = jaxllm.generate(loaded, [free.prompt_token_ids], max_new_tokens=8)
    assert done.finish_reason == "stop"
    assert done.token_ids == free.token_ids[: free.token_ids.index(end) + 1]


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": WITH_TOOLS},
        {
            "tokenizer_config.json": {
                "chat_template": [
                    {"name": "default", "template": "plain"},
                    {"name": "tool_use", "template": WITH_TOOLS},
                ]
            }
        },
    ],
    ids=["files", "list"],
)
def test_the_tool_template_is_used_and_kept(written, files, tmp_path):
    params = jaxllm.load(written(files))
    for format in ("hf", "jaxllm", "hf"):
        jaxllm.save(params, tmp_path / "out", format=format, overwrite=True)
        params = jaxllm.load(tmp_path / "out")
        assert params.tokenizer.render_chat(CHAT) == "plain"
        assert params.tokenizer.render_chat(CHAT, tools=TOOLS) == "add:hi"
    jaxllm.save(params.replace(tokenizer=models.byte_tokenizer()), tmp_path / "out", overwrite=True)
    with pytest.warns(UserWarning, match="ignores tools"):
        assert "add" not in jaxllm.load(tmp_path / "out").tokenizer.render_chat(CHAT, tools=TOOLS)


@pytest.mark.parametrize(
    "settings",
    [
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {"35": {"content": "[sep]", "special": True}}
            }
        },
        {"added_tokens.json": {"[sep]": 35}, "special_tokens_map.json": {"sep_token": "[sep]"}},
        {"tokenizer_config.json": {"sep_token": "[sep]"}},
        {"tokenizer_config.json": {"additional_special_tokens": ["[sep]"]}},
        {"tokenizer_config.json": {"extra_special_tokens": {"image_token": "[sep]"}}},
    ],
)
def test_tokens_that_only_the_settings_add(written, settings):
    found = jaxllm.load(written(settings)).tokenizer
    assert found.encode("x[sep]") == [1, 3, 6, 35]
    assert found.decode([6, 35]) == "x"


@pytest.mark.parametrize(("newer", "end"), [({}, 34), ({"added_tokens_decoder": {}}, 2)])
def test_the_map_of_special_tokens_wins_over_an_old_config(written, newer, end):
    files = {
        "tokenizer_config.json": {"eos_token": "</s>"} | newer,
        "special_tokens_map.json": {"eos_token": "[stop]"},
    }
    assert jaxllm.load(written(files)).tokenizer.eos_token_id == end


def test_a_template_by_name_that_reads_text_but_not_parts(written):
    rag = "{% for d in documents %}{{ d['text'] }}{% endfor %}:{{ messages[0].content }}"
    files = {"chat_template.jinja": "plain", "additional_chat_templates/rag.jinja": rag}
    render = jaxllm.load(written(files)).tokenizer.render_chat
    chat = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    assert render(chat, chat_template="rag", documents=[{"text": "a"}]) == "a:hi"
    with pytest.raises(ValueError, match="chat_template must be one of"):
        render(chat, chat_template="{{ 1 }}")


def test_an_added_token_whose_id_is_taken_is_named(written):
    with pytest.warns(UserWarning, match=r"give '\[sep\]' the id 7, but .* it is 35"):
        jaxllm.load(written({"added_tokens.json": {"[sep]": 7}}))


def test_generation_settings_in_the_config(written):
    old = {"repetition_penalty": 5.0, "do_sample": True}
    params = jaxllm.load(written({"generation_config.json": None}, **old))
    defaults = params.generation_config.sampling_defaults()
    assert defaults == {"repetition_penalty": 5.0, "temperature": 1.0}
    with pytest.warns(UserWarning, match="sets num_beams, which jaxllm does not apply"):
        jaxllm.load(written({}, num_beams=3))
    with pytest.warns(UserWarning, match="sets repetition_penalty, do_sample, which is not appl"):
        jaxllm.load(written({"generation_config.json": {}}, **old))
    with warnings.catch_warnings(action="error"):
        jaxllm.load(written({}, num_beams=1, do_sample=False, repetition_penalty=1.0))
    with pytest.raises(ValueError, match="do_sample must be true or false"):
        jaxllm.load(written({"generation_config.json": {"do_sample": "false"}}))


def test_every_generation_setting_is_applied_or_named(written):
    harmless = {"use_cache": True, "num_beams": 1, "transformers_version": "5", "max_length": 10**6}
    harmless |= {"suppress_tokens": [3], "bad_words_ids": [[4]], "min_length": 9}  # applied
    with warnings.catch_warnings(action="error"):
        jaxllm.load(written({"generation_config.json": harmless}))
    changing = {"max_length": 20, "typical_p": 0.5, "bad_words_ids": [[3], [4, 5]]}
    with pytest.warns(UserWarning, match="sets bad_words_ids, max_length, typical_p,"):
        jaxllm.load(written({"generation_config.json": changing | {"top_k": 4}}))


def test_a_sentencepiece_model_alone(written, monkeypatch):
    lines = ["the cat sat on the mat", "a dog ate the hat", "that cat is on a log"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines * 9),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    folder = written({"tokenizer.json": None, "tokenizer.model": model.getvalue()})
    ours = jaxllm.load(folder).tokenizer
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    for text in ("the cat ate that  hat", "Größe 猫\non a mat"):
        assert ours.encode(text) == [1, *theirs.encode(text)]
        assert ours.decode(ours.encode(text)) == text

    monkeypatch.setattr(tokenizer.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match="pip install sentencepiece"):
        jaxllm.generate(jaxllm.load(folder), "the cat")
