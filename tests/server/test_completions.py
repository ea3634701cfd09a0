"""Where a completion's tokens lie in its text."""

import pytest

from jaxllm.entrypoints.server.completions import Completions
from jaxllm.entrypoints.server.protocol import CompletionRequest
from tests.server.scripted import chunks, ids, model_with, reply


def route_for(model, prompt, **fields):
    return Completions(CompletionRequest(prompt=prompt, logprobs=0, **fields), model)


@pytest.mark.parametrize(
    ("sentencepiece", "text", "as_ids", "echoed", "offsets"),
    [
        (True, "cat dog", False, "cat dog", [0, 0, 3]),
        (True, "cat dog", True, "cat dog", [0, 0, 3]),
        (True, "1é", False, "1é", [0, 0, 0, 1, 2]),
        (True, "1é", True, "1é", [0, 0, 0, 1, 2]),
        (False, "a<|im_end|>bc", False, "a<|im_end|>bc", [0, 1, 11, 12]),
        (False, "a<|im_end|>bc", True, "abc", [0, 1, 1, 2]),
        (False, "cat  dog", False, "cat  dog", [0, 3, 4]),
        (False, "<think>猫a", False, "<think>猫a", [0, 7, 8, 8, 8]),
        (False, "<think>猫a", True, "<think>猫a", [0, 7, 8, 8, 8]),
    ],
)
def test_offsets_of_an_echo(sentencepiece, text, as_ids, echoed, offsets):
    model = model_with(sentencepiece=sentencepiece)
    route = route_for(model, model.tokenizer.encode(text) if as_ids else text, echo=True)
    choice = reply(model, route, ids(model, "cat dog")[-1:])
    assert choice["text"] == f"{echoed} dog"
    assert choice["logprobs"]["text_offset"] == [*offsets, len(echoed), len(echoed) + 4]


def test_an_echo_that_the_tokenizer_normalises():
    model = model_with()
    choice = reply(model, route_for(model, "e\u0301 cat", echo=True), [])
    last = choice["logprobs"]["text_offset"][-2]
    assert choice["text"] == "e\u0301 cat" and choice["text"][last:].endswith(" cat")
    assert choice["logprobs"]["text_offset"][-1] == 6


@pytest.mark.parametrize(("skips", "offsets"), [(True, [0, 3, 3, 7]), (False, [0, 3, 13, 17])])
def test_offsets_in_a_stream(skips, offsets):
    model = model_with()
    route = route_for(model, "a", skip_special_tokens=skips)
    found = chunks(model, route, ids(model, "cat<|im_end|> dog"))
    assert [offset for chunk in found for offset in chunk["logprobs"]["text_offset"]] == offsets


def test_offsets_after_broken_bytes():
    model = model_with()
    stray = ids(model, "猫")[1:]
    choice = reply(model, route_for(model, "a"), [*stray, *ids(model, " cat dog")])
    assert choice["text"] == "\ufffd\ufffd cat dog"
    assert choice["logprobs"]["text_offset"][2:] == [2, 6, 10]
