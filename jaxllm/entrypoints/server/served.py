"""What the routes need to know of the model."""

import dataclasses
import functools
from typing import Any

from jaxllm.arguments import brief
from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.entrypoints.server.replies import FORMATS, ReplyParser
from jaxllm.grammars.constraint import vocabulary
from jaxllm.models.params import Params
from jaxllm.sampling.options import Sampling
from jaxllm.submission import Submission, decoder
from jaxllm.text.detokenizer import Decode
from jaxllm.text.encode import Prompt
from jaxllm.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class ServedModel:
    name: str
    params: Params
    max_seq_len: int
    tool_format: str | None

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.params.tokenizer is not None
        return self.params.tokenizer

    @functools.cached_property
    def vocabulary(self) -> Any:
        return vocabulary(self.params)

    @property
    def parser(self) -> type[ReplyParser]:
        return FORMATS[self.tool_format]

    def check_name(self, name: Any) -> None:
        if name not in (None, self.name):
            message = f"The model {brief(name)} is not served here, only {self.name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def encode(self, prompt: Prompt, variables: dict[str, Any] | None = None) -> list[int]:
        """As the engine would, with its checks."""
        sampling = Sampling(chat_template_kwargs=variables)
        return Submission(self.params, prompt, sampling, {}, self.max_seq_len).tokens

    def decoder(self, sampling: Sampling) -> Decode:
        return decoder(self.tokenizer, sampling)
