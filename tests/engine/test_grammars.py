"""Which constraints are taken, and which texts their matchers allow. No model runs here."""

import json

import numpy as np
import pytest
import tokenizers

import jaxllm
from jaxllm.grammars import lark
from jaxllm.grammars.constraint import compiled
from jaxllm.grammars.grammar import checked
from jaxllm.grammars.vocabulary import vocabulary_of
from jaxllm.text.tokenizer import Tokenizer
from tests import models
from tests.models import EOS
from tests.server import scripted

THINK, END_THINK, CHANNEL = 258, 259, 260


def with_tags():
    """Like Qwen3's, it normalises text, and has added tokens that are not special."""
    core = tokenizers.Tokenizer.from_str(models.byte_tokenizer().as_json())
    core.add_tokens(["<think>", "</think>"])
    core.add_special_tokens(["<|channel|>"])
    core.normalizer = tokenizers.normalizers.NFC()
    return Tokenizer({"tokenizer.json": core.to_str().encode()})


TOKENIZER = with_tags()


def grammar(**asked):
    kind = (sampling := jaxllm.Sampling(**asked)).constraint
    return checked(vocabulary_of(TOKENIZER, 0, (EOS,)), kind, getattr(sampling, kind))


def allowed(matcher):
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    assert not matcher.get_error()
    return np.flatnonzero(np.unpackbits(mask, bitorder="little"))


def drawn(**asked):
    """Random tokens that the masks allow, without the end token."""
    matcher, rng, tokens = grammar(**asked).matcher(), np.random.default_rng(0), []
    while (token := int(rng.choice(allowed(matcher)))) != EOS:
        matcher.consume_token(token)
        tokens.append(token)
    return tokens


def fits(text, **asked):
    matcher = grammar(**asked).matcher()
    tokens = [*(text.encode() if isinstance(text, str) else text), EOS]
    return all(token in allowed(matcher) and matcher.consume_token(token) for token in tokens)


def chain(length, link=lambda reference: reference, name="#/$defs/{}", own=lambda index: {}):
    parts = {str(i): link({"$ref": name.format(i + 1)}) | own(i) for i in range(length)}
    return {"$ref": name.format(0), "$defs": parts | {str(length): {"type": "null"} | own(length)}}


def rules(length, line="r{0}: r{1}", first="start: r0", last='r{0}: "a"'):
    return "\n".join([first, *(line.format(i, i + 1) for i in range(length)), last.format(length)])


def twice(reference):
    return {"properties": dict.fromkeys("ab", {"type": "object"} | reference)}


def either(index):
    return {"anyOf": [{"required": [f"a{index}"]}, {"required": [f"b{index}"]}]}


BACKWARDS = chain(300) | {"anyOf": [{"$ref": f"#/$defs/{i}"} for i in range(300, 0, -1)]}
TOO_DEEP = {
    "references": {"json_schema": chain(1300)},
    "references, last first": {"json_schema": BACKWARDS},
    "properties": {"json_schema": chain(150, lambda to: {"properties": {"a": to}})},
    "anchors": {"json_schema": chain(300, name="#a{}", own=lambda i: {"$anchor": f"a{i}"})},
    "ids": {"json_schema": chain(300, name="{}.json", own=lambda i: {"$id": f"{i}.json"})},
    "under a URN": {"json_schema": chain(300) | {"$id": "urn:chain"}},
    "JSON text": {"json_schema": '{"items": ' * 20_000 + "{}" + "}" * 20_000},
    "rules": {"grammar": rules(4000)},
    "terminals": {"grammar": rules(300, "R{0}: R{1}", "start: R0", 'R{0}: "a"')},
    "attributes": {"grammar": rules(300, 'r{0}[capture="x"]: "a"\n  | r{1}')},
    "GBNF": {"grammar": rules(300, "r{0} ::= r{1}", "root ::= r0", 'r{0} ::= "a"')},
    "GBNF's brackets": {"grammar": "root ::= " + "(" * 5000 + '"a"' + ")" * 5000},
    "%json": {"grammar": f"start: %json {json.dumps(chain(300))}"},
}
TOO_LARGE = {
    "regex": {"regex": "a?" * 30_000},
    "empty branches": {"regex": "(a|)" * 2000},
    "pattern": {"json_schema": {"pattern": "a*" * 2000}},
    "pattern of names": {"json_schema": {"patternProperties": {"a{0,2}" * 2000: {}}}},
    "in Lark": {"grammar": f"start: /{'a?' * 2000}/"},
    "rule": {"grammar": "start:" + ' "a"?' * 2000},
    "runs side by side": {"regex": "|".join(["b" + "a?" * 500 + "c"] * 30)},
    "doubled run": {"grammar": rules(14, "R{0}: R{1} R{1}", "start: R0", 'R{0}: "a"?')},
    "counts": {"regex": "((a{1000}){1000}){1000}"},
    "both cases": {"regex": "(?i)" + r"[\s\S]" * 2000},
    "choices": {"choices": ["a" * 1000] * 1000},
    "doubling": {"grammar": rules(40, "R{0}: R{1} R{1}", "start: R0", 'R{0}: "a"')},
    "allOf": {"json_schema": {"allOf": [either(index) for index in range(30)]}},
    "copies": {"json_schema": chain(40, twice)},
    "names": {"json_schema": {"patternProperties": {f"^a{i}$": {} for i in range(100)}}},
}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        pytest.param(asked, message, id=f"{message}: {name}")
        for message, cases in [
            ("200 levels", TOO_DEEP),
            ("250,000 parts", TOO_LARGE),
        ]
        for name, asked in cases.items()
    ],
)
def test_the_limits_are_checked_before_llguidance_builds_anything(asked, message, monkeypatch):
    monkeypatch.delattr("jaxllm.grammars.grammar.Grammar.matcher")
    with pytest.raises(ValueError, match=f"more than {message}"):
        grammar(**asked)


def test_a_dict_too_deep_for_python_is_refused():
    schema = {}
    for _ in range(100_000):
        schema = {"items": schema}
    with pytest.raises(ValueError, match="json_schema is not JSON"):
        grammar(json_schema=schema)


def test_what_is_within_the_limits_is_taken():
    assert fits("null", json_schema=chain(198))
    assert fits("a", grammar=rules(198))
    assert fits("{}", json_schema=chain(60, lambda to: {"properties": {"a": to, "b": to}}))
    assert fits("(())", grammar='start: pair // not "r0: (?\npair: "(" pair? ")"')
    fields = " ".join(f'"{index}:" space [a-z]* "," space' for index in range(1000))
    assert grammar(grammar=f'root ::= text\ntext ::= {fields}\nspace ::= " "?').first_mask
    assert drawn(regex=r"\?[?]" * 501) == drawn(grammar=f'root ::= "{"?" * 1002}"') == [63] * 1002


def test_llguidance_has_the_stack_for_a_depth_that_the_check_misses(monkeypatch):
    monkeypatch.setattr(lark, "_written_out", lambda _: 0)
    assert fits("a", grammar=rules(10_000))


@pytest.mark.parametrize(
    ("asked", "text"),
    [
        ({"regex": "<think>a{2}</think>"}, "<think>aa</think>"),
        ({"choices": ["<think>aa</think>"]}, "<think>aa</think>"),
        ({"json_schema": {"const": "<think>aa</think>"}}, '"<think>aa</think>"'),
        ({"grammar": 'root ::= "<think>" "aa</think>"'}, "<think>aa</think>"),
        ({"grammar": 'start: <think> "aa" </think>'}, "<think>aa</think>"),
    ],
)
def test_added_tokens_are_text(asked, text):
    tokens = drawn(**asked)
    assert TOKENIZER.decode(tokens) == text and {THINK, END_THINK} <= set(tokens)


@pytest.mark.parametrize("text", ["a</s>b", "<|channel|>", "cafe\u0301!"])
def test_text_is_spelt_though_the_tokenizer_would_change_it(text):
    assert TOKENIZER.decode(drawn(choices=[text])) == text


def test_a_grammar_can_name_tokens():
    schema = '{"type": "string", "format": "path"}'
    text = f"start: <think> /(?s:.*)/ </think> <|channel|> <[{CHANNEL}]> %json {schema}"
    start = [THINK, *b"hm", END_THINK]
    assert fits([*start, CHANNEL, CHANNEL, *b'"x"'], grammar=text)
    assert not fits([*start, CHANNEL, CHANNEL, *b"1"], grammar=text)
    assert not fits([CHANNEL], regex="(?s).*")


def test_thousands_of_choices_may_begin_alike():
    choices = ["", *(f"a{index}" for index in range(2500))]
    for asked in {"choices": choices}, {"grammar": "start: " + "|".join(map(json.dumps, choices))}:
        found = [fits(text, **asked) for text in ("", "a1", "a2499", "a2500")]
        assert found == [True, True, True, False]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "path"}, '"a"', "1"),
        ({"type": "string", "format": "date"}, '"2020-01-31"', '"a"'),
        ({"type": "string", "maxLength": 2**53, "uniqueItems": True}, '"a"', "1"),
        ({"type": "object", "propertyNames": {"type": "string", "title": "t"}}, '{"a": 1}', "1"),
        ({"type": "object", "unevaluatedProperties": {}, "dependencies": {"a": []}}, "{}", "1"),
        ({"type": "array", "uniqueItems": False, "minContains": 1}, "[1, 1]", "1"),
        ({"type": "null", "if": {"const": 1}, "not": False, "deprecated": True}, "null", "1"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, str(-(2**62)), str(2**63)),
        ({"type": "integer", "exclusiveMaximum": 10**17}, str(10**16), str(10**17)),
        ({"type": "integer", "maximum": 10**18 - 1}, str(10**17), str(10**18)),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, "-0.5", "1e999"),
        ({"properties": {"format": {"const": {"format": 1}}}}, '{"format": {"format": 1}}', "{1"),
        ({"$ref": "#/x/0", "x": [{"type": "string", "format": "uuid4"}]}, '"a"', "1"),
    ],
)
def test_keywords_that_constrain_nothing_are_taken(schema, good, bad):
    assert fits(good, json_schema=schema) and not fits(bad, json_schema=schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"propertyNames": {"type": "string", "maxLength": 2}}, "propertyNames"),
        ({"type": ["null", "array"], "uniqueItems": True}, "uniqueItems"),
        ({"if": {"const": 1}, "else": {"const": 2}}, "else"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"enum": [[2**53 + 1]]}, "would be rounded"),
        ({"minimum": 1e19}, "allow no number"),
    ],
)
def test_keywords_that_do_constrain_are_never_dropped(schema, message):
    with pytest.raises(ValueError, match=message):
        grammar(json_schema=schema)


@pytest.mark.parametrize("ban", ["suppress_tokens", "begin_suppress_tokens", "logit_bias"])
@pytest.mark.parametrize(
    ("asked", "text"),
    [
        ({"regex": "cat dog"}, "cat dog"),
        ({"choices": ["cat dog"]}, "cat dog"),
        ({"grammar": 'root ::= "cat dog"'}, "cat dog"),
        ({"grammar": '%llguidance {}\nstart: "cat dog" # the end'}, "cat dog"),
        ({"json_schema": {"const": "cat dog"}}, '"cat dog"'),
    ],
)
def test_fixed_text_can_be_spelt_without_a_banned_token(asked, text, ban):
    model, tokens = scripted.model_with(), []
    banned = scripted.ids(model, "cat dog")
    asked = asked | {ban: dict.fromkeys(banned, -np.inf) if ban == "logit_bias" else banned}
    matcher = compiled(model.params, jaxllm.Sampling(**asked)).matcher()
    while not matcher.is_accepting():
        tokens.append(int(np.setdiff1d(allowed(matcher), banned)[-1]))
        matcher.consume_token(tokens[-1])
    assert model.tokenizer.decode(tokens) == text
