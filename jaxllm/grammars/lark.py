"""Checks a grammar in Lark or GBNF, and gives it to llguidance as Lark."""

import collections
import json
import re
from collections.abc import Iterator, Mapping

from jaxllm.grammars import schema
from jaxllm.grammars.limits import Size, Walk, checked_work, regex_size

TOKEN = re.compile(
    r"""(?:\#|//)[^\n]* | (?P<json>%json\s*) | (?P<tag><[^<>\s]+>)
    | (?P<string>"(?:\\.|[^"\\\n])*"?) | /(?P<regex>(?:\\.|[^/\\])*)/?(?P<flags>[imslux]*)
    | (?P<defined>^[ \t!?]*+[\w-]++(?=[ \t]*[:.\[{])|%ignore) | (?P<name>[\w-]+)
    | (?P<optional>[?*\[]|\{\s*(?:0\s*)?,) | .""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)

type Part = str | Size  # the name of a rule or a terminal, or something that refers to none


def prepare(text: str, tags: Mapping[str, int]) -> str:
    """`tags` has the ids of added tokens that the grammar may name though they are not special."""
    from llguidance import gbnf_to_lark

    if not gbnf_to_lark.is_lark_syntax(text):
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
    definitions: dict[str, list[Part]] = collections.defaultdict(list)
    pieces, name, read = [], "start", 0
    for token, piece, part in _tokens(text, tags):
        pieces.append(piece)
        read = checked_work(read + (part.work if isinstance(part, Size) else 1))
        name = token["defined"].lstrip(" \t!?") if token["defined"] else name
        if part != Size():
            definitions[name].append(part)

    def size(name: str) -> Size:
        """Terminals are written out into one regex, whereas a rule is only referred to."""
        found, is_terminal = Size(), name.isupper() or name == "%ignore"
        for part in definitions.get(name, ()):
            own = walk.visit(part, size, part) if isinstance(part, str) else part
            found = found.plus(own) if is_terminal or isinstance(part, Size) else found
        return found

    walk, work = Walk(Size()), 0
    for name in definitions:
        work = checked_work(work + walk.visit(name, size, name).work)
    return "".join(pieces)


def _tokens(text: str, tags: Mapping[str, int]) -> Iterator[tuple[re.Match[str], str, Part]]:
    """Each with the text that takes its place, and what it adds to its definition."""
    position = 0
    while token := TOKEN.match(text, position):
        piece, position = token[0], token.end()
        part: Part = token["name"] or Size()
        if token["json"]:
            value, position = json.JSONDecoder().raw_decode(text, position)
            part = Size(schema.prepare(value))
            piece += json.dumps(value)
        elif token["tag"] in tags:
            piece = f"<[{tags[piece]}]>"
        elif token["regex"]:
            part = regex_size(f"(?{token['flags']})" * bool(token["flags"]) + token["regex"])
        elif token["string"] or token["optional"]:
            part = Size(len(piece), piece == '""' or bool(token["optional"]))
        yield token, piece, part
