"""Text in, and text out a piece at a time."""

import dataclasses
import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import tokenizers

import jaxllm
from jaxllm.engine.request import Request
from jaxllm.submission import Submission
from jaxllm.text.tokenizer import Tokenizer
from tests import models

CHAT = [{"role": "user", "content": "hi"}]


def streamed(decode, prompt, tokens, **options):
    """The pieces that a stream would yield, and the request at its end."""
    updates, sampling = [], jaxllm.Sampling(**options)
    request = Request(prompt, len(tokens), sampling, detokenize=decode, streams=True)
    request.outbox = updates.append
    for token in tokens:
        request.extend([token], [0.0])
        request.report()
    assert "".join(update.text for update in updates) == updates[-1].completion.text
    return [update.text for update in updates], request


def unstreamed(decode, prompt, tokens):
    updates = []
    request = Request(prompt, len(tokens), detokenize=decode, outbox=updates.append)
    request.extend(tokens, [0.0] * len(tokens))
    request.report()
    return updates[0].text


def test_characters_cut_between_tokens(params):
    pieces, _ = streamed(params.tokenizer.decode, list("é".encode()), list("猫🙂".encode()))
    assert pieces == ["", "", "猫", "", "", "", "🙂"]


def test_a_character_cut_by_the_length_spoils_only_itself(params):
    tokens = list("a猫🙂".encode())[:-2]
    pieces, _ = streamed(params.tokenizer.decode, [65], tokens)
    assert "".join(pieces) == unstreamed(params.tokenizer.decode, [65], tokens)
    assert "".join(pieces).rstrip("\ufffd") == "a猫"


def byte_level():
    """A tokenizer like Llama 3's, with a token for each byte. Id 256 is special."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|eot_id|>"])
    return core


def test_any_bytes_stream_as_the_tokenizer_decodes_them():
    core, rng = byte_level(), np.random.default_rng(0)
    ids = [*core.encode("a é猫🙂").ids, 256]
    for _ in range(300):
        tokens = rng.choice(ids, 40).tolist()
        pieces, _ = streamed(core.decode, ids[:1], tokens)
        assert "".join(pieces) == unstreamed(core.decode, ids[:1], tokens) == core.decode(tokens)


@pytest.mark.parametrize("kind", ["special", "broken"])
@pytest.mark.parametrize("family", ["byte level", "byte fallback"])
def test_a_long_run_without_text_is_decoded_in_linear_work(params, family, kind):
    core = byte_level() if family == "byte level" else params.tokenizer
    ids = core.encode("a猫").ids if family == "byte level" else list("a猫".encode())
    decoded = []

    def decode(tokens):
        decoded.append(len(tokens))
        return core.decode(tokens)

    pieces, _ = streamed(decode, ids[:1], [256 if kind == "special" else ids[1]] * 2000)
    assert "".join(pieces) == ("" if kind == "special" else "\ufffd" * 2000)
    assert sum(decoded) < 50 * 2000


@pytest.mark.parametrize(
    ("tokens", "pieces", "reason"),
    [
        (["aE", "N", "Dz", "more"], ["a", "", ""], "stop"),
        (["aE", "N"], ["a", "EN"], "length"),
        (["aE", "N", "EN", "x"], ["a", "", "EN", "ENx"], "length"),
        (["xyEND"], ["x"], "stop"),
    ],
)
def test_stop_strings(tokens, pieces, reason):
    found, request = streamed("".join, ["prompt E"], tokens, stop=["END", "yE"])
    assert (found, request.finish_reason) == (pieces, reason)


def test_a_special_token_as_a_stop_string(params):
    work = Submission(params, "a", None, {"stop": ["</s>", "<0x41>", "a"]}, 256)
    assert work.end_tokens == {models.EOS}


def test_a_huge_text_is_refused_by_its_start(params):
    with mock.patch.object(Tokenizer, "encode", wraps=params.tokenizer.encode) as encode:
        with pytest.raises(ValueError, match="60000 characters exceed the context of 256"):
            Submission(params, "a" * 60_000, None, {}, 256)
        assert sum(len(call.args[0]) for call in encode.call_args_list) < 5000
    long = f"<{'a' * 98}>"
    config = dataclasses.replace(params.config, vocab_size=models.VOCAB + 1)
    wider = models.abstract(config).replace(tokenizer=with_template(sep_token=long))
    assert len(Submission(wider, long * 250, None, {}, 256).tokens) == 251


def test_a_leading_space_survives():
    """SentencePiece decoders drop the space before the first token that they are given."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    core.add_special_tokens(["<s>"])
    core.decoder = tokenizers.decoders.Metaspace()
    pieces, _ = streamed(core.decode, [0], [1, 2, 0])
    assert pieces == [" b", "", " a"]


def test_a_stream_joins_to_the_generated_text(params):
    (free,) = jaxllm.generate(params, "hello", max_new_tokens=30)
    assert free.text == bytes(free.token_ids).decode()
    assert "".join(jaxllm.stream(params, "hello", max_new_tokens=30)) == free.text
    stop = free.text[10:13]
    (done,) = jaxllm.generate(params, "hello", max_new_tokens=30, stop=stop)
    assert (done.text, done.finish_reason) == (free.text.split(stop)[0], "stop")
    assert "".join(jaxllm.stream(params, "hello", max_new_tokens=30, stop=stop)) == done.text


def test_a_chat_and_its_rendered_text_have_one_bos(params):
    text = params.tokenizer.render_chat(CHAT)
    results = jaxllm.generate(params, [CHAT, text, text.removeprefix("<s>")], max_new_tokens=1)
    for result in results:
        assert result.prompt_token_ids == [models.BOS, *b"[user]hi[assistant]"]


@pytest.mark.slow
def test_four_threads_each_send_the_first_chat_of_a_process():
    program = """
from concurrent.futures import ThreadPoolExecutor
from tests import models
tokenizer, chat = models.byte_tokenizer(), [{"role": "user", "content": "hi"}]
print(*ThreadPoolExecutor(4).map(tokenizer.render_chat, [chat] * 4))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["<s>[user]hi[assistant]"] * 4, done.stderr


def with_template(files=(), **settings):
    base = {"tokenizer_config.json": json.dumps(settings).encode(), **dict(files)}
    return Tokenizer(models.byte_tokenizer().files | base)


def test_where_a_template_may_be():
    named = [{"name": "tools", "template": "no"}, {"name": "default", "template": "listed"}]
    assert with_template(chat_template=named).render_chat(CHAT) == "listed"
    file = {"chat_template.jinja": b"\xef\xbb\xbf{{ eos_token }}file"}
    both = with_template(file, chat_template="old", eos_token={"content": "</s>"})
    assert both.render_chat(CHAT) == "</s>file"
    with pytest.raises(ValueError, match="no chat template"):
        with_template().render_chat(CHAT)
    with pytest.raises(ValueError, match="roles must alternate"):
        with_template(chat_template="{{ raise_exception('roles must alternate') }}").render_chat(
            CHAT
        )


def test_no_message_is_left_out_in_silence():
    each = (
        "{% for m in messages %}{% if TAKEN %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
    )
    taken = "m.role == 'user' or (m.role == 'system' and loop.first)"
    free, picky = (with_template(chat_template=each.replace("TAKEN", x)) for x in ("1", taken))
    system, developer = {"role": "system", "content": "a"}, {"role": "developer", "content": "b"}
    assert free.render_chat([system, developer]) == "[system]a[developer]b"
    assert picky.render_chat([system, developer, *CHAT]) == "[system]a\n\nb[user]hi"
    assert picky.render_chat([developer, *CHAT]) == "[system]b[user]hi"
    bare = with_template(chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    assert bare.render_chat([developer, {"role": "user", "content": "1"}, developer]) == "b1b"
    for role in ("User", "system", "tool"):
        with pytest.raises(ValueError, match=f"leave out the '{role}' message 'hi'"):
            picky.render_chat([*CHAT, {"role": role, "content": "hi"}])


def test_the_last_message_can_be_left_open(params):
    chat = [*CHAT, {"role": "assistant", "content": "Once"}]
    text = params.tokenizer.render_chat(chat, continue_final_message=True)
    assert text == "<s>[user]hi[assistant]Once"


def test_tools_variables_and_text_parts_reach_the_template(params):
    template = "{{ tools[0].name }}|{{ mood }}|{{ messages[0].content }}"
    params = params.replace(tokenizer=with_template(chat_template=template))
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    chat = [{"role": "user", "content": parts}]
    options = {"tools": [{"name": "add"}], "chat_template_kwargs": {"mood": "calm"}}
    (done,) = jaxllm.generate(params, [chat], max_new_tokens=4, **options)
    assert bytes(done.prompt_token_ids) == b"add|calm|a\nb"
    assert "".join(jaxllm.stream(params, chat, max_new_tokens=4, **options)) == done.text
    with pytest.raises(ValueError, match="need a list of chat messages"):
        jaxllm.generate(params, "plain text", **options)
    with pytest.raises(ValueError, match="reads only text parts"):
        jaxllm.generate(params, [[{"role": "user", "content": [{"type": "image_url"}]}]])


def test_special_tokens_can_stay_in_the_text(params):
    (free,) = jaxllm.generate(params, "hello", max_new_tokens=8)
    special = f"<0x{free.token_ids[2]:02X}>"
    params = params.replace(tokenizer=with_template(sep_token=special))
    (kept,) = jaxllm.generate(params, "hello", max_new_tokens=8, skip_special_tokens=False)
    (plain,) = jaxllm.generate(params, "hello", max_new_tokens=8)
    assert kept.text == free.text and plain.text == free.text.replace(free.text[2], "")
