"""Simplifies a JSON schema, and measures what llguidance would make of it."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from jaxllm.grammars import keywords
from jaxllm.grammars.expressions import regex_size
from jaxllm.grammars.limits import Walk, checked_work

ONE_SCHEMA = ("items", "prefixItems", "additionalItems", "additionalProperties")  # or a list
NAMED_SCHEMAS = ("properties", "patternProperties")
UNIONS = ("anyOf", "oneOf")
IN_PLACE = (*UNIONS, "allOf", "$ref")
NOT_CONSTRAINTS = ("$schema", "$id", "id", "$anchor", "$defs", "definitions", "x-guidance")
ROOT = "https://schema.invalid/"  # only a base for relative names; nothing is fetched


class Extent(NamedTuple):
    parts: int = 1
    branches: int = 1

    def intersect(self, other: "Extent") -> "Extent":
        """Each branch of one gets a copy of the other."""
        parts = self.parts * other.branches + other.parts * self.branches
        return Extent(checked_work(parts), self.branches * other.branches)


def prepare(schema: Any) -> int:
    """Simplifies the schema in place, and returns the work of compiling it."""
    measure = _Measure(schema)
    parts = measure.visit(schema, False).parts
    return checked_work(parts + measure.work)


class _Measure:
    def __init__(self, root: Any) -> None:
        self.work = 0  # beyond the root's own parts
        self._walk = Walk(Extent())
        self._bases: dict[int, str] = {}
        self._named: dict[str, Any] = {ROOT: root}
        self._referred: set[int] = set()
        self._index(root, ROOT)

    def visit(self, schema: Any, merged: bool) -> Extent:
        """`merged` says whether it is intersected with another. That copies what it refers to."""
        if not isinstance(schema, dict):
            return Extent()
        return self._walk.visit((id(schema), merged), self._extent, schema, merged)

    def _extent(self, schema: dict[str, Any], merged: bool) -> Extent:
        keywords.simplify(schema)
        alone = len(schema.keys() - NOT_CONSTRAINTS) == 1 and "allOf" not in schema
        merged |= not alone and any(keyword in schema for keyword in IN_PLACE)
        own = 1 + _own_work(schema)
        for child in _children(schema):
            own = checked_work(own + self.visit(child, merged).parts)
        found = Extent(own)
        for child in _listed(schema.get("allOf", [])):
            found = found.intersect(self.visit(child, True))
        for keyword in schema.keys() & UNIONS:
            each = [self.visit(child, merged) for child in _listed(schema[keyword])]
            found = found.intersect(Extent(*map(sum, zip(*each, strict=True))))
        if isinstance(reference := schema.get("$ref"), str):
            target = self._resolve(self._uri(self._bases[id(schema)], reference))
            extent = self.visit(target, False)
            found = found.intersect(extent) if merged else found
            if id(target) not in self._referred:
                self._referred.add(id(target))
                self.work = checked_work(self.work + extent.parts)
        return found

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(name := value.get("$id", value.get("id")), str):
                self._named[uri := self._uri(base, name)] = value
                base = uri.partition("#")[0]
            if isinstance(anchor := value.get("$anchor"), str):
                self._named[f"{base}#{anchor}"] = value
            self._bases[id(value)] = base
        for child in value.values() if isinstance(value, dict) else _listed(value):
            if isinstance(child, dict | list):
                self._index(child, base)

    def _uri(self, base: str, reference: str) -> str:
        """`urljoin` knows only the web's schemes, and a schema's name may be a URN."""
        self.work = checked_work(self.work + len(base) // 16)
        joined = base + reference if reference.startswith("#") else urljoin(base, reference)
        return joined.removesuffix("#")

    def _resolve(self, uri: str) -> Any:
        """None if it leads nowhere, which llguidance will report."""
        if uri in self._named:
            return self._named[uri]
        document, _, pointer = uri.partition("#")
        found = self._named.get(document)
        for step in unquote(pointer).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(found, list):
                found = found[int(key)] if key.isdecimal() and int(key) < len(found) else None
            else:
                found = found.get(key) if isinstance(found, dict) else None
        return found


def _own_work(schema: dict[str, Any]) -> int:
    """llguidance compares each pattern of names with the others, and with each name."""
    names, patterns = (_named(schema, keyword) for keyword in NAMED_SCHEMAS)
    regexes = [text for text in (schema.get("pattern"), *patterns) if isinstance(text, str)]
    work = len(patterns) * (len(patterns) ** 2 + len(names)) + len(names) ** 2 // 32
    work += len(_listed(schema.get("enum", [])))
    for regex in regexes:
        work = checked_work(work + regex_size(regex).work)
    return work


def _children(schema: dict[str, Any]) -> Iterator[Any]:
    for keyword in schema:
        if keyword in NAMED_SCHEMAS:
            yield from _named(schema, keyword).values()
        elif keyword in ONE_SCHEMA:
            yield from _listed(schema[keyword])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _named(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(keyword), dict) else {}
