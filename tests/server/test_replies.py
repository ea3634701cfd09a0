"""A reply comes apart in the same way, however it is cut into pieces."""

import json
import re

import pytest

from jaxllm.entrypoints.server.replies import FORMATS, tool_format_of

ADD = '{"name": "add", "arguments": {"a": 1}}'
CALL, LLAMA = f"<tool_call>\n{ADD}\n</tool_call>", ADD.replace("arguments", "parameters")
TRICKY = CALL.replace("1", '"</tool_call>"')
TOOLS = {"add": {"properties": {"a": {"type": ["integer", "string"]}}}}
CODER = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
THOUGHT, NEXT = "<|channel|>analysis<|message|>Hm <|", "<|end|><|start|>assistant"
TO_ADD = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}'
GLM = "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"
GEMMA, QUOTE = "<|tool_call>call:add{a:1}<tool_call|>", '<|"|>'
LFM = "<|tool_call_start|>[add(a=1)]<|tool_call_end|>"
MISTRAL = '[TOOL_CALLS]add[ARGS]{"a": 1}'
CALLS = {"hermes": CALL, "qwen3_coder": CODER, "harmony": TO_ADD, "glm4_moe": GLM}
CALLS |= {"gemma4": GEMMA, "lfm2": LFM, "mistral": MISTRAL}


def parser_for(format, tools=TOOLS, prompt_end="<|start|>assistant"):
    return FORMATS[format](prompt_end, tools if format else {}, constrained=False)


def parts(parser, text, size):
    deltas = [parser.feed(text[at : at + size], False) for at in range(0, len(text), size)]
    deltas.append(parser.feed("", True))
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert [call["index"] for call in calls] == list(range(parser.num_calls))
    return (
        "".join(delta.get("reasoning_content", "") for delta in deltas),
        "".join(delta.get("content", "") for delta in deltas),
        [json.loads(call["function"]["arguments"].encode())["a"] for call in calls],
    )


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
        ("glm4_moe", f"\n<think>Hm</think>\nSure.{GLM}\n{GLM}", "Hm", "Sure.", [1, 1]),
        ("glm4_moe", GLM.replace("\n", "") * 2, "", "", [1, 1]),
        ("glm4_moe", CALL, "", "", [1]),
        ("gemma4", f"<|channel>thought\nHm <<channel|>Sure.{GEMMA * 2}", "Hm <", "Sure.", [1, 1]),
        ("gemma4", "<|channel>thought\n<channel|>Yes", "", "Yes", []),
        ("gemma4", "<think>Hm</think>", "", "<think>Hm</think>", []),
        ("gemma4", GEMMA.removesuffix("<tool_call|>"), "", "", [1]),
        ("lfm2", f"<think>Hm</think>{LFM}Adding.", "Hm", "Adding.", [1]),
        ("lfm2", LFM.replace("1)", "1), add(a=2)"), "", "", [1, 2]),
        ("lfm2", LFM.replace("[add(a=1)]", "\n add(a = 1,)\n"), "", "", [1]),
        ("lfm2", LFM.replace("add(a=1)", ADD), "", "", [1]),
        ("mistral", f"[THINK]Hm [/[/THINK]So [1].{MISTRAL * 2}", "Hm [/", "So [1].", [1, 1]),
        ("mistral", f"{MISTRAL}\nAdding.", "", "Adding.", [1]),
        ("mistral", MISTRAL.replace("add", "add[CALL_ID]a1b2c3d4e"), "", "", [1]),
    ],
)
def test_parts(size, format, text, reasoning, content, arguments):
    assert parts(parser_for(format), text, size) == (reasoning, content, arguments)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("glm4_moe", GLM.replace("add", "other")),
        ("glm4_moe", GLM.removesuffix("</tool_call>")),  # more arguments might have come
        ("glm4_moe", "<tool_call>add"),
        ("glm4_moe", GLM.replace("</arg_value>", "")),
        ("gemma4", GEMMA.replace("add", "other")),
        ("gemma4", GEMMA.replace("1", "one")),
        ("gemma4", GEMMA.replace("1", f"{QUOTE}open")),
        ("gemma4", GEMMA.replace("}", "} and")),
        ("gemma4", GEMMA.replace("{a:1}", "[1]")),
        ("lfm2", "[add(a=1)]"),
        *(
            ("lfm2", LFM.replace("add(a=1)", call))
            for call in ["", "add", "add(1)", "add(**{'a': 1})", "add(a=1), other()", "add(a=1"]
        ),
        *(
            ("lfm2", LFM.replace("1", value))
            for value in ["one", "1 + 1", "exit()", "f'{1}'", "{1}", "{1: 2}", "NaN", "'open"]
        ),
        pytest.param("lfm2", LFM.replace("1", "[" * 300 + "]" * 300), id="deep list"),
        pytest.param("lfm2", LFM.replace("1", "~" * 10_000 + "1"), id="deep operators"),
        ("mistral", MISTRAL.replace("add", "other")),
        ("mistral", MISTRAL[:-1]),
        ("mistral", "[TOOL_CALLS]add[ARGS]1"),
    ],
)
def test_text_that_only_looks_like_a_call(format, text):
    for size in (1 + len(text) // 100, len(text)):
        assert parts(parser_for(format), text, size) == ("", text, [])


@pytest.mark.parametrize(
    ("format", "text", "value"),
    [
        ("glm4_moe", " 007\n", " 007\n"),
        ("glm4_moe", "a</arg_value>b</tool_call>", "a</arg_value>b</tool_call>"),
        ("gemma4", f'{QUOTE}b:"é",\\n\n}}<tool_call|>{QUOTE}', 'b:"é",\\n\n}<tool_call|>'),
        ("gemma4", f"[{QUOTE * 2},{QUOTE}1{QUOTE}, -1.5,true,None]", ["", "1", -1.5, True, None]),
        ("gemma4", f"{{b c :{{}}, {QUOTE}d{QUOTE}:null}}", {"b c": {}, "d": None}),
        ("gemma4", '{"b:": "\\"<tool_call|>"}', {"b:": '"<tool_call|>'}),
        ("lfm2", """'it\\'s "é"\\n'""", """it's "é"\n"""),
        ("lfm2", '"two\nlines<|tool_call_end|>"', "two\nlines<|tool_call_end|>"),
        ("lfm2", """['''a'b''', r"\\d", '']""", ["a'b", "\\d", ""]),
        ("lfm2", '"\\ud83d\\ude00"', "😀"),
        ("lfm2", "{'b': (-1.5, True, None, false)}", {"b": [-1.5, True, None, False]}),
        ("mistral", '"}[TOOL_CALLS]"', "}[TOOL_CALLS]"),
    ],
)
def test_values(format, text, value):
    for size in (1, 1000):
        found = parts(parser_for(format), CALLS[format].replace("1", text), size)
        assert found == ("", "", [value])


@pytest.mark.parametrize("format", CALLS)
def test_names_need_not_be_identifiers(format):
    text = re.sub(r"\ba\b", "from", CALLS[format]).replace("add", "3d.get-time")
    (call,) = parser_for(format, {"3d.get-time": {}}).feed(text, True)["tool_calls"]
    assert call["function"]["name"] == "3d.get-time"
    assert list(json.loads(call["function"]["arguments"])) == ["from"]


@pytest.mark.parametrize(("format", "text"), CALLS.items())
def test_arguments_keep_their_spelling(format, text):
    parser = parser_for(format, {"add": {"properties": {"a": {"type": "number"}}}})
    (call,) = parser.feed(text.replace("1", "1e999"), True)["tool_calls"]
    assert call["function"]["arguments"].replace(" ", "") == '{"a":1e999}'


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
@pytest.mark.parametrize("format", ["qwen3_coder", "glm4_moe"])
def test_the_schema_gives_an_argument_its_type(format, schema, text, value):
    name = {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/name"}]}
    tools = {"add": {"properties": {"a": schema}, "$defs": {"name": name}}}
    (call,) = parser_for(format, tools).feed(CALLS[format].replace("1", text), True)["tool_calls"]
    assert call["function"]["arguments"] == json.dumps({"a": value})


@pytest.mark.parametrize(
    ("format", "prompt_end", "text", "reasoning"),
    [
        (None, "<think>\n", "Hm</think>Yes", "Hm"),
        ("glm4_moe", "<think>", "Hm</think>Yes", "Hm"),
        ("glm4_moe", "<think></think>", "\nYes", ""),
        ("gemma4", "<|channel>thought\n", "Hm<channel|>Yes", "Hm"),
        ("gemma4", "<|channel>thought\n<channel|>", "Yes", ""),
    ],
)
def test_a_template_may_open_or_close_the_reasoning(format, prompt_end, text, reasoning):
    assert parts(parser_for(format, prompt_end=prompt_end), text, 1) == (reasoning, "Yes", [])


@pytest.mark.parametrize(
    ("template", "format"),
    [
        ("use <tool_call> tags", "hermes"),
        ('Respond with {"name": n, "parameters": p}', "llama3"),
        ("<tool_call>\n<function=name>", "qwen3_coder"),
        ("<|channel|>final<|message|>", "harmony"),
        ("<tool_call>name<arg_key>", "glm4_moe"),
        ('tool["parameters"] <|tool_call>call:', "gemma4"),
        ("<|tool_call_start|>[", "lfm2"),
        ("<|im_start|>List of tools: [", "lfm2"),
        ("[TOOL_CALLS]name[ARGS]", "mistral"),
        ("[TOOL_CALLS] [", None),
        ("{{ x }}", None),
    ],
)
def test_the_template_names_the_format(template, format):
    assert tool_format_of(template) == format
