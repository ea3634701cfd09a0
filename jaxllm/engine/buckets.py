"""The few sizes that steps are padded to, and which of them to compile ahead of time.

Each size takes seconds to compile, so they lie close together only where padding costs time. On a
GPU, a step of up to about 200 tokens takes no longer than reading the weights does.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from jaxllm.core.wants import CASCADE_SLOTS, Wants
from jaxllm.engine.limits import Limits, power_of_two
from jaxllm.engine.request import Request

DECODE_ROWS = (1, 8, 32, 64, 128, 192, 256, 384, 512, 768, 1024)
ROWS_IF_QUANTIZED = 16  # a further size, since the matmuls of quantised weights pay for each row
PROMPT_TOKENS = (32, 64, 128, 256, 512, 768, 1024, 2048, 4096, 8192)
MOST_PADDING = 128  # tokens; more than this costs more than leaving some for the next step
SHORT = 4096  # slots, up to which the decode kernel takes no care of long sequences
FEW_ROWS = 128  # for which a cascade costs a step with prompts too little to compile another
FEWEST_SLOTS = 512  # that an eviction or a selection is compiled for


class Features(NamedTuple):
    """What some requests need of a step, and so take programs of their own."""

    top_logprobs: int = 0
    prompt_logprobs: bool = False
    decode_width: int = 0
    constrained: bool = False
    # Whether the step is ready for long sequences and shared pages. That costs a few percent.
    cascade: bool = True

    @property
    def wants(self) -> Wants:
        scores, slots = (self.top_logprobs, self.prompt_logprobs), None if self.cascade else SHORT
        return Wants(*scores, self.decode_width or None, slots, self.cascade)

    def union(self, other: "Features") -> "Features":
        """Those of a step that serves both."""
        return Features._make(map(max, self, other))


class Bucket(NamedTuple):
    """What a launch is compiled for."""

    rows: int  # requests
    tokens: int | None  # of a step that reads prompts; None if the launch only decodes
    features: Features = Features()

    @property
    def in_halves(self) -> bool:
        return self.tokens is not None or self.features.constrained


def rounded_up(count: int, sizes: Iterable[int]) -> int:
    """The smallest of `sizes` that holds `count`. Beyond them come the powers of two."""
    return next((size for size in sizes if size >= count), power_of_two(count))


def decode_rows(limits: Limits, requests: int) -> int:
    sizes = sorted({*DECODE_ROWS, ROWS_IF_QUANTIZED}) if limits.quantized else DECODE_ROWS
    return min(rounded_up(requests, sizes), power_of_two(limits.max_batch_size))


def nodes(limits: Limits, requests: int) -> int:
    """The tokens that a decode step computes for each request: its newest, and its drafts."""
    return limits.nodes(decode_rows(limits, requests))


def prompt_rows(limits: Limits, requests: int) -> int:
    return min(rounded_up(requests, limits.prompt_rows), decode_rows(limits, limits.max_batch_size))


def token_sizes(limits: Limits) -> list[int]:
    """Those of a step that reads prompts, from the smallest up."""
    least, most = limits.min_num_tokens, limits.max_num_tokens
    return [*(size for size in PROMPT_TOKENS if least <= size < most), most]


def token_budget(limits: Limits, decodes: int, prompt_tokens: int) -> int:
    """The most tokens that a step should take: `max_num_tokens`, unless that pads it far.

    Then it ends at the size below, and leaves the rest of the prompts for the next step. With
    decodes that step runs anyway. Without them it is an extra one, so more padding is put up with.
    """
    tokens, sizes = decodes + prompt_tokens, token_sizes(limits)
    size = rounded_up(tokens, sizes)
    below = max((smaller for smaller in sizes if smaller < size), default=0)
    tolerated = MOST_PADDING if decodes else max(MOST_PADDING, limits.min_num_tokens)
    cuts = size - tokens > tolerated and below >= decodes + MOST_PADDING
    return below if cuts else limits.max_num_tokens


def features_of(limits: Limits, requests: Collection[Request]) -> Features:
    most = max((request.sampling.top_logprobs or 0 for request in requests), default=0)
    return Features(
        top_logprobs=most and power_of_two(most, least=8),
        prompt_logprobs=any(request.unscored is not None for request in requests),
        decode_width=_decode_width(limits, requests)
        if limits.selects or limits.groups[0].margin
        else 0,
        constrained=any(request.constraint for request in requests),
    )


def _decode_width(limits: Limits, requests: Iterable[Request]) -> int:
    """Selection and adaptive heads take time for every entry of the page table, so they get only
    those in use."""
    usual = max(FEWEST_SLOTS, 2 * limits.groups[0].budget_of(0))
    lengths = [(r.cut_len, r.max_computed + limits.num_drafts) for r in requests] + [(0, usual)]
    widths = (limits.groups[0].table_width(*own) for own in lengths)
    return min(power_of_two(max(widths)), limits.table_width)


def needs_cascade(limits: Limits, requests: Iterable[Request], shared_slots: int) -> bool:
    return (shared_slots >= CASCADE_SLOTS and not limits.batch_invariant) or any(
        group.longest_head(request.cut_len, request.max_computed + limits.num_drafts) > SHORT
        for request in requests
        for group in limits.groups
    )


def prompt_bucket(limits: Limits, requests: int, tokens: int, features: Features) -> Bucket:
    rows = prompt_rows(limits, requests)
    if rows <= FEW_ROWS and not limits.groups[0].budget:  # each budget would have a plan
        features = features._replace(cascade=True)
    return Bucket(rows, rounded_up(tokens, token_sizes(limits)), features)


def decode_bucket(limits: Limits, requests: int, features: Features) -> Bucket:
    rows = decode_rows(limits, requests)
    # One row is split the same way whatever its length, except under batch invariance.
    cascade = features.cascade or (rows == 1 and not limits.batch_invariant)
    features = features._replace(prompt_logprobs=False, cascade=cascade)
    return Bucket(rows, None, features)


def decode_buckets(limits: Limits, requests: int, features: Features) -> list[Bucket]:
    """Those that a batch of this many requests shrinks through."""
    rows = {decode_rows(limits, count) for count in range(1, requests + 1)}
    return [decode_bucket(limits, count, features) for count in sorted(rows, reverse=True)]


def all_buckets(limits: Limits, features: Features) -> list[Bucket]:
    """Those of an engine that is warmed up. To keep them few, its prompts always take all rows."""
    most = limits.max_batch_size
    prompts = [prompt_bucket(limits, most, tokens, features) for tokens in token_sizes(limits)]
    return prompts + decode_buckets(limits, most, features)


def likely_buckets(
    limits: Limits, bucket: Bucket, features: Features, requests: int, on_cpu: bool
) -> list[Bucket]:
    """The buckets that may follow this one, soonest first."""
    most, sizes = min(requests, limits.max_batch_size), token_sizes(limits)
    decodes = decode_buckets(limits, most, features)
    if bucket.tokens is None or on_cpu:  # a CPU has no cores to spare
        return decodes
    # Requests that wait for a row will start, a few at a time, beside a full batch.
    if requests > most:
        return [bucket._replace(tokens=n) for n in sizes if most < n <= 4 * most] + decodes
    if requests > 1 and bucket.tokens == sizes[-1]:  # the first to decode crowd out a few tokens
        return [bucket._replace(tokens=sizes[0]), *decodes]
    return decodes


def common_buckets(limits: Limits, features: Features) -> list[Bucket]:
    """Those that most other calls with these limits need some of, the likeliest first."""
    most, sizes = limits.max_batch_size, token_sizes(limits)
    plain, shared = (features._replace(cascade=cascade) for cascade in (False, True))
    prompts = [prompt_bucket(limits, most, tokens, plain) for tokens in (sizes[-1], sizes[0])]
    return [
        *prompts,
        *reversed(decode_buckets(limits, most, plain)),
        *decode_buckets(limits, most, shared),
    ]
