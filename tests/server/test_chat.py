"""From a chat request to a prompt and a grammar, and from scripted tokens to choices."""

import itertools
import json

import jsonschema
import numpy as np
import pytest

from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.entrypoints.server.replies import tool_format_of
from jaxllm.grammars.constraint import compiled
from tests import models
from tests.server.scripted import HELLO, chat, chunks, ids, model_with, prompt_of, reply

# These do what the templates of the real models do, in brief.
ONE_SYSTEM = """{% for m in messages %}{% if m.role in ('user', 'assistant') or loop.first %}\
[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"""
CALLS = """{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}\
{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"""
HERMES = "{# tools <tool_call> #}" + CALLS
CODER = "{# tools <tool_call><function= #}" + CALLS
GLM = "{# tools <tool_call><arg_key> #}" + CALLS
GEMMA = "{# tools <|tool_call> #}" + CALLS
LFM = "{# tools <|tool_call_start|> #}" + CALLS
MISTRAL = "{# tools [TOOL_CALLS][ARGS] #}" + CALLS
LLAMA = """{# tools "parameters" #}{% for m in messages %}{% if 'tool_calls' in m %}\
{% if m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}\
[call]{{ m.tool_calls[0].function.name }}{% else %}[{{ m.role }}]{{ m.content }}{% endif %}\
{% endfor %}"""
HARMONY = """{% for t in tools or [] %}{{ '// ' + t.function.description }}{% endfor %}\
{% for m in messages %}{% if 'tool_calls' in m %}{{ m.thinking }}[call]\
{{ m.tool_calls[0].function.name }}{% else %}<|start|>{{ m.role }}<|channel|>final<|message|>\
{{ m.content }}<|end|>{% endif %}{% endfor %}\
{% if add_generation_prompt %}<|start|>assistant{% endif %}"""


def tool(name, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def said(role, content=None, **fields):
    return {"role": role, "content": content} | fields


def call(name, arguments="{}"):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def allows(model, route, text):
    tokens = ids(model, text) if isinstance(text, str) else text
    matcher = compiled(model.params, route.sampling).matcher()
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def calls_in(choice):
    functions = [own["function"] for own in choice["message"].get("tool_calls", ())]
    return [(own["name"], json.loads(own["arguments"])) for own in functions]


ADD, NOW = tool("add", ["a"], a={"type": "integer"}), tool("now")


@pytest.mark.parametrize("template", [ONE_SYSTEM, CALLS])
def test_leading_instructions_are_joined(template):
    messages = [said("system", "A"), said("developer", [{"type": "text", "text": "B"}]), *HELLO]
    assert prompt_of(model_with(template), messages) == "[system]A\n\nB[user]Hello"


def test_a_later_instruction_is_written_or_refused():
    messages = [*HELLO, said("developer", "Hello")]
    assert prompt_of(model_with(CALLS), messages) == "[user]Hello[system]Hello"
    with pytest.raises(ValueError, match="leave out the 'system' message"):
        chat(model_with(ONE_SYSTEM), messages)


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        (said("User", "a"), "role 'User'"),
        (said(["user"], "a"), "role"),
        ({"content": "a"}, "role None"),
        (said("user"), "needs a 'content'"),
        (said("assistant", 1, tool_calls=[call("now")]), "needs a 'content'"),
        (said("assistant", function_call={"name": "now"}), "function_call"),
        (said("assistant", tool_calls=[{"function": {}}]), "function with a name"),
        (said("assistant", tool_calls=[call("add", str([0] * 100_001))]), "100000 values"),
        (said("assistant", tool_calls=[call("now")] * 4096), "4096 messages"),
    ],
)
def test_messages_that_are_refused(message, problem):
    with pytest.raises(ApiError, match=problem) as raised:
        chat(model_with(LLAMA), [*HELLO, message])
    assert raised.value.status == 400


@pytest.mark.parametrize(
    ("message", "written"),
    [
        ({"role": "assistant"}, ""),
        (said("assistant", refusal=None, audio=None, function_call=None, tool_calls=None), ""),
        (said("assistant", "", tool_calls=[]), ""),
        (said("assistant", reasoning_content="Hm"), ""),
        (said("assistant", refusal="No."), "No."),
        (said("assistant", [{"type": "refusal", "refusal": "No."}]), "No."),
        (said("assistant", tool_calls=[call("now", "")]), "now{}"),
        (said("assistant", tool_calls=[call("now", None)]), "now{}"),
        (said("assistant", tool_calls=[call("add", '{"a": null}')]), 'add{"a": null}'),
    ],
)
def test_a_reply_can_be_sent_back(message, written):
    assert prompt_of(model_with(HERMES), [message, *HELLO]) == f"[assistant]{written}[user]Hello"


@pytest.mark.parametrize(("arguments", "written"), [('{"a":"é"}', '{"a": "é"}'), ("", "{}")])
def test_a_template_that_takes_arguments_as_text(arguments, written):
    model = model_with(CALLS.replace("c.function.arguments | tojson", "'' + c.function.arguments"))
    asking = said("assistant", tool_calls=[call("add", arguments)])
    assert prompt_of(model, [asking]) == f"[assistant]add{written}"


@pytest.mark.parametrize(
    "template",
    [models.TEMPLATE, CALLS.replace("m.tool_calls", "m.tool_calls if m.content is none")],
)
def test_calls_that_the_template_would_drop(template):
    model = model_with("{# <tool_call> #}" + template)
    found = prompt_of(model, [said("assistant", "So.", tool_calls=[call("now")])])
    assert 'So.\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>' in found


@pytest.mark.parametrize(
    ("first", "second", "written"),
    [
        ("now", "add", "[call]add[tool]2[call]now[tool]1"),
        (None, None, "[call]add[tool]1[call]now[tool]2"),
    ],
)
def test_each_of_two_calls_stands_before_its_result(first, second, written):
    asking = said("assistant", "So.", tool_calls=[call("add"), call("now")])
    results = [said("tool", "1", tool_call_id=first), said("tool", "2", tool_call_id=second)]
    assert prompt_of(model_with(LLAMA), [asking, *results]) == f"[assistant]So.{written}"


def test_lfm2_reads_the_calls_that_are_written_for_its_template():
    model = model_with("{# tools <|tool_call_start|> #}{{ messages[-1].content }}")
    arguments = {"a": 'it\'s "é"\n', "b": [True, None, {"c": "\\"}]}
    written = prompt_of(model, [said("assistant", tool_calls=[call("add", json.dumps(arguments))])])
    assert written.startswith('<|tool_call_start|>[add(a="it')
    choice = reply(model, chat(model, tools=[ADD]), ids(model, written))
    assert calls_in(choice) == [("add", arguments)]


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (GEMMA.replace("{{ m.c", "{{ m.reasoning_content }}{{ m.c"), "So.[assistant]Hmnow{}"),
        (LFM.replace("{{ m.c", "{{ m.thinking }}{{ m.c"), "HmSo.now{}"),
        (MISTRAL, "[THINK]Hm[/THINK]So.now{}"),
    ],
)
def test_reasoning_and_content_reach_the_template_where_it_reads_them(template, written):
    asking = said("assistant", "So.", reasoning_content="Hm", tool_calls=[call("now")])
    assert prompt_of(model_with(template), [asking]) == f"[assistant]{written}"


def test_a_result_in_parts_reaches_the_template_as_text():
    model = model_with("{# for part in content #}" + GLM)
    assert prompt_of(model, [said("tool", [{"type": "text", "text": "1"}])]) == "[tool]1"


def test_mistral_has_ids_of_nine_characters():
    model = model_with(
        "{# [TOOL_CALLS][ARGS] #}{% for m in messages %}{% for c in m.tool_calls %}"
        "{{ c.function.name }} {{ c.id }} {% endfor %}{{ m.tool_call_id }} {% endfor %}"
    )
    asking = said("assistant", tool_calls=[call("add"), call("now")])
    prompt = prompt_of(model, [asking, said("tool", "1", tool_call_id="now")])
    _, add, _, now, answered = prompt.split()
    assert add != now == answered and len(now) == 9 and now.isalnum()


@pytest.mark.parametrize(
    ("template", "opened", "closed"),
    [
        (CODER, "<think>\n", "</think>\n\n"),
        (CODER, "<think>\n\n</think>\n\n", ""),
        (GLM, "<think>", "</think>"),
        (GEMMA, "<|channel>thought\n", "<channel|>"),
    ],
)
def test_a_constraint_closes_the_reasoning_that_the_template_opens(template, opened, closed):
    model = model_with(template + "{{ " + repr(opened) + " }}")
    assert prompt_of(model, tools=[NOW]).endswith(opened)
    assert prompt_of(model, tools=[NOW], tool_choice="required").endswith(opened + closed)
    assert prompt_of(model, regex="a").endswith(opened + closed)


@pytest.mark.parametrize(
    ("template", "end"), [(GLM, "<|observation|>"), (GEMMA, "<|tool_response>")]
)
def test_a_reply_ends_where_the_results_would_begin(template, end):
    model = model_with(template)
    assert list(chat(model, tools=[NOW]).sampling.stop_token_ids) == ids(model, end)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools(mode):
    model, allowed = model_with(HERMES), {"mode": mode, "tools": [NOW]}
    asked = {
        "tools": [ADD, NOW],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
    }
    now = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    add = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert calls_in(reply(model, chat(model, **asked), ids(model, now + add))) == [("now", {})]
    route = chat(model, **asked)
    if mode == "auto":
        assert route.sampling.constraint is None
    else:
        assert [allows(model, route, text) for text in (now, add, "Hm")] == [True, False, False]
    with pytest.raises(ApiError, match="does not list"):
        chat(model, **asked | {"tools": [ADD]})


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("template", "before", "content", "after"),
    [
        (HERMES, "", "Yes, é猫 <tool", ""),
        (HERMES, "<think>Hmé</think>\n\n", "éYes cat", ""),
        (HERMES + "<think>", "Hm</think>", "Yes", ""),
        (HERMES, "<think>Hm", "", ""),
        (HERMES, "<|im_end|>", "Yes<", '<tool_call>{"name": "now"}</tool_call>\n'),
        (GLM, "", "Yes", "<tool_call>now</tool_call>"),
        (GEMMA, "<|channel>thought\nHm<channel|>", "Yes", "<|tool_call>call:now{}<tool_call|>"),
        (LFM, "<|tool_call_start|>[now()]<|tool_call_end|>", "Yes", ""),
        (MISTRAL, "[THINK]Hm[/THINK]", "Yes", "[TOOL_CALLS]now[ARGS]{}"),
        (LLAMA, "", '{"Yes": 1}', ""),
        (LLAMA, "", "", '{"name": "now"}'),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>",
            "Yes猫",
            "",
        ),
    ],
)
def test_logprobs_are_those_of_the_content(size, template, before, content, after):
    model = model_with(template)
    route, own = chat(model, logprobs=True, tools=[NOW]), ids(model, content)
    found = chunks(model, route, [*ids(model, before), *own, *ids(model, after)], size)
    entries = [entry for chunk in found for entry in chunk["logprobs"]["content"]]
    assert "".join(chunk["delta"].get("content", "") for chunk in found) == content
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == content
    first = len(ids(model, before))
    assert [-entry["logprob"] for entry in entries] == list(range(first, first + len(own)))


def test_logprobs_leave_out_a_stop_string():
    model = model_with()
    choice = reply(model, chat(model, logprobs=True, stop=" dog"), ids(model, "Yes cat dog"))
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["Yes", " cat"]


def test_with_token_ids_each_has_its_logprob():
    model = model_with()
    tokens = ids(model, "<think>Hm</think>Yes")
    found = chunks(model, chat(model, logprobs=True, return_token_ids=True), tokens)
    assert [c["token_ids"] for c in found] == [[i] for i in [*tokens, model.tokenizer.eos_token_id]]
    assert [c["logprobs"]["content"][0]["logprob"] for c in found] == [0, -1, -2, -3, -4]


THOUGHT = "<|channel|>analysis<|message|>Hm {<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
TO_ADD = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>"


def test_harmony_has_its_json_in_the_final_channel():
    model, asked = model_with(HARMONY), {"response_format": json_format({"type": "array"})}
    route = chat(model, **asked)
    assert allows(model, route, FINAL + "[1]") and allows(model, route, THOUGHT + FINAL + "[1]")
    for text in ("[1]", FINAL + "Hm", THOUGHT, "<|channel|>analysis<|message|>[1]"):
        assert not allows(model, route, text)
    spelt = [*ids(model, "<|end"), *ids(model, "|>")]
    thought = [*ids(model, "<|channel|>analysis<|message|>"), *spelt]
    assert not allows(model, route, thought + ids(model, f"<|end|><|start|>assistant{FINAL}[]"))
    tokens = [*ids(model, THOUGHT + FINAL + '["'), *spelt, *ids(model, '"]')]
    message = reply(model, route, tokens)["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm {", '["<|end|>"]')


def test_harmony_with_a_required_call():
    model = model_with(HARMONY)
    route = chat(model, tools=[ADD], tool_choice="required", skip_special_tokens=True)
    assert route.sampling.stop_token_ids == tuple(ids(model, "<|call|><|return|>"))
    assert not allows(model, route, TO_ADD + "{}") and not allows(model, route, FINAL + "{}")
    text = THOUGHT + TO_ADD + '{"a": 1}'
    assert allows(model, route, text)
    choice = reply(model, route, ids(model, text))
    assert (choice["finish_reason"], calls_in(choice)) == ("tool_calls", [("add", {"a": 1})])
    back = prompt_of(model, [choice["message"]], tools=[ADD])
    assert back == "// Hm {[call]add<|start|>assistant"


def test_harmony_where_the_prompt_opens_the_content():
    model = model_with(HARMONY)
    assert prompt_of(model, regex=" to=a").endswith("<|start|>assistant" + FINAL)
    continued = {"chat_template_kwargs": {"continue_final_message": True}}
    for route in (chat(model, regex=" to=a"), chat(model, [said("assistant", "Go")], **continued)):
        assert reply(model, route, ids(model, " to=a"))["message"]["content"] == " to=a"


def test_qwen3_coder_is_held_to_its_own_form():
    model = model_with(CODER)
    asked = {"tools": [tool("save", ["text"], text={"type": "string"}, n={"type": "integer"})]}
    route = chat(model, **asked, tool_choice="required")
    form = "<tool_call>\n<function=save>\n{}</function>\n</tool_call>".format
    first, second = (f"<parameter={name}>\n{{}}\n</parameter>\n".format for name in ("text", "n"))
    text = form(first(1) + second(2))
    assert allows(model, route, text) and allows(model, route, form(first("a\n<b>")))
    assert not allows(model, route, form(first(1) + second("x")))
    assert not allows(model, route, form(second(2)))
    assert calls_in(reply(model, route, ids(model, text))) == [("save", {"text": "1", "n": 2})]


SAVE = tool("save", ["text"], text={"type": "string"}, n={"type": "integer"})
GLM_TEXT = "<arg_key>text</arg_key><arg_value>1\n<b></arg_value>"
GLM_BOTH = GLM_TEXT + "<arg_key>n</arg_key><arg_value>2</arg_value>"
GEMMA_TEXT, LFM_TEXT = 'text:<|"|>1\n<b><|"|>', r'text="1\n<b>"'


@pytest.mark.parametrize(
    ("template", "form", "text", "both"),
    [
        (GLM, "<tool_call>save@</tool_call>", GLM_TEXT, GLM_BOTH),
        (GLM, "<tool_call>save\n@\n</tool_call>", GLM_TEXT, GLM_BOTH.replace("><arg", ">\n<arg")),
        (GEMMA, "<|tool_call>call:save{@}<tool_call|>", GEMMA_TEXT, f"n:2,{GEMMA_TEXT}"),
        (LFM, "<|tool_call_start|>[save(@)]<|tool_call_end|>", LFM_TEXT, f"{LFM_TEXT}, n=2"),
        (MISTRAL, "[TOOL_CALLS]save[ARGS]{@}", r'"text": "1\n<b>"', r'"text": "1\n<b>", "n": 2'),
    ],
    ids=["GLM-4.7", "GLM-4.5", "Gemma 4", "LFM2", "Ministral 3"],
)
def test_a_required_call_has_the_form_of_its_model(template, form, text, both):
    model, whole = model_with(template), form.replace("@", both)
    twice = (whole * 2).replace("]<|tool_call_end|><|tool_call_start|>[", ", ")
    route = chat(model, tools=[SAVE, NOW], tool_choice="required")
    assert all(allows(model, route, own) for own in (whole, twice, form.replace("@", text)))
    wrong = ["Hm", form.replace("@", ""), whole.replace("2", "2.5"), whole.replace("save", "x")]
    assert not any(allows(model, route, own) for own in wrong)
    choice = reply(model, route, ids(model, twice))
    assert calls_in(choice) == [("save", {"text": "1\n<b>", "n": 2})] * 2
    named = chat(model, tools=[SAVE, NOW], tool_choice=SAVE)
    assert allows(model, named, whole) and not allows(model, named, twice)


def test_gemma4_cannot_spell_a_quote_inside_a_string():
    model = model_with(GEMMA)
    route = chat(model, tools=[SAVE], tool_choice="required")
    head, tail = ids(model, '<|tool_call>call:save{text:<|"|>'), ids(model, '<|"|>}<tool_call|>')
    assert all(allows(model, route, head + ids(model, text) + tail) for text in ("", '<|"|'))
    assert not allows(model, route, head + ids(model, "<|") + ids(model, '"|>') + tail)


@pytest.mark.parametrize("required", ["", "b", "ae"])
def test_commas_stand_between_any_of_the_arguments(required):
    model, properties = model_with(LFM), dict.fromkeys("abcde", DIGIT)
    route = chat(model, tools=[tool("f", required, **properties)], tool_choice="required")
    for keys in (own for size in range(6) for own in itertools.combinations("abcde", size)):
        text = f"<|tool_call_start|>[f({', '.join(f'{key}=1' for key in keys)})]<|tool_call_end|>"
        assert allows(model, route, text) == (set(required) <= set(keys))


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
FIELDS = {
    "kind": {"type": "string", "enum": ["1", "é", "", "1<"]},
    "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    "maybe": {"enum": ["null", None]},
    "digit": {"$ref": "#/$defs/digit"},
}


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": FIELDS, "required": ["kind", "code"], "$defs": {"digit": DIGIT}},
        {
            "properties": {"a": DIGIT, "b": {"$ref": "#/properties/a"}},
            "additionalProperties": False,
        },
        {"anyOf": [{"const": {"a": 1}}, {"const": {"b": "2"}}]},
        {"properties": {"a b<": DIGIT}, "required": ["a b<"], "additionalProperties": False},
        {"properties": {}},
    ],
)
@pytest.mark.parametrize("template", [CODER, GLM, GEMMA, LFM], ids=tool_format_of)
def test_whatever_a_model_may_write_fits_the_schema(template, schema):
    model, rng = model_with(template), np.random.default_rng(0)
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for _ in range(8):
        route = chat(model, tools=tools, tool_choice="required", parallel_tool_calls=False)
        matcher, tokens = compiled(model.params, route.sampling).matcher(), []
        while not matcher.is_accepting():
            tokens.append(int(rng.choice(np.flatnonzero(list(matcher.compute_logit_bias())))))
            assert matcher.consume_token(tokens[-1])
        ((_, arguments),) = calls_in(reply(model, route, tokens))
        jsonschema.validate(arguments, schema)
