"""A constraint that has been checked, from which any number of matchers can be built."""

import dataclasses
import functools
import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxllm.grammars import lark, schema
from jaxllm.grammars.expressions import regex_size
from jaxllm.grammars.limits import TOO_DEEP, checked_work
from jaxllm.grammars.vocabulary import Vocabulary

# With free whitespace, a model can fill its whole output with it.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
EXACT: Any = {"lenient": False, "coerce_one_of": False}  # a schema must not turn these on

MAX_ALTERNATIVES = 4096  # that the parser follows at one point of the text
# In a recursive constraint, llguidance may go deeper than the check of depth did, by following the
# references in another order. This holds as many levels as the limit on work allows.
STACK_BYTES = 2**28
_stack_size = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Grammar:
    tokens: Any
    source: str  # as llguidance takes it
    first_mask: bytes = b""

    def matcher(self) -> Any:
        """It shares nothing with any other, whereas copies of it share their lexer and its limits.

        llguidance lets other threads run while it builds one.
        """
        import llguidance

        limits = llguidance.LLParserLimits(max_items_in_row=MAX_ALTERNATIVES, verbose_errors=False)

        def build() -> Any:
            return llguidance.LLMatcher(self.tokens, self.source, log_level=0, limits=limits)

        return _on_a_large_stack(build)


def _on_a_large_stack[T](task: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1, "jaxllm-grammar") as pool:
        with _stack_size:
            usual = threading.stack_size(STACK_BYTES)
            try:
                done = pool.submit(task)
            except RuntimeError:  # once the main thread has ended, Python starts no other
                return task()
            finally:
                threading.stack_size(usual)
        return done.result()


@functools.lru_cache(128)
def checked(vocabulary: Vocabulary, kind: str, constraint: Any, any_split: bool = False) -> Grammar:
    """`kind` is the name of a sampling option. Raises if the constraint cannot be enforced.

    Fixed text must be split into tokens as the tokenizer would split it, unless `any_split`.
    """
    try:
        source = _source(vocabulary, kind, constraint)
        grammar = Grammar(vocabulary.tokens, _with_any_split(source) if any_split else source)
    except RecursionError:  # in reading JSON or GBNF
        raise ValueError(TOO_DEEP) from None
    matcher = grammar.matcher()
    mask = matcher.compute_bitmask()
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise ValueError("no text fits it" if problem.startswith("NoExtension") else problem)
    return dataclasses.replace(grammar, first_mask=mask)


def _source(vocabulary: Vocabulary, kind: str, constraint: Any) -> str:
    from llguidance import LLMatcher

    match kind:
        case "json_schema":
            schema.prepare(value := json.loads(constraint))
            return LLMatcher.grammar_from_json_schema(json.dumps(value), JSON_STYLE, EXACT)
        case "regex":
            regex_size(constraint)
            return LLMatcher.grammar_from_regex(constraint)
        case "choices":  # as one terminal, or the parser would follow each of them
            checked_work(sum(map(len, constraint)) + len(constraint))
            return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, constraint))}"
    return lark.prepare(constraint, dict(vocabulary.tags))


def _with_any_split(source: str) -> str:
    """Only a grammar in Lark can have options."""
    if source.startswith("{"):
        (own,) = json.loads(source)["grammars"]
        source = own["lark_grammar"] or f"start: %json {json.dumps(own['json_schema'])}"
    return source + '\n%llguidance {"no_forcing": true}'
