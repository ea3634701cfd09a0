"""Input files as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import numpy as np
import pytest

from jaxllm.prompt_files import text
from jaxllm.prompt_files.rows import Rows

ROWS = [
    {"id": "a", "prompt": 'Größe "}]\\', "max_new_tokens": 3},
    {"messages": [{"role": "user", "content": "猫\u2028🙂"}]},
    {"token_ids": [1, 2]},
]
EXPECTED = [
    ("a", ROWS[0]["prompt"], {"max_new_tokens": 3}, None),
    (1, ROWS[1]["messages"], {}, None),
    (2, [1, 2], {}, None),
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
VARIANTS = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "joined files": b"".join(f"{json.dumps(row)}\n".encode("utf-8-sig") for row in ROWS),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + CLEAN.replace("\n", "\n\t\n")).encode(),
    "no final newline": CLEAN[:-1].encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(json.dumps(ROWS).encode()),
    "rows over two lines": CLEAN.replace(": ", ":\n").encode(),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode("utf-16"),
    "indented rows": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "capitals": CLEAN.replace("prompt", "Prompt").replace("role", "Role").encode(),
    "spellings": CLEAN.replace("max_new_tokens", "Max New Tokens").replace("_ids", "Ids").encode(),
    "role": CLEAN.replace('"user"', '" User"').encode(),
    "data frame": CLEAN.replace(": 3}", ': 3.0, "seed": null}').replace("2]", "2.0]").encode(),
}


def read(tmp_path, data, name="in.jsonl", **options):
    (tmp_path / name).write_bytes(data)
    return list(Rows(tmp_path / name, **options))


@pytest.mark.parametrize("piece", [7, text.PIECE])
@pytest.mark.parametrize("name", VARIANTS)
def test_variants(tmp_path, monkeypatch, name, piece):
    monkeypatch.setattr(text, "PIECE", piece)
    rows = read(tmp_path, VARIANTS[name])
    assert [(row.id, row.prompt, row.options, row.error) for row in rows] == EXPECTED


def test_plain_text(tmp_path):
    rows = read(tmp_path, '  one\r\n\r\n{"two"}'.encode("utf-16"), "in.TXT")
    assert [(row.id, row.line, row.prompt) for row in rows] == [(0, 1, "  one"), (1, 3, '{"two"}')]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "cut', "not valid JSON"),
        (b"[1, 2]", "a row is an object"),
        (b'[{"role": "user"}, {"role": "user"}]', "a row is an object"),
        (b'{"prompt": "caf\xe9"}', "not valid UTF-8"),
        (b'{"prompt": "a", "token_ids": [1]}', "exactly one of"),
        (b'{"prompt": "a", "Prompt": "b"}', "appears twice"),
        (b'{"prompt": [1]}', "prompt must be a string"),
        (b'{"token_ids": "a"}', "must be a list of integers"),
        (b'{"prompt": "a", "temprature": 1}', "did you mean 'temperature'"),
        (b'{"prompt": "a", "id": [1]}', "id must be a string or an integer"),
        (b'{"stop": ' + b"[" * 40 + b"]" * 40 + b"}", "nested more than 32"),
        (b"[" * 100_000, "nested more than 32"),
        (b"x" * (text.MAX_CHARACTERS + 1), "longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_spoils_no_other(tmp_path, line, message):
    bad, good, again = read(tmp_path, line + b'\n\n{"prompt": "a"}\n' + line)
    assert message in bad.error and message in again.error
    assert (bad.line, good.line, good.prompt, good.error) == (1, 3, "a", None)


@pytest.mark.parametrize(
    "broken",
    ['{"prompt": "5" tall"}', '{"prompt": "b"', '{"stop": [', '{"prompt": "b,\n  c"}', "{"],
)
@pytest.mark.parametrize("layout", ["A\nB\nA\nB", "B\nA\nB\n\nA"])
def test_an_open_row_swallows_no_other(tmp_path, layout, broken):
    rows = read(tmp_path, layout.replace("A", '{"prompt": "a"}').replace("B", broken).encode())
    assert [row.prompt for row in rows if not row.error] == ["a", "a"]


def test_no_id_comes_twice(tmp_path):
    rows = read(tmp_path, b'{"id": 1, "prompt": "a"}\nbroken\n{"id": 1, "prompt": "b"}')
    assert [row.id for row in rows] == [1, None, None]
    assert rows[2].error == "the id 1 is already that of line 1"


def test_a_row_without_an_id_takes_none_that_is_in_use(tmp_path):
    lines = [{"id": 1}, {"id": None}, {}, {"id": 2}, {}]
    rows = read(tmp_path, "\n".join(json.dumps(row | {"prompt": "a"}) for row in lines).encode())
    assert [row.id for row in rows] == [1, "row-1", "row-2", 2, 4]
    assert not any(row.error for row in rows)


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_rows_inside_a_row_are_not_rows(tmp_path, indent):
    row = {"role": "x", "prompt": "a", "examples": [{"prompt": "b"}, {"prompt": "c"}]}
    layouts = [json.dumps([row], indent=indent), json.dumps([row]).replace("{", "\n{")]
    for layout in layouts:
        rows = read(tmp_path, layout.encode(), ignore_unknown=True)
        assert [(row.prompt, row.error) for row in rows] == [("a", None)]


def test_text_that_begins_like_parquet(tmp_path):
    assert read(tmp_path, b"PAR1 is a protein", "in.txt")[0].prompt == "PAR1 is a protein"
    with pytest.raises(ValueError, match="is Parquet; save it as"):
        read(tmp_path, b"PAR1\x15\x04", "in.parquet")


@pytest.mark.parametrize(("content", "suffix"), [(CLEAN, "jsonl"), ("id\tprompt\n1\ta", "csv")])
def test_rows_in_a_file_named_txt_get_a_warning(tmp_path, content, suffix):
    with pytest.warns(UserWarning, match=f"literal prompt.* end in .{suffix}") as caught:
        read(tmp_path, content.encode(), "rows.jsonl.txt")
    assert len(caught) == 1


CELLS = [["id", "prompt", "temperature"], ["a", 'Größe, "x";\ny', "0.5"], ["7", "12", ""]]


def table(rows=CELLS, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


TABLES = {
    "in.csv": table().encode(),
    "bom.CSV": table().encode("utf-8-sig"),
    "german.csv": table(delimiter=";").replace("0.5", "0,5").encode(),
    "hint.csv": ("sep=;\r\n" + table(delimiter=";")).encode(),
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL).encode(),
    "title.csv": table([["My prompts", "", ""], [], *CELLS]).encode(),
    "gaps.csv": table([CELLS[0], [""] * 3, CELLS[1], [], CELLS[2], [""] * 3]).encode(),
    "capitals.csv": table([["ID", " Prompt", "TEMPERATURE"], *CELLS[1:]]).encode(),
    "index.csv": table([[i or "", *row] for i, row in enumerate(CELLS)]).encode(),
    "in.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables(tmp_path, name):
    rows = read(tmp_path, TABLES[name], name)
    assert [(row.id, row.prompt, row.options, row.error) for row in rows] == [
        ("a", CELLS[1][1], {"temperature": 0.5}, None),
        (7, "12", {}, None),
    ]


def test_a_table_in_another_encoding(tmp_path):
    data = table().encode("cp1252")
    assert "--encoding cp1252" in read(tmp_path, data, "in.csv")[0].error
    assert read(tmp_path, data, "in.csv", encoding="cp1252")[0].prompt == CELLS[1][1]
    with pytest.raises(ValueError, match="no encoding 'ansi'"):
        read(tmp_path, data, "in.csv", encoding="ansi")


def test_lists_and_flags_in_cells(tmp_path):
    cells = [["messages", "stop", "logprobs"], [ROWS[1]["messages"], '["a", "b"]', "TRUE"]]
    (row,) = read(tmp_path, table(cells).encode(), "in.csv")
    assert (row.prompt, row.options) == (
        ROWS[1]["messages"],
        {"stop": ["a", "b"], "logprobs": True},
    )


@pytest.mark.parametrize("strings", [["a", "b"], ["it's", '"a"\\', "' '"], ["long" * 9] * 3])
def test_strings_that_numpy_printed_are_not_joined(tmp_path, strings):
    cells = [["prompt", "stop"], ["a", np.array(strings, object)], ["b", strings]]
    array, listed = read(tmp_path, table(cells).encode(), "in.csv")
    assert "as NumPy prints" in array.error and listed.options == {"stop": strings}


@pytest.mark.parametrize(
    ("line", "message"),
    [('"open,1', "quotes do not match"), ("a,1,b", "cell 3 has no name"), ("a,1.000", "thousands")],
)
def test_a_bad_row_of_a_table_spoils_no_other(tmp_path, line, message):
    bad, good = read(tmp_path, f"prompt,seed\n{line}\nb,2\n".encode(), "in.csv")
    assert message in bad.error and (good.line, good.prompt, good.options) == (3, "b", {"seed": 2})


def test_files_that_cannot_be_read(tmp_path):
    with pytest.raises(ValueError, match="no header with a column named prompt"):
        read(tmp_path, b"question,answer\na,b", "in.csv")
    with pytest.raises(ValueError, match="cut short or damaged"):
        read(tmp_path, gzip.compress(CLEAN.encode())[:-12], "in.jsonl.gz")


def test_a_compressed_row_has_the_same_limit(tmp_path, monkeypatch):
    data = gzip.compress(b'{"prompt": "' + b"x" * text.MAX_CHARACTERS + b'"}\n{"prompt": "a"}', 1)
    long, good = read(tmp_path, data, "in.jsonl.gz")
    assert "longer than" in long.error and good.prompt == "a"


@pytest.mark.parametrize("name", ["min_new_tokens", "top_logprobs", "prompt_logprobs_from"])
def test_a_count_that_may_have_a_thousands_separator_is_refused(tmp_path, name):
    (row,) = read(tmp_path, f"prompt,{name}\na,1.000".encode(), "in.csv")
    assert "thousands" in row.error


def test_rows_of_openais_batch_api(tmp_path):
    chat = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    bodies = [
        {"model": "gpt", "messages": chat, "max_completion_tokens": 5, "presence_penalty": 0},
        {"prompt": [1, 2], "max_tokens": 3},
        {"prompt": "a", "echo": True},
        {"prompt": ["a", "b"]},
    ]
    lines = [
        json.dumps({"custom_id": f"r{i}", "method": "POST", "url": "/v1/completions", "body": body})
        for i, body in enumerate(bodies)
    ]
    first, second, third, fourth = read(tmp_path, "\n".join(lines).encode())
    assert (first.id, first.prompt) == ("r0", chat)
    assert first.options == {"max_new_tokens": 5, "presence_penalty": 0}  # it overrides a flag
    assert (second.id, second.prompt, second.options) == ("r1", [1, 2], {"max_new_tokens": 3})
    assert third.id == "r2" and "does not support echo" in third.error
    assert "several prompts" in fourth.error


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"conversations": [{"from": "human", "value": "hi"}]}, "as ShareGPT writes it; write"),
        ({"messages": [{"role": "human", "content": "hi"}]}, "as ShareGPT writes it; write"),
        ({"instruction": "a", "input": "b", "output": "c"}, "as Alpaca writes it; join"),
    ],
)
def test_rows_of_training_sets_are_explained(tmp_path, row, message):
    assert message in read(tmp_path, json.dumps(row).encode())[0].error


def test_a_cut_array_ends_in_an_error(tmp_path):
    assert [bool(row.error) for row in read(tmp_path, b'[{"prompt": "a"},\n')] == [False, True]


def test_unknown_fields_can_be_skipped(tmp_path):
    (row,) = read(tmp_path, b'{"prompt": "a", "label": 1}', ignore_unknown=True)
    assert (row.prompt, row.error) == ("a", None)


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ('id,prompt\n1,a\n2,"b\nid,prompt,seed"\n3,c', ["a", "b\nid,prompt,seed", "c"]),
        ("prompt\na\nn, prompt, seed\nPrompt\nb", ["a", "n, prompt, seed", "Prompt", "b"]),
        ("prompt\nfirst\nprompt\nthird", ["first", "prompt", "third"]),
        ("prompt,\nprompt,\nb,", ["prompt", "b"]),
        ("Prompt,\n,\nid,prompt\n1,a", ["a"]),
        ('\n{"prompt":"a"}\n{"prompt":"id, prompt, seed"}', ["a", "id, prompt, seed"]),
    ],
)
def test_no_row_is_taken_for_a_header(tmp_path, content, prompts):
    assert [row.prompt for row in read(tmp_path, content.encode())] == prompts


@pytest.mark.parametrize(
    "part", ["prompt,seed\na,1\n", ",prompt\n0,a\n", "\ufeffprompt\na\n", "token_ids\n[1]\n"]
)
def test_joined_tables_repeat_their_header(tmp_path, part):
    assert [row.error for row in read(tmp_path, part.encode() * 2)] == [None, None]


def test_ids_and_stop_strings_in_a_table(tmp_path):
    first, second = read(tmp_path, b'id,prompt,stop,seed\n1.0,a,"\n",\n3,b,,1.000', "in.csv")
    assert (first.id, first.options) == (1, {"stop": "\n"})
    assert second.id == 3 and "thousands" in second.error


NESTED = [{"prompt": "a"}, {"prompt": "b", "examples": [{"prompt": "c"}, {"prompt": "d"}]}] * 2


@pytest.mark.parametrize(
    ("content", "lines", "where"),
    [
        (json.dumps(NESTED), [1, 1], "at character 16)"),
        (json.dumps(NESTED, indent=2), [2, 5], "at character 5 of line 7)"),
        (json.dumps(NESTED, indent=0), [2, 5], "at character 1 of line 7)"),
        ("\n".join(json.dumps(row, indent=2) for row in NESTED), [1, 4], "3 of line 6)"),
    ],
    ids=["one line", "indented", "flush", "no array"],
)
def test_broken_json_is_read_up_to_its_fault(tmp_path, content, lines, where):
    good, bad = read(tmp_path, content.replace('"b",', '"b"', 1).encode())
    assert (good.prompt, [good.line, bad.line]) == ("a", lines)
    assert where in bad.error and bad.error.endswith("the rest of the file was not read")


def test_damaged_bzip2_is_named(tmp_path):
    with pytest.raises(ValueError, match="cut short or damaged"):
        read(tmp_path, bz2.compress(CLEAN.encode())[:10] + b"x" * 99)


def test_a_data_sets_choices_are_skipped_with_its_other_fields(tmp_path):
    row = b'{"prompt": "a", "choices": ["x", "y"]}'
    assert read(tmp_path, row)[0].options == {"choices": ["x", "y"]}
    with pytest.warns(UserWarning, match="skips choices"):
        assert read(tmp_path, row, ignore_unknown=True)[0].options == {}


def test_a_regex_in_a_cell_stays_text(tmp_path):
    assert read(tmp_path, b"prompt,regex\na,[123]\n")[0].options == {"regex": "[123]"}
