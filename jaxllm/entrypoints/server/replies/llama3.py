"""The whole reply is JSON: one call, or several with semicolons between them."""

from jaxllm.entrypoints.server.replies.parser import ReplyParser
from jaxllm.entrypoints.server.replies.rules import Rules, one_of

PYTHON_TAG = "<|python_tag|>"  # with which a call may begin


class Llama3(ReplyParser):
    ONE_CALL_PER_MESSAGE = True
    CONTENT_BESIDE_CALLS = False
    _in_content = False

    def _calls_grammar(self, rules: Rules, several: bool) -> str:
        return one_of(rules.json_call(*tool, key="parameters") for tool in self._tools.items())

    def _read_calls(self, final: bool) -> None:
        rest = self._text.lstrip().removeprefix(PYTHON_TAG)
        if not self._in_content and (rest.startswith("{") or PYTHON_TAG.startswith(rest)):
            if not final:
                return
            calls = []
            while rest and (found := self._leading_json_call(rest))[0]:
                calls.append(found[0])
                rest = found[1].lstrip("; \n")
            if not rest:
                self._text = ""
                for call in calls:
                    self._add_call(call)
        self._in_content = True
        self._take_content(len(self._text))
