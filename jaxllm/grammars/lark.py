"""Checks a grammar in Lark or GBNF, and gives it to llguidance as Lark."""

import collections
import json
import re
from collections.abc import Mapping

from jaxllm.grammars import schema
from jaxllm.grammars.expressions import EMPTY, OPERATOR, Part, Size, operator, regex_size, size_of
from jaxllm.grammars.limits import Walk, checked_work

# llguidance's own test takes time by the square of a run of blank lines.
IS_LARK = re.compile(r"^[^\S\n]*(%llguidance\b|start\s*:)", re.MULTILINE)
TOKEN = re.compile(
    r"""(?:\#|//)[^\n]* | (?P<json>%json\s*) | (?P<tag><[^<>\s]+>)
    | (?P<string>"(?:\\.|[^"\\\n])*"?) | /(?P<regex>(?:\\.|[^/\\])*)/?(?P<flags>[imslux]*)
    | (?P<defined>^[ \t!?]*+[\w-]++(?=[ \t]*[:.\[{])|%ignore) | (?P<name>[\w-]+)
    | """
    + OPERATOR
    + " | .",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
SQUARE_BRACKETS: dict[str, list[Part]] = {"[": ["("], "]": [")", 0]}


def prepare(text: str, tags: Mapping[str, int]) -> str:
    """`tags` has the ids of added tokens that the grammar may name though they are not special."""
    from llguidance import gbnf_to_lark

    if not IS_LARK.search(text):
        checked_work(len(text))
        try:
            rules = gbnf_to_lark.GrammarParser().parse(text)
            # The conversion goes over all rules once for each level, so the levels come first.
            _checked("\n".join(map(str, rules.values())), tags)
            text = gbnf_to_lark.gbnf_to_lark(text)
        except (ValueError, RecursionError):
            raise
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"it has no start rule of Lark, and as GBNF: {error}") from None
    return _checked(text, tags)


def _checked(text: str, tags: Mapping[str, int]) -> str:
    """Returns the text with its schemas simplified, and its tags given by their ids."""
    definitions: dict[str, list[Part]] = collections.defaultdict(list)
    pieces, name, position, work = [], "start", 0, 0
    while token := TOKEN.match(text, position):
        piece, position, parts = token[0], token.end(), _parts(token)
        if token["defined"]:
            name = piece.lstrip(" \t!?")
        elif token["json"]:
            value, position = json.JSONDecoder().raw_decode(text, position)
            work += schema.prepare(value)
            piece += json.dumps(value)
        elif token["tag"] in tags:
            piece = f"<[{tags[piece]}]>"
        work = checked_work(work + sum(p.work if isinstance(p, Size) else 1 for p in parts))
        definitions[name] += parts
        pieces.append(piece)
    checked_work(work + _written_out(definitions))
    return "".join(pieces)


def _parts(token: re.Match[str]) -> list[Part]:
    """A name stands for itself."""
    if (part := token["name"] or operator(token)) is not None:
        return [part]
    if flags := token["flags"]:
        return [regex_size(f"(?{flags}){token['regex']}")]
    if token["regex"]:
        return [regex_size(token["regex"])]
    if token["string"] or token["json"] or token["tag"]:
        return [EMPTY if token[0] == '""' else Size(len(token[0]))]
    return SQUARE_BRACKETS.get(token[0], [])


def _written_out(definitions: Mapping[str, list[Part]]) -> int:
    """The work of them all. A terminal holds copies of those that it names, and a rule does not."""
    walk = Walk(Size())

    def size(name: str) -> Size:
        parts = list(definitions[name])
        for index, part in enumerate(parts):
            if isinstance(part, str) and part not in "(|)":
                own = walk.visit(part, size, part) if part in definitions else Size()
                parts[index] = own if name.isupper() or name == "%ignore" else Size()
        return size_of(parts)

    return sum(walk.visit(name, size, name).work for name in definitions)
