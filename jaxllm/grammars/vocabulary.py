"""A tokenizer as llguidance sees it."""

import functools
from typing import Any, NamedTuple

from jaxllm.text.tokenizer import Tokenizer


class Vocabulary(NamedTuple):
    tokens: Any  # an `LLTokenizer`, which knows every token's bytes
    # The added tokens that look special, such as <think>, but are part of the decoded text.
    tags: tuple[tuple[str, int], ...]


@functools.lru_cache(4)
def vocabulary_of(tokenizer: Tokenizer, size: int, ends: tuple[int, ...]) -> Vocabulary:
    """Left to itself, llguidance takes every added token in angle brackets for special, so that it
    matches no text. Yet it forces such a token wherever the grammar spells one, and then fails."""
    import llguidance

    size = max(size, tokenizer.vocab_size)
    usual = llguidance.LLTokenizer(tokenizer.as_json(), size, list(ends), slices=[])
    spelt = [usual.decode_bytes([token]) for token in range(size)]
    marked = set(filter(usual.is_special_token, range(size)))
    tags = {token for token in marked - set(ends) if tokenizer.decode([token])}
    special = marked - tags

    def encode(text: str) -> list[int]:
        """Ordinary tokens that spell exactly this text, which a normaliser might change."""
        ids = usual.tokenize_str(text)
        exact = special.isdisjoint(ids) and usual.decode_bytes(ids) == text.encode()
        return ids if exact else usual.greedy_tokenize(text)

    wrapped = functools.partial(encode)
    vars(wrapped).update(
        tokens=spelt, special_token_ids=list(special), eos_token_id=ends[0], bos_token_id=None
    )
    tokens = llguidance.LLTokenizer(llguidance.TokenizerWrapper(wrapped), eos_token=list(ends))
    return Vocabulary(tokens, tuple((spelt[token].decode(), token) for token in tags))
