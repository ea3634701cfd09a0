"""Constrained output fits its constraint, and leaves the rest of the batch alone."""

import json
import re

import jax
import jsonschema
import numpy as np
import pytest

import jaxllm
from jaxllm.engine import constraints
from tests import models
from tests.models import EOS, SMALL_POOL, exhaustive, slow, tokens_of
from tests.speculative.test_engine import DRAFTERS, SIZES


def record(**properties):
    shape = {"properties": properties, "required": list(properties)}
    return {"type": "object", "additionalProperties": False} | shape


WORD, DIGIT = {"type": "string", "maxLength": 5}, {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 120}),
    {"type": "array", "items": {"enum": ["é", None, 3.5, "猫"]}, "minItems": 2, "maxItems": 4},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    record(day={"type": "string", "format": "date"}),
    {"anyOf": [record(kind={"const": "a"}, x=DIGIT), record(kind={"const": "b"}, y=WORD)]},
    {"$defs": {"d": DIGIT}} | record(a={"$ref": "#/$defs/d"}, b={"$ref": "#/$defs/d"}),
    {"anyOf": [{"type": "null"}, record(n={"$ref": "#"})]},
    {"type": "array", "prefixItems": [{"type": "boolean"}, WORD], "items": False, "minItems": 2},
    {"type": "integer", "multipleOf": 5, "exclusiveMinimum": -50, "maximum": 500},
    record(tags={"type": "array", "items": WORD, "maxItems": 2}, ok={"type": "boolean"})
    | {"required": ["ok"]},
]
PATTERN = "[a-f]{20}-[0-9]{10}"


@pytest.fixture
def engine(params):
    return jaxllm.Engine(params, **SMALL_POOL)


def test_sampled_outputs_fit_their_schemas(engine):
    asked = [jaxllm.Sampling(json_schema=schema, seed=0, n=20) for schema in SCHEMAS]
    found = engine.generate(["JSON:"] * 10, sampling=asked, temperature=3.0, max_new_tokens=100)
    assert [done.finish_reason for done in found] == ["stop"] * 200
    for index, done in enumerate(found):
        checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
        jsonschema.validate(json.loads(done.text), SCHEMAS[index // 20], format_checker=checker)
    assert len({done.text for done in found}) > 100
    assert engine.stats.preemptions and not engine.stats.pages_in_use


def test_each_token_is_the_likeliest_of_those_allowed(params, engine):
    (done,) = engine.generate(["x"], regex=PATTERN, logprobs=True, max_new_tokens=40)
    allowed = [list(b"abcdef")] * 20 + [list(b"-")] + [list(b"0123456789")] * 10 + [[EOS]]
    logits = jaxllm.forward(params, [done.prompt_token_ids + done.token_ids])[0][1:]
    logprobs = [
        jax.nn.log_softmax(row[np.array(ids)]) for row, ids in zip(logits, allowed, strict=False)
    ]
    assert done.token_ids == [ids[row.argmax()] for row, ids in zip(logprobs, allowed, strict=True)]
    np.testing.assert_allclose(done.logprobs, [row.max() for row in logprobs], atol=1e-4)


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"choices": ["yes", "yes!", "nö", "a.b"]}, r"yes!?|nö|a\.b"),
        ({"grammar": 'start: NUMBER "+" NUMBER\nNUMBER: /[1-9]{2}/'}, r"\d\d\+\d\d"),
        ({"grammar": 'root ::= "(" [xy] ")"'}, r"\([xy]\)"),
        ({"json_schema": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_the_other_kinds(engine, asked, pattern):
    for done in engine.generate(["x"], **asked, n=8, temperature=5.0, seed=0):
        assert re.fullmatch(pattern, done.text) and done.finish_reason == "stop"


def test_a_cut_text_ends_with_length(engine):
    (done,) = engine.generate(["x"], regex=PATTERN, max_new_tokens=5)
    assert re.fullmatch("[a-f]{5}", done.text) and done.finish_reason == "length"


def test_other_requests_keep_their_tokens(engine):
    texts, free = models.prompts(9, 20, 5), jaxllm.Sampling(temperature=1.0, seed=3)
    asked = [jaxllm.Sampling(), jaxllm.Sampling(regex="[ab]{9}", temperature=1.0, seed=1), free]
    together = engine.generate(texts, sampling=asked, max_new_tokens=20)
    for text, own, done in zip(texts, asked, together, strict=True):
        assert tokens_of(engine.generate([text], sampling=own, max_new_tokens=20)) == [
            done.token_ids
        ]
    models.assert_greedy(engine.params, together[:1])


def test_a_lost_launch_does_not_move_the_grammar(params, engine):
    (expected,) = engine.generate(["x"], regex=PATTERN)
    engine.add("x", regex=PATTERN)
    while engine.busy:
        updates = [*engine.step(), *engine.step(), *engine.step()]
        engine.update_params(params)
    assert updates[-1].completion.text == expected.text


@pytest.mark.parametrize("name", [slow("ngram"), exhaustive("chain"), exhaustive("tree")])
def test_drafts_change_no_token(params, engine, name):
    texts = [list(b"abcabcabc"), list(b"ab" * 9), list(b"12345")]
    asked = [jaxllm.Sampling(regex=PATTERN), jaxllm.Sampling(), jaxllm.Sampling(choices=["123451"])]
    drafting = jaxllm.Engine(params, draft=DRAFTERS[name](params), **SIZES)
    found = drafting.generate(texts, sampling=asked, max_new_tokens=40)
    assert tokens_of(found) == tokens_of(engine.generate(texts, sampling=asked, max_new_tokens=40))


def test_prompts_take_turns_at_a_few_matchers(params):
    asked, few = jaxllm.Sampling(regex=PATTERN), constraints.MATCHERS
    found = [constraints.compiled(params, asked).matcher for _ in range(8 * few)]
    assert len(set(map(id, found[:few]))) == few
    assert len(set(map(id, found))) <= 2 * few  # they may have been replaced once


def test_a_grammar_that_fails_later_costs_only_its_request(engine, monkeypatch):
    def derail(self, output, newest):
        self.matcher.consume_tokens([ord("!")])

    monkeypatch.setattr(constraints.Constraint, "catch_up", derail)
    other = engine.add("y", max_new_tokens=6)
    with pytest.raises(ValueError, match=r"the grammar of .* failed"):
        engine.generate(["x"], regex=PATTERN)
    while engine.busy:
        updates = engine.step()
    assert (updates[-1].request_id, len(updates[-1].completion.token_ids)) == (other, 6)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "enforced.*uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "enforced"),
        ({"json_schema": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "other.json"}}, "enforced"),
        ({"json_schema": "{type: object}"}, "json_schema cannot be enforced"),
        ({"json_schema": {"const": {1}}}, "json_schema is not JSON"),
        ({"regex": "(a"}, "regex cannot be enforced"),
        ({"regex": r"(a)\1"}, "regex cannot be enforced"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced"),
        ({"choices": []}, "choices must be a list of strings"),
        ({"choices": "yes"}, "choices must be a list of strings"),
        ({"regex": "a", "choices": ["a"]}, "regex and choices"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_what_cannot_be_enforced_is_refused_at_once(engine, asked, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        engine.add("x", **asked)
    assert not engine.busy


def test_batch_rows(cli, folder, tmp_path):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": [1]}}}
    rows = [
        {"prompt": "x", "choices": ["only"]},
        {"prompt": "x", "regex": "("},
        {"custom_id": "c", "body": {"prompt": "x", "response_format": schema}},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("batch", folder, tmp_path / "in.jsonl", "-o", tmp_path / "out", *models.flags(SMALL_POOL))
    first, second, third = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (first["text"], third["text"]) == ("only", "[1]")
    assert "regex cannot be enforced" in second["error"]
