"""A reply comes apart in the same way, however it is cut into pieces."""

import json

import pytest

from jaxllm.entrypoints.server.replies import FORMATS, tool_format_of

ADD = '{"name": "add", "arguments": {"a": 1}}'
CALL, LLAMA = f"<tool_call>\n{ADD}\n</tool_call>", ADD.replace("arguments", "parameters")
TRICKY = CALL.replace("1", '"</tool_call>"')
TOOLS = {"add": {"properties": {"a": {"type": ["integer", "string"]}}}}
CODER = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
THOUGHT, NEXT = "<|channel|>analysis<|message|>Hm <|", "<|end|><|start|>assistant"
TO_ADD = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}'


def parser_for(format, tools=TOOLS, prompt_end="<|start|>assistant"):
    return FORMATS[format](prompt_end, tools if format else {}, constrained=False)


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("format", "text", "reasoning", "content", "arguments"),
    [
        (None, " a < b <thin", "", " a < b <thin", []),
        (None, "<think>Hm < 2</think>\n\nYes", "Hm < 2", "Yes", []),
        (None, "<think>cut short</thi", "cut short</thi", "", []),
        (None, CALL, "", CALL, []),
        ("hermes", f"<think>Hm</think>Sure.{CALL}\n{CALL}", "Hm", "Sure.", [1, 1]),
        ("hermes", f"<think>{CALL}</think>No.", CALL, "No.", []),
        ("hermes", TRICKY, "", "", ["</tool_call>"]),
        ("hermes", f"<tool_call>{ADD}", "", "", [1]),
        ("hermes", CALL[:30], "", CALL[:30], []),
        ("hermes", CALL.replace("add", "other"), "", CALL.replace("add", "other"), []),
        ("llama3", LLAMA, "", "", [1]),
        ("llama3", f"<|python_tag|>{LLAMA}; {LLAMA}", "", "", [1, 1]),
        ("llama3", '{"answer": 4}', "", '{"answer": 4}', []),
        ("llama3", f"{LLAMA} is a call", "", f"{LLAMA} is a call", []),
        ("llama3", f"Like {LLAMA}", "", f"Like {LLAMA}", []),
        ("hermes", CALL.replace("1", "NaN"), "", CALL.replace("1", "NaN"), []),
        ("qwen3_coder", f"<think>Hm</think>Sure.{CODER}\n{CODER}", "Hm", "Sure.", [1, 1]),
        ("qwen3_coder", CODER.replace("1", "a\n</tool_call>"), "", "", ["a\n</tool_call>"]),
        ("qwen3_coder", CODER.replace("1", "</parameter>\n."), "", "", ["</parameter>\n."]),
        ("qwen3_coder", CODER.replace("\n", ""), "", "", [1]),
        ("qwen3_coder", CODER[:-30], "", CODER[:-30], []),
        ("qwen3_coder", CODER.replace("add", "other"), "", CODER.replace("add", "other"), []),
        ("qwen3_coder", CALL, "", "", [1]),
        ("harmony", f"{THOUGHT}{NEXT}<|channel|>final<|message|>Yes", "Hm <|", "Yes", []),
        ("harmony", THOUGHT, "Hm <|", "", []),
        ("harmony", f"{THOUGHT}{NEXT}<|channel|>fin", "Hm <|", "", []),
        ("harmony", f"{THOUGHT}{NEXT}{TO_ADD}", "Hm <|", "", [1]),
        ("harmony", ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}', "", "", [1]),
        ("harmony", f"<|channel|>commentary<|message|>So.{NEXT}{TO_ADD}", "", "So.", [1]),
        ("harmony", f"{TO_ADD}<|call|><|start|>assistant{TO_ADD}", "", "", [1, 1]),
        ("harmony", TO_ADD.replace("1", '"<|end|>"'), "", "", ["<|end|>"]),
        ("harmony", TO_ADD[:-1], "", '{"a": 1', []),
        ("harmony", TO_ADD.replace("add", "other"), "", '{"a": 1}', []),
        ("harmony", "No header", "", "No header", []),
    ],
)
def test_parts(size, format, text, reasoning, content, arguments):
    parser = parser_for(format)
    deltas = [parser.feed(text[at : at + size], False) for at in range(0, len(text), size)]
    deltas.append(parser.feed("", True))
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == reasoning
    assert "".join(delta.get("content", "") for delta in deltas) == content
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert [json.loads(call["function"]["arguments"])["a"] for call in calls] == arguments
    assert [call["index"] for call in calls] == list(range(parser.num_calls))


@pytest.mark.parametrize(
    ("format", "text"), [("hermes", CALL), ("qwen3_coder", CODER), ("harmony", TO_ADD)]
)
def test_arguments_keep_their_spelling(format, text):
    parser = parser_for(format, {"add": {"properties": {"a": {"type": "number"}}}})
    (call,) = parser.feed(text.replace("1", "1e999"), True)["tool_calls"]
    assert call["function"]["arguments"] == '{"a": 1e999}'


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "7 or 8", "7 or 8"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/name"}, "7", "7"),
        ({}, '{"b": 1}', {"b": 1}),
        (None, "7", "7"),
    ],
)
def test_the_schema_gives_an_argument_its_type(schema, text, value):
    name = {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/name"}]}
    tools = {"add": {"properties": {"a": schema}, "$defs": {"name": name}}}
    (call,) = parser_for("qwen3_coder", tools).feed(CODER.replace("1", text), True)["tool_calls"]
    assert call["function"]["arguments"] == json.dumps({"a": value})


def test_a_template_may_open_the_reasoning():
    delta = parser_for(None, prompt_end="<think>\n").feed("Hm</think>Yes", True)
    assert delta == {"reasoning_content": "Hm", "content": "Yes"}


@pytest.mark.parametrize(
    ("template", "format"),
    [
        ("use <tool_call> tags", "hermes"),
        ('Respond with {"name": n, "parameters": p}', "llama3"),
        ("<tool_call>\n<function=name>", "qwen3_coder"),
        ("<|channel|>final<|message|>", "harmony"),
        ("<tool_call>name<arg_key>", None),
        ("{{ x }}", None),
    ],
)
def test_the_template_names_the_format(template, format):
    assert tool_format_of(template) == format
