"""Constrained output fits its constraint, and leaves the rest of the batch alone."""

import dataclasses
import functools
import json
import re
import threading

import jax
import jsonschema
import llguidance
import numpy as np
import pytest

import jaxllm
from jaxllm.engine import masks as masking
from jaxllm.engine.kv_cache_manager import KVCacheManager
from jaxllm.engine.request import Request
from jaxllm.grammars import constraint as constraints
from tests import models
from tests.engine.test_grammars import chain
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


@pytest.mark.slow
def test_other_requests_keep_their_tokens(engine):
    texts, free = models.prompts(9, 20, 5), jaxllm.Sampling(temperature=1.0, seed=3)
    asked = [jaxllm.Sampling(), jaxllm.Sampling(regex="[ab]{9}", temperature=1.0, seed=1), free]
    together = engine.generate(texts, sampling=asked, max_new_tokens=20)
    for text, own, done in zip(texts, asked, together, strict=True):
        assert tokens_of(engine.generate([text], sampling=own, max_new_tokens=20)) == [
            done.token_ids
        ]
    models.assert_greedy(engine.params, together[:1])


def test_new_weights_take_up_the_grammar_where_it_was(engine):
    (old,) = engine.generate(["x"], regex=PATTERN)
    engine.add("x", regex=PATTERN)
    text = ""
    while len(text) < 5:
        text += "".join(update.text for update in engine.step())
    engine.update_params(new := models.tiny(seed=1))
    while engine.busy:
        updates = engine.step()
    rest = f"[a-f]{{{20 - len(text)}}}-[0-9]{{10}}"
    (expected,) = jaxllm.Engine(new, **SMALL_POOL).generate([f"x{text}"], regex=rest)
    assert updates[-1].completion.text == text + expected.text != old.text


@pytest.mark.parametrize("name", [slow("ngram"), exhaustive("chain"), exhaustive("tree")])
def test_drafts_change_no_token(params, engine, name):
    texts = [list(b"abcabcabc"), list(b"ab" * 9), list(b"12345")]
    asked = [jaxllm.Sampling(regex=PATTERN), jaxllm.Sampling(), jaxllm.Sampling(choices=["123451"])]
    drafting = jaxllm.Engine(params, draft=DRAFTERS[name](params), **SIZES)
    found = drafting.generate(texts, sampling=asked, max_new_tokens=40)
    assert tokens_of(found) == tokens_of(engine.generate(texts, sampling=asked, max_new_tokens=40))


def test_a_request_does_not_spoil_the_next_with_the_same_grammar(engine, monkeypatch):
    """Each text takes a few dozen of the lexer's states, and all of them together take more."""
    few = functools.partial(llguidance.LLParserLimits, max_lexer_states=600)
    monkeypatch.setattr(llguidance, "LLParserLimits", few)
    asked = {"regex": "[ab]*a[ab]{20}c", "temperature": 1e3, "max_new_tokens": 30, "seed": 0}
    asked["logit_bias"] = {ord("c"): -1e9}
    with pytest.raises(ValueError, match="too many states"):
        engine.generate(["x"], n=32, **asked)
    for done in engine.generate([f"{index}" for index in range(33)], **asked):
        assert re.fullmatch("[ab]{30}", done.text)


def test_a_slow_grammar_holds_up_no_other_request(params, engine, monkeypatch):
    advance, go_on = constraints.Constraint.advance, threading.Event()

    def stuck(self, tokens):
        if "a-f" in self.shared.grammar.source:
            go_on.wait()
        advance(self, tokens)

    asked = [{"regex": PATTERN, "n": 2}, {"regex": "[xy]{9}"}, {"max_new_tokens": 9}]
    expected = [engine.generate(["x"], **own)[0].token_ids for own in asked]
    monkeypatch.setattr(constraints.Constraint, "advance", stuck)
    hurried, found = jaxllm.Engine(params, **SMALL_POOL, mask_timeout=0.001), {}
    ids = [hurried.add("x", **own) for own in asked]
    try:
        while hurried.busy:
            found |= {u.request_id: u.completion.token_ids for u in hurried.step() if u.completion}
            if len(found) == 2:
                go_on.set()
    finally:
        go_on.set()
    assert list(found)[-1] == ids[0] and [found[own] for own in ids] == expected


@pytest.mark.parametrize(
    "name", ["plain", slow("ngram"), exhaustive("tree"), exhaustive("evicting")]
)
def test_late_masks_change_no_token(params, name, monkeypatch):
    options = {
        "evicting": SMALL_POOL | {"sparse": jaxllm.StreamingLLM(prompt_budget=16, evict_every=8)}
    }.get(name, SMALL_POOL)
    if name in DRAFTERS:
        options = SIZES | {"draft": DRAFTERS[name](params)}
    asked = {"regex": PATTERN, "n": 2, "logprobs": True}
    expected = jaxllm.Engine(params, **options).generate(models.prompts(20, 3, 9), **asked)

    fill, rng = masking._fill, np.random.default_rng(0)

    slide, slid = KVCacheManager.slide_window, {}

    def note(self, request, position):
        slid[request] = position
        slide(self, request, position)

    def often_late(masks, row, request):
        fill(masks, row, request)
        if request.steps_in_flight:  # a window must keep what the step's token attends to
            assert slid[request] < len(request.prompt) + request.constraint._length
        if request.steps_in_flight and rng.random() < 0.5:
            masks[1][row] = request.constraint.late = True

    monkeypatch.setattr(KVCacheManager, "slide_window", note)
    monkeypatch.setattr(masking, "_fill", often_late)
    found = jaxllm.Engine(params, **options).generate(models.prompts(20, 3, 9), **asked)
    assert tokens_of(found) == tokens_of(expected)
    np.testing.assert_allclose(*([d.logprobs for d in x] for x in (found, expected)), atol=1e-4)


def test_a_vocabulary_may_fill_its_last_word_of_bits(params):
    wide = params.replace(config=dataclasses.replace(params.config, vocab_size=9 * 32))
    grammar = constraints.compiled(wide, jaxllm.Sampling(regex="[ab]"))
    request = Request([0], 1, constraint=constraints.for_samples(grammar, 1)[0])
    masks = masking.start_masks(wide, [request], 2, [], [], None)()
    assert masks[0].tolist() == [[0, 0, 0, 0b110, 0, 0, 0, 0, 0], [-1] * 9]


def test_a_grammar_that_fails_later_costs_only_its_request(engine, monkeypatch):
    monkeypatch.setattr(constraints.Constraint, "unread", lambda *_: [ord("!")])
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
        {"prompt": "x", "json_schema": chain(1300)},
        {"custom_id": "c", "body": {"prompt": "x", "response_format": schema}},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("batch", folder, tmp_path / "in.jsonl", "-o", tmp_path / "out", *models.flags(SMALL_POOL))
    first, second, deep, third = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (first["text"], third["text"]) == ("only", "[1]")
    assert "regex cannot be enforced" in second["error"] and "200 levels" in deep["error"]


def test_a_constraint_that_allows_only_banned_tokens_is_named(engine):
    with pytest.raises(ValueError, match="allows only tokens that are banned"):
        engine.generate(["x"], choices=["a"], suppress_tokens=[ord("a")])
