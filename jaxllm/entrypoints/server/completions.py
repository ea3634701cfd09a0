"""/v1/completions: from a request to prompts, and from the engine's updates to choices."""

import dataclasses
from typing import Any

from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.entrypoints.server.offsets import TokenSpans, continues
from jaxllm.entrypoints.server.protocol import MAX_CHOICES, CompletionRequest
from jaxllm.entrypoints.server.served import ServedModel
from jaxllm.outputs import Update
from jaxllm.sampling.options import Sampling


class Completions:
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, model: ServedModel) -> None:
        self.body, self._model = body, model
        given: Any = body.prompt
        is_list = given and isinstance(given, list) and not isinstance(given[0], int)
        self._given = given if is_list else [given]
        if len(self._given) * (body.n or 1) > MAX_CHOICES:
            raise ApiError(400, f"The prompts times n must be at most {MAX_CHOICES}.", "prompt")
        logs = body.logprobs is not None
        if body.stream and body.echo and logs:
            raise ApiError(400, "A stream cannot have both echo and logprobs.", "echo")
        self.sampling = Sampling(
            **body.options(),
            max_new_tokens=max(body.max_tokens, 1),
            logprobs=logs,
            top_logprobs=body.logprobs,
            prompt_logprobs=bool(logs and body.echo),
        )
        self.prompts = [model.encode(own) if isinstance(own, str) else own for own in self._given]
        self._decode = model.decoder(self.sampling)
        # For each choice that has begun, the length of its echo and its tokens' places after that.
        self._begun: dict[int, tuple[int, TokenSpans]] = {}

    def beside_choices(self) -> dict[str, Any]:
        return {}

    def chunk(self, index: int, update: Update) -> dict[str, Any] | None:
        body, done, first = self.body, update.completion, index not in self._begun
        reason = done.finish_reason if done else None
        if body.max_tokens == 0:  # the engine generates at least one
            update = dataclasses.replace(
                update, text="", token_ids=[], logprobs=[], top_logprobs=[]
            )
            reason = "length"
        given, prompt = (own[index // (body.n or 1)] for own in (self._given, self.prompts))
        echoed = ""
        if first:
            if body.echo:
                echoed = given if isinstance(given, str) else self._decode(prompt)
            spans = TokenSpans(self._decode, self._model.vocabulary, prompt)
            self._begun[index] = len(echoed), spans
        logprobs = None if body.logprobs is None else self._logprobs(index, update, given)
        text = echoed + update.text
        choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}
        if body.return_token_ids:
            ids = {"prompt_token_ids": prompt if first else None, "token_ids": update.token_ids}
            return choice | ids
        return choice if text or logprobs or done else None

    def whole(self, index: int, update: Update) -> dict[str, Any]:
        return self.chunk(index, update) or {}

    def _logprobs(self, index: int, update: Update, given: str | list[int]) -> dict[str, Any]:
        """As in OpenAI's, the token itself is among the likeliest, and the first has no logprob."""
        ids, logprobs = update.token_ids, list[float | None](update.logprobs or ())
        tops = list(update.top_logprobs or [{}] * len(ids))
        echoed, spans = self._begun[index]
        offsets = [echoed + spans.next(token).start for token in ids]
        if (done := update.completion) and done.prompt_logprobs is not None:
            ids, logprobs = done.prompt_token_ids + ids, [None, *done.prompt_logprobs, *logprobs]
            tops = [{}, *(done.prompt_top_logprobs or [{}] * len(done.prompt_logprobs)), *tops]
            offsets = self._offsets_in_echo(given, done.prompt_token_ids) + offsets
        tokens = list(map(self._spelt, ids))
        likeliest = [
            None
            if logprob is None
            else {self._spelt(i): x for i, x in top.items()} | {token: logprob}
            for token, logprob, top in zip(tokens, logprobs, tops, strict=True)
        ]
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": likeliest,
            "text_offset": offsets,
        }

    def _offsets_in_echo(self, given: str | list[int], prompt: list[int]) -> list[int]:
        """A text comes back as it was sent, which need not be what its tokens decode to."""
        vocabulary = self._model.vocabulary
        if not isinstance(given, str):
            spans = TokenSpans(self._decode, vocabulary, prompt=())
            return [spans.next(token).start for token in prompt]
        # A token begins where those before it end, since its own start may leave out its spaces.
        # But it shares its start with a space that the tokenizer has put before it.
        offsets, reached = [], 0
        for token, (start, end) in zip(prompt, self._model.tokenizer.spans(given), strict=True):
            begins = end and not any(map(continues, vocabulary.decode_bytes([token])[:1]))
            offsets.append(min(start, reached) if begins else reached)
            reached = max(reached, end)
        return offsets

    def _spelt(self, token: int) -> str:
        spelt = self._model.vocabulary.decode_bytes([token])
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
