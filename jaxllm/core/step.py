"""The one step of generation: run the model, draw tokens, and advance each request.

The engine, `rollout` and sparse scoring all run it, and differ only in who writes the page tables.
It serves prompts, plain decoding, sparse policies and drafts. Plain decoding is speculation with no
drafts.

It has two halves, `execute_model` and `sample_tokens`. Between them the engine makes the masks of
constrained requests, and `rollout` hands a prompt's logits to each of its samples.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from jaxllm.core.state import Model, State
from jaxllm.core.wants import Wants
from jaxllm.kv_cache import recurrent
from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.eviction import evict_when_full, tokens_until_eviction
from jaxllm.kv_cache.paged_cache import Caches
from jaxllm.kv_cache.paged_model import run
from jaxllm.kv_cache.rewind import keep_accepted
from jaxllm.layers.lm_head import LMHead
from jaxllm.layers.logprobs import Scores
from jaxllm.sampling import sampler
from jaxllm.sampling.adjustments import History, Progress, token_counts
from jaxllm.speculative.acceptance import Accepted, accept, on_path
from jaxllm.speculative.drafter import NO_DRAFT, Context
from jaxllm.speculative.tree import NO_TREE, DraftTree
from pallas_kernels.invariance import batch_invariant

BLOCK = 2048  # positions that the penalties look at in one go
LONG_STEP = 2048  # tokens, from which `only_logits` is worth compiling one more kind of layer


@flax.struct.dataclass
class Chunks:
    """How many tokens each request computes in a step that reads prompts, and the padded total."""

    counts: Int[Array | np.ndarray, " rows"]
    size: int = flax.struct.field(pytree_node=False)
    with_decodes: bool = flax.struct.field(pytree_node=False, default=False)
    snapshots: Int[Array | np.ndarray, "2 rows"] | None = None  # as in `Batch`


@flax.struct.dataclass
class ModelOutput:
    """What the model gives the sampler."""

    drafts: Int[Array, "rows nodes"]  # the newest token comes first
    logits: Float32[Array, "rows nodes vocab"]
    hidden: tuple[Float[Array, "rows nodes hidden"], ...]
    computed: Int[Array, " rows"] | None  # tokens, if not one and its drafts
    prompt_scores: Scores | None = None  # of the token after each one in the packed batch
    tree: DraftTree = flax.struct.field(pytree_node=False, default=NO_TREE)
    with_decodes: bool = flax.struct.field(pytree_node=False, default=True)
    waiting: tuple[Any, ...] = ()  # each cache's `drafts`, so that the caches keep their shapes


class Counts(NamedTuple):
    tokens: Int[Array, " rows"]
    failures: Int[Array, " rows"]  # 1 if the logits after those tokens are not finite
    steps: Int[Array, " rows"]
    newly_computed: Int[Array, " rows"]
    drafted: Int[Array, " rows"]
    accepted: Int[Array, " rows"]


class StepOutput(NamedTuple):
    """Each request has gained the first `counts.tokens` of its tokens."""

    drawn: sampler.Drawn  # [rows, levels]
    hidden: tuple[Float[Array, "rows levels hidden"], ...]
    counts: Counts
    stopped: Bool[Array, " rows"]  # by an end token or a stop sequence
    stop_sequence: Int[Array, " rows"]  # its index, or -1


def step(model: Model, state: State, wants: Wants) -> tuple[State, StepOutput]:
    """Each request decodes."""
    return sample_tokens(*_decode(model, state, wants), wants, model.logits_processor)


def execute_model(
    model: Model, state: State, chunks: Chunks | None, wants: Wants
) -> tuple[State, ModelOutput]:
    """Runs the model, and changes only the caches. Without `chunks`, each request decodes."""
    return _decode(model, state, wants) if chunks is None else _prefill(model, state, chunks, wants)


def sample_tokens(
    state: State,
    outputs: ModelOutput,
    wants: Wants,
    logits_processor: jax.tree_util.Partial | None,
    masks: Int[Array | np.ndarray, "rows words"] | None = None,
) -> tuple[State, StepOutput]:
    """Draws tokens and appends them. `masks` has a bit for each token that may come."""
    spec, tree, logits = state.caches[0].spec, outputs.tree, outputs.logits
    sequences = state.requests.sequences(spec, decode_only=True, wants=Wants())
    history = _history(state, logits.shape[2], logits_processor)
    if wants.teacher_forcing:
        accepted = _given(state, logits[:, 0], history, wants)
    else:
        allowed = logits if masks is None else _masked(logits, masks)
        how = wants.top_logprobs, spec.sampler_backend, wants.samples
        with batch_invariant(spec.batch_invariant):
            accepted = accept(tree, outputs.drafts, allowed, state.requests.sampling, history, *how)
    counts = accepted.counts
    if masks is not None:  # a mask holds for one token, so further drafts do not count
        counts = jnp.where((masks == -1).all(axis=1), counts, 1)
    if spec.evict_every and tree.depth:  # drafts beyond the next eviction have seen too many tokens
        counts = jnp.minimum(counts, tokens_until_eviction(spec, sequences))
    if not tree.is_chain:  # a chain's keys and values are in place already
        moves = sequences.advanced(tree.size).tables, tree.size, accepted.path, counts
        state = state._replace(caches=tuple(keep_accepted(c, *moves) for c in state.caches))
    state, output = _advance(state, outputs, accepted._replace(counts=counts), wants)
    if outputs.waiting:
        each = (
            dataclasses.replace(c, drafts=own)
            for c, own in zip(state.caches, outputs.waiting, strict=True)
        )
        kept = output.counts.newly_computed
        state = state._replace(caches=tuple(recurrent.accepted(cache, kept) for cache in each))
    return _evict_when_full(state) if spec.evict_every and outputs.with_decodes else state, output


def _prefill(model: Model, state: State, chunks: Chunks, wants: Wants) -> tuple[State, ModelOutput]:
    """Packs each request's next tokens end to end. A decode among them is a chunk of one.

    A further sample of a prompt has no tokens, and so gets the logits of the row before it.
    """
    caches, tokens, requests = state
    sequences = requests.sequences(caches[0].spec, False, wants)

    def read_tokens(rows: Int[Array, " tokens"], offsets: Int[Array, " tokens"]) -> Array:
        positions = requests.num_computed[rows] + offsets
        return tokens.at[requests.text_row[rows], positions].get(mode="clip")

    counts = jnp.asarray(chunks.counts)
    batch = Batch.prefill(sequences, counts, chunks.size, read_tokens, requests.prompt_len)
    batch = dataclasses.replace(batch, snapshots=chunks.snapshots)
    if chunks.with_decodes:
        batch = dataclasses.replace(batch, decodes=requests.past_prompt & (counts == 1))

    def read(head: LMHead, given: tuple[Array, Array]) -> tuple[Array, list[Array], Scores | None]:
        following, last_rows = given
        scores = head.scores(following, top=wants.top_logprobs) if wants.prompt_logprobs else None
        return head.logits(), [head.hidden[n][last_rows] for n in wants.hidden_layers], scores

    following = read_tokens(batch.owners, batch.counting_back_from(counts) + 1)
    only_logits = chunks.size >= LONG_STEP and not (wants.prompt_logprobs or wants.hidden_layers)
    given = following, batch.last_rows
    (logits, hidden, scores), caches = _run(model, caches, batch, read, given, only_logits)
    drafts, nodes = batch.tokens[batch.last_rows, None], tuple(x[:, None] for x in hidden)
    outputs = ModelOutput(
        drafts, logits[:, None], nodes, counts, scores, NO_TREE, chunks.with_decodes
    )
    return state._replace(caches=caches), outputs


def _decode(model: Model, state: State, wants: Wants) -> tuple[State, ModelOutput]:
    """Runs the model on each request's first token that is not cached, and on any drafts."""
    (params, drafter, *_), (caches, tokens, requests) = model, state
    sequences = requests.sequences(caches[0].spec, True, wants)
    nodes, tree = tokens[requests.text_row, sequences.positions][:, None], NO_TREE
    if drafter is not None:
        tree = drafter.shape.within(min(drafter.step_tokens, wants.step_tokens), len(nodes))
    if drafter is not None and tree.depth:
        with jax.named_scope("drafting"):
            context = Context(params, tokens[requests.text_row], sequences, requests.sampling, tree)
            drafts, own = drafter.draft(context, caches[1:])
        drafts = jnp.where((drafts >= 0) & (drafts < params.config.vocab_size), drafts, NO_DRAFT)
        nodes, caches = jnp.hstack([nodes, drafts], dtype=jnp.int32), (caches[0], *own)

    def read(head: LMHead, _: None) -> tuple[Array, tuple[Array, ...]]:
        return head.logits(), tuple(head.hidden[n] for n in wants.hidden_layers)

    batch = Batch.decode(sequences, nodes.clip(0), None if tree.is_chain else tree.parents)
    found, caches = _run(model, caches, batch, read)
    logits, hidden = jax.tree.map(lambda x: x.reshape(*nodes.shape, -1), found)
    waiting = tuple(cache.drafts for cache in caches)
    state = state._replace(
        caches=tuple(dataclasses.replace(cache, drafts=None) for cache in caches)
    )
    return state, ModelOutput(
        nodes, logits, hidden, None, tree=tree, waiting=waiting if any(waiting) else ()
    )


def _run(
    model: Model,
    caches: Caches,
    batch: Batch,
    read: Callable[[LMHead, Any], Any],
    given: Any = None,
    only_logits: bool = False,
) -> tuple[Any, Caches]:
    """Runs the target, and shows the batch to any drafter."""
    params, drafter, *_ = model
    layers = drafter.tapped_layers if drafter else ()
    only_logits &= params.config.num_hidden_layers not in layers

    def with_taps(head: LMHead, given: Any) -> Any:
        return read(head, given), head.taps(layers)

    (found, taps), cache = run(params, caches[0], batch, with_taps, given, only_logits)
    with jax.named_scope("drafting"):
        return found, (
            cache,
            *(drafter.observe(params, caches[1:], batch, taps) if drafter else ()),
        )


def _masked(
    logits: Float32[Array, "rows nodes vocab"], masks: Int[Array | np.ndarray, "rows words"]
) -> Float32[Array, "rows nodes vocab"]:
    bits = (masks[..., None] >> jnp.arange(32, dtype=jnp.int32) & 1).reshape(len(masks), 1, -1)
    return jnp.where(bits[..., : logits.shape[2]] == 1, logits, -jnp.inf)


def _history(state: State, vocab_size: int, processor: jax.tree_util.Partial | None) -> History:
    rows, lengths, starts = (
        state.requests.text_row,
        state.requests.length,
        state.requests.output_start,
    )
    width = min(BLOCK, state.tokens.shape[1])

    def counts(generated_only: bool) -> Int[Array, "rows vocab"]:
        """It reads only as far as the longest text goes."""

        def add(block: Int[Array, ""], found: Int[Array, "rows vocab"]) -> Int[Array, "rows vocab"]:
            positions = block * width + jnp.arange(width)
            tokens = state.tokens.at[rows[:, None], positions].get(mode="clip")
            counted = (positions < lengths[:, None]) & (
                positions >= generated_only * starts[:, None]
            )
            return found + token_counts(tokens, counted, vocab_size)

        none = jnp.zeros((len(lengths), vocab_size), jnp.int32)
        return lax.fori_loop(0, -(-lengths.max() // width), add, none)

    progress = Progress(state.tokens[rows, lengths - 1], lengths - 1, lengths - starts)
    return History(progress, counts, processor)


def _given(
    state: State, logits: Float32[Array, "rows vocab"], history: History, wants: Wants
) -> Accepted:
    requests = state.requests
    scaled = sampler.distribution(logits, requests.sampling, history, "xla").scaled
    tokens = state.tokens[requests.text_row, requests.length]
    drawn = sampler.scored(scaled, tokens, wants.top_logprobs, entropy=True)
    root = jnp.zeros_like(tokens)
    return Accepted(root[:, None], root + 1, jax.tree.map(lambda x: x[:, None], drawn))


def _advance(
    state: State, outputs: ModelOutput, accepted: Accepted, wants: Wants
) -> tuple[State, StepOutput]:
    """Appends the new tokens, up to an end token, a stop sequence or the greatest length."""
    requests, drawn, live = state.requests, accepted.drawn, state.requests.live
    known = 1 if outputs.computed is None else outputs.computed
    # A request gains tokens only once it has computed all that it had: not in mid-prompt, nor
    # while it replays its output after a preemption.
    draws = live & (requests.num_computed + known == requests.length)
    counts, levels = jnp.where(draws, accepted.counts, 0), jnp.arange(accepted.path.shape[1])
    # Logits that are not finite end a request as an end token does, but their token is not kept.
    finite = on_path(jnp.isfinite(outputs.logits).all(axis=2), accepted.path)
    finite &= ~jnp.isnan(drawn.scores.logprobs)  # every token may have been banned
    matched = _stop_sequences(state, drawn.tokens, wants.stop_sequences)
    ends = (drawn.tokens[:, :, None] == requests.sampling.end_tokens[:, None]).any(axis=2)
    ends |= ~finite | (matched >= 0)
    reached = levels < jnp.minimum(counts, requests.max_length - requests.length)[:, None]
    reached &= jnp.cumsum(ends, axis=1) - ends == 0  # up to the first end, and with it
    kept = reached & finite
    gained, accepted_drafts = kept.sum(axis=1, dtype=jnp.int32), jnp.maximum(counts - 1, 0)
    computed, length = jnp.where(live, known + accepted_drafts, 0), requests.length + gained

    columns = jnp.where(kept, requests.length[:, None] + levels, state.tokens.shape[1])
    tokens = state.tokens.at[requests.text_row[:, None], columns].set(drawn.tokens, mode="drop")
    requests = requests._replace(
        length=length,
        max_length=jnp.where((reached & ends).any(axis=1), length, requests.max_length),
        num_computed=requests.num_computed + computed,
    )
    drafted = (outputs.drafts[:, 1:] != NO_DRAFT).sum(axis=1, dtype=jnp.int32)
    return State(state.caches, tokens, requests), StepOutput(
        drawn=drawn,
        hidden=tuple(on_path(x, accepted.path[..., None]) for x in outputs.hidden),
        counts=Counts(
            tokens=gained,
            failures=(reached & ~finite).any(axis=1),
            steps=live,
            newly_computed=computed,
            drafted=jnp.where(draws, drafted, 0),
            accepted=jnp.minimum(accepted_drafts, gained),
        ),
        stopped=(kept & ends).any(axis=1),
        stop_sequence=jnp.where(kept, matched, -1).max(axis=1),
    )


def _stop_sequences(
    state: State, new: Int[Array, "rows levels"], stops: tuple[tuple[int, ...], ...]
) -> Int[Array, "rows levels"]:
    """The first of `stops` with which the output ends after each new token, or -1."""
    requests, found = state.requests, jnp.full(new.shape, -1, jnp.int32)
    for index, stop in reversed(list(enumerate(stops))):
        before = requests.length[:, None] + np.arange(1 - len(stop), 0)
        old = state.tokens[requests.text_row[:, None], before]
        text = jnp.hstack([jnp.where(before >= requests.output_start[:, None], old, -1), new])
        windows = text[:, np.arange(new.shape[1])[:, None] + np.arange(len(stop))]
        found = jnp.where((windows == np.array(stop)).all(axis=2), index, found)
    return found


def _evict_when_full(state: State) -> State:
    """A draft model's cache is cut at the same tokens as the target's first cache group.

    A prompt is cut whole, by whoever writes the page tables, and so counts as empty here. The
    pages of a further sample are not even filled yet.
    """
    requests = state.requests
    sequences = requests.sequences(state.caches[0].spec, decode_only=True, wants=Wants())
    has_decoded = requests.num_computed > requests.prompt_len
    sequences = dataclasses.replace(sequences, active=requests.live & has_decoded)
    sequences = sequences.advanced(0)
    caches, lost = zip(*(evict_when_full(cache, sequences) for cache in state.caches), strict=True)
    requests = requests._replace(num_evicted=requests.num_evicted + jnp.stack(lost[0], axis=1))
    return State(caches, state.tokens, requests)
