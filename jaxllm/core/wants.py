"""The static options of a step. The scheduler names them too, so this imports no JAX."""

from typing import NamedTuple

CASCADE_SLOTS = 16_384  # that a batch must read more than once, for a cascade to pay


class Wants(NamedTuple):
    """What a step is compiled to do. Whatever is not asked for costs nothing.

    Attributes:
        decode_width: The entries of the page tables that a sparse policy's layers need to decode.
        decode_slots: No sequence that decodes has more, however wide the page table is.
        cascade: Neighbours may share pages, which they then read together.
        samples: Some request is known not to be greedy.
        teacher_forcing: The next token of each text is given, and is scored instead of drawn.
        step_tokens: A step that decodes has no more drafts than fit into these.
    """

    top_logprobs: int = 0
    prompt_logprobs: bool = False
    decode_width: int | None = None
    decode_slots: int | None = None
    cascade: bool = False
    hidden_layers: tuple[int, ...] = ()
    stop_sequences: tuple[tuple[int, ...], ...] = ()
    samples: bool = False
    teacher_forcing: bool = False
    step_tokens: int = 2**31
