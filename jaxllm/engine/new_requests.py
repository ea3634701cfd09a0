"""Makes the requests of a submission, within an engine's limits."""

import functools
import secrets

from jaxllm.engine.limits import MAX_END_TOKENS, Limits
from jaxllm.engine.page_pool import hash_tokens
from jaxllm.engine.request import Request
from jaxllm.grammars import constraint
from jaxllm.submission import Submission, decoder
from jaxllm.text.encode import TooLong


def requests_of(work: Submission, limits: Limits) -> list[Request]:
    """One for each sample. The scheduler knows them by their one shared prompt."""
    sampling, tokenizer, ends = work.sampling, work.params.tokenizer, work.end_tokens
    if sampling.min_new_tokens and len(ends) > MAX_END_TOKENS:
        raise ValueError(f"min_new_tokens allows {MAX_END_TOKENS} end tokens, not {len(ends)}")
    decode = decoder(tokenizer, sampling) if tokenizer else None
    # Prompts that RoPE rotates differently share no pages.
    rotation = work.params.config.rope.rotation(len(work.tokens))
    request = functools.partial(
        Request,
        work.tokens,
        _fit(work, limits),
        sampling,
        seed=_seed(work),
        end_tokens=ends,
        cache_salt=hash_tokens(ascii(sampling.cache_salt).encode(), [rotation]),
        name=work.name,
        detokenize=decode,
        prompt_scores=[],
    )
    each = constraint.for_samples(work.grammar, sampling.n or 1)
    return [request(sample=sample, constraint=own) for sample, own in enumerate(each)]


def streamed_request(work: Submission, limits: Limits) -> Request:
    if (work.sampling.n or 1) > 1:
        raise ValueError("a stream is one text, so n must be 1; use generate, or add and step")
    if work.params.tokenizer is None:
        raise ValueError("a stream of text needs a tokenizer; use generate, or add and step")
    return requests_of(work, limits)[0]


def _seed(work: Submission) -> int:
    """The prompt is mixed in, or prompts with one seed would all draw the same noise."""
    if work.sampling.seed is None:
        return secrets.randbits(64)
    return int.from_bytes(hash_tokens(work.sampling.seed.to_bytes(8), work.tokens)[:8])


def _cut_len(work: Submission, limits: Limits) -> int:
    if (cut_len := work.sampling.evict_at) is None:
        return len(work.tokens)
    if not limits.groups[0].budget:
        raise ValueError("evict_at needs sparse=, a policy with a prompt_budget")
    if limits.evict_every:
        raise ValueError(
            "evict_at cannot go with evict_every, which cuts all that a request holds, in place"
        )
    if cut_len > len(work.tokens):
        raise ValueError(f"evict_at is {cut_len}, but {work.name} has {len(work.tokens)} tokens")
    return cut_len


def _fit(work: Submission, limits: Limits) -> int:
    """How many tokens to generate. Raises if the request could never finish."""
    count, wanted = len(work.tokens), work.sampling.max_new_tokens or 0
    cut_len = _cut_len(work, limits)
    longest, limit = limits.max_seq_len, f"the context (max_seq_len) is {limits.max_seq_len}"
    for group, pages in zip(limits.groups, limits.pool_sizes, strict=True):
        survivors = limits.survivor_pages(group, cut_len)
        peak = group.pages(cut_len) + survivors
        if survivors and count < limits.max_seq_len and peak > pages:
            raise TooLong(
                f"{work.name} has {cut_len} tokens to cut, which take {peak} pages with those that "
                f"survive eviction, but the pool has {pages} (see num_pages and "
                "kv_cache_fraction)"
            )
        if limits.pages_needed(group, cut_len, longest - 1) > pages:
            longest = (
                pages * group.page_size + 1 + limits.gained(group, cut_len) - limits.num_drafts
            )
            drafts = " beside the drafts" if limits.num_drafts else ""
            limit = (
                f"the pool of {pages} pages holds {max(longest - 1, 0)}{drafts} "
                "(see num_pages and kv_cache_fraction)"
            )
    if count >= longest:
        raise TooLong(f"{work.name} has {count} tokens, but {limit}, the output included")
    if work.exact and count + wanted > longest:
        raise TooLong(
            f"{work.name} has {count} tokens and max_new_tokens is {wanted}, but {limit}; "
            f"ask for at most {longest - count}"
        )
    return min(wanted, longest - count)
