"""The engine's one step function: run the model, sample, and advance each request's state.

It serves prompts, plain decoding, sparse policies and drafts. Plain decoding is speculation with
no drafts. The host is needed only between launches, so a launch can run several decode steps.

A constrained request's mask depends on its last token, which the host learns only while the model
runs. So such a step is called twice: its first half returns the logits, and its second takes them
back with the masks.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int

from jaxllm.engine.limits import MAX_STEPS
from jaxllm.engine.shapes import StepShape
from jaxllm.engine.state import RequestState, State
from jaxllm.kv_cache.batch import Batch, NextSlots, SparseStep
from jaxllm.kv_cache.eviction import evict_when_full
from jaxllm.kv_cache.groups import GroupTable
from jaxllm.kv_cache.paged_model import run_batch
from jaxllm.kv_cache.pools import Pools
from jaxllm.kv_cache.rewind import keep_accepted
from jaxllm.models.execution import ExecutionConfig
from jaxllm.models.lm_head import LMHead, Scores
from jaxllm.models.params import Params
from jaxllm.models.top_logprobs import TopLogprobs
from jaxllm.sampling.adjustments import Step, Texts, token_counts
from jaxllm.sparse.policy import Policy
from jaxllm.speculative.acceptance import Accepted, accept, on_path
from jaxllm.speculative.drafter import NO_DRAFT, Context, Drafter, Drafts
from jaxllm.speculative.tree import NO_TREE, DraftTree
from pallas_kernels.backends import Backend
from pallas_kernels.kv_cache import sequence_of_rows
from pallas_kernels.promotion import standard_promotion

BLOCK = 2048  # positions that the penalties look at in one go
LONG_STEP = 2048  # tokens, from which `only_logits` is worth compiling one more kind of layer

type Caches = tuple[tuple[Pools, ...], ...]  # the target's pools, and then a draft model's


class StepConfig(NamedTuple):
    policy: Policy | None
    executions: tuple[ExecutionConfig, ...]  # one for each of the caches


class Proposal(NamedTuple):
    """What the model gives the sampler."""

    drafts: Drafts
    logits: Float32[Array, "rows nodes vocab"]
    prompt_scores: Scores | None = None


class StepInputs(NamedTuple):
    indices: Int[Array | np.ndarray, " rows"]  # each request's row of the state
    num_tokens: Int[Array, " rows"] | None  # in a step that reads prompts, how many each computes
    num_steps: Int[Array | np.ndarray, ""] | None  # otherwise, the most steps to run
    logits_processor: jax.tree_util.Partial | None = None
    proposal: Proposal | None = None  # for the second half
    masks: Int[Array | np.ndarray, "rows words"] | None = None  # a bit for each token that may come


class Counts(NamedTuple):
    """For each request, sums over a launch's steps."""

    tokens: Int[Array, " rows"]
    failures: Int[Array, " rows"]  # 1 if the logits after those tokens are not finite
    steps: Int[Array, " rows"]
    newly_computed: Int[Array, " rows"]
    drafted: Int[Array, " rows"]
    accepted: Int[Array, " rows"]


class StepOutput(NamedTuple):
    """What each request has gained in a launch."""

    tokens: Int[Array, "rows most"]
    logprobs: Float32[Array, "rows most"]
    counts: Int[Array, "6 rows"]  # the `Counts`, stacked, since each array costs the host time
    top: TopLogprobs | None
    prompt_scores: Scores | None = None  # of the token after each one in the packed batch


class _Carry(NamedTuple):
    steps: Int[Array, ""]
    caches: Caches
    tokens: Int[Array, "all_rows positions"]  # the state's
    requests: RequestState  # the state's rows that are in the batch
    output: StepOutput


@standard_promotion()
def step(
    params: Params,
    drafter: Drafter | None,
    caches: Caches,
    state: State,
    inputs: StepInputs,
    shape: StepShape,
    config: StepConfig,
) -> tuple[Caches, State | None, StepOutput | Proposal]:
    prefills, indices = shape.tokens is not None, inputs.indices
    tree = NO_TREE if prefills or drafter is None else drafter.shape
    evicts = bool(config.policy and config.policy.evict_every)
    # The sampler runs outside `shard_map`, where a kernel cannot span devices.
    on_kernels = config.executions[0].backend == "mosaic" and not params.mesh
    sampler: Backend = "mosaic" if on_kernels else "xla"

    def propose(carry: _Carry) -> tuple[Proposal, Caches]:
        return (_prefill if prefills else _decode)(params, drafter, carry, inputs, shape, config)

    def one_step(carry: _Carry) -> _Carry:
        proposal, caches = (inputs.proposal, carry.caches) if inputs.proposal else propose(carry)
        (drafts, logits, scores), requests = proposal, carry.requests
        carry = carry._replace(output=carry.output._replace(prompt_scores=scores))
        allowed = logits if inputs.masks is None else _masked(logits, inputs.masks)
        texts = _texts(carry, inputs, params.config.vocab_size)
        accepted = accept(
            tree, drafts, allowed, requests.sampling, texts, shape.top_logprobs, sampler
        )
        if inputs.masks is not None:  # a mask holds for one token, so further drafts do not count
            free = (inputs.masks == -1).all(axis=1)
            accepted = accepted._replace(counts=jnp.where(free, accepted.counts, 1))
        if not tree.is_chain:
            caches = _rewind(tree, caches, requests, accepted, config)
        finite = on_path(jnp.isfinite(logits).all(axis=2), accepted.path)
        finite &= ~jnp.isnan(accepted.drawn.logprobs)  # every token may have been banned
        if evicts and tree.depth:  # drafts beyond the next eviction have seen too many tokens
            left = _steps_until_eviction(requests, config)
            accepted = accepted._replace(counts=jnp.minimum(accepted.counts, left))
        carry = _advance(carry._replace(caches=caches), inputs, drafts, accepted, finite)
        return _evict_when_full(carry, config) if evicts else carry

    def goes_on(carry: _Carry) -> Bool[Array, ""]:
        assert inputs.num_steps is not None
        more = (carry.steps < inputs.num_steps) & _live(carry.requests).any()
        return more | (carry.steps == 0)  # the host has counted the first step already

    requests = jax.tree.map(lambda field: field[indices], state.requests)
    loops = not (prefills or shape.half)
    output = _no_output(shape, (MAX_STEPS if loops else 1) * (tree.depth + 1))
    carry = _Carry(jnp.int32(0), caches, state.tokens, requests, output)
    if shape.half == "model":
        proposal, caches = propose(carry)
        return caches, None, proposal
    carry = lax.while_loop(goes_on, one_step, carry) if loops else one_step(carry)
    changed = {
        name: getattr(state.requests, name).at[indices].set(getattr(carry.requests, name))
        for name in ("length", "max_length", "num_computed", *["num_evicted"] * evicts)
    }
    return carry.caches, State(carry.tokens, state.requests._replace(**changed)), carry.output


def _prefill(
    params: Params,
    drafter: Drafter | None,
    carry: _Carry,
    inputs: StepInputs,
    shape: StepShape,
    config: StepConfig,
) -> tuple[Proposal, Caches]:
    """Packs each request's next tokens end to end. A decode among them is a chunk of one.

    A further sample of a prompt has no tokens, and so gets the logits of the row before it.
    """
    assert inputs.num_tokens is not None and shape.tokens is not None
    requests, counts = carry.requests, inputs.num_tokens
    q_starts, stops = jnp.pad(jnp.cumsum(counts), (1, 0)), requests.num_computed + counts
    owners = sequence_of_rows(q_starts, shape.tokens)
    positions = (stops - q_starts[1:])[owners] + jnp.arange(shape.tokens)
    past_prompt = requests.num_computed >= requests.prompt_len

    tables = [  # `num_evicted` is known from the start, and counts once the prompt is complete
        GroupTable(table, jnp.where(_live(requests), stops - past_prompt * evicted, 0))
        for table, evicted in _groups(requests)
    ]
    tokens, following = (
        carry.tokens.at[inputs.indices[owners], positions + ahead].get(mode="clip")
        for ahead in (0, 1)
    )
    batch = Batch(
        tokens=tokens,
        q_starts=q_starts,
        next_positions=stops,
        prompt_lens=requests.prompt_len,
        decode_only=False,
        sparse=_sparse(config, shape, requests, decodes=(past_prompt & (counts == 1)).sum()),
        **tables[0]._asdict(),
    )

    def read(head: LMHead, following: Int[Array, " tokens"]) -> tuple[Array, Scores | None]:
        scores = head.scores(following, top=shape.top_logprobs) if shape.prompt_logprobs else None
        return head.logits(), scores

    only_logits = shape.tokens >= LONG_STEP and not shape.prompt_logprobs
    execution = dataclasses.replace(config.executions[0], only_logits=only_logits)
    batches = batch.for_groups(tables)
    (logits, scores), pools = run_batch(
        params, carry.caches[0], batches, execution, read, following
    )
    caches: Caches = (pools,)
    if drafter and (model := drafter.cached_model):
        caches += (run_batch(model, carry.caches[1], batches, config.executions[1])[1],)
    return Proposal(Drafts(tokens[batch.last_rows, None], None), logits[:, None], scores), caches


def _decode(
    params: Params,
    drafter: Drafter | None,
    carry: _Carry,
    inputs: StepInputs,
    shape: StepShape,
    config: StepConfig,
) -> tuple[Proposal, Caches]:
    """Runs the model on each request's first token that is not cached, and on any drafts."""
    requests, (pools, *others) = carry.requests, carry.caches
    next_slots = _next_slots(requests, _sparse(config, shape, requests, jnp.int32(shape.rows)))
    next_slots = _narrowed(next_slots, carry, config, drafter.shape.size - 1 if drafter else 0)
    positions = next_slots.positions
    drafts, tree = Drafts(carry.tokens[inputs.indices, positions][:, None], None), NO_TREE
    if drafter is not None:
        with jax.named_scope("drafting"):
            context = Context(carry.tokens[inputs.indices], next_slots, requests.sampling)
            drafts, own = drafter.draft(context, others[0] if others else (), config.executions[-1])
        real = (drafts.tokens >= 0) & (drafts.tokens < params.config.vocab_size)
        drafts = drafts._replace(tokens=jnp.where(real, drafts.tokens, NO_DRAFT))
        tree, others = drafter.shape, [own] * len(others)
    batches = next_slots.batches(drafts.tokens.clip(0), None if tree.is_chain else tree.parents)
    logits, pools = run_batch(params, pools, batches, config.executions[0])
    return Proposal(drafts, logits.reshape(*drafts.tokens.shape, -1)), (pools, *others)


def _masked(
    logits: Float32[Array, "rows nodes vocab"], masks: Int[Array | np.ndarray, "rows words"]
) -> Float32[Array, "rows nodes vocab"]:
    bits = (masks[..., None] >> jnp.arange(32, dtype=jnp.int32) & 1).reshape(len(masks), 1, -1)
    return jnp.where(bits[..., : logits.shape[2]] == 1, logits, -jnp.inf)


def _texts(carry: _Carry, inputs: StepInputs, vocab_size: int) -> Texts:
    lengths, prompt_lens = carry.requests.length, carry.requests.prompt_len

    def counts(generated_only: bool) -> Int[Array, "rows vocab"]:
        """It reads only as far as the longest text goes."""

        def add(block: Int[Array, ""], found: Int[Array, "rows vocab"]) -> Int[Array, "rows vocab"]:
            positions = block * BLOCK + jnp.arange(BLOCK)
            tokens = carry.tokens.at[inputs.indices[:, None], positions].get(mode="clip")
            counted = (positions < lengths[:, None]) & (
                positions >= generated_only * prompt_lens[:, None]
            )
            return found + token_counts(tokens, counted, vocab_size)

        none = jnp.zeros((len(lengths), vocab_size), jnp.int32)
        return lax.fori_loop(0, -(-lengths.max() // BLOCK), add, none)

    step = Step(carry.tokens[inputs.indices, lengths - 1], lengths - 1, lengths - prompt_lens)
    return Texts(step, counts, inputs.logits_processor)


def _rewind(
    tree: DraftTree, caches: Caches, requests: RequestState, accepted: Accepted, config: StepConfig
) -> Caches:
    """Moves the accepted path's keys and values into place. A chain's are there already."""
    moves = _next_slots(requests).extended(tree.size), tree.size, accepted.path, accepted.counts
    pairs = zip(caches, config.executions, strict=True)
    return tuple(keep_accepted(pools, *moves, execution) for pools, execution in pairs)


def _steps_until_eviction(requests: RequestState, config: StepConfig) -> Int[Array, " rows"]:
    assert config.policy and config.policy.evict_every
    budgets = [group.budget for group in config.executions[0].cache_groups if group.budget]
    kv_lens = requests.num_computed[:, None] - requests.num_evicted[:, : len(budgets)]
    return (jnp.array(budgets, jnp.int32) + config.policy.evict_every - kv_lens).min(axis=1)


def _evict_when_full(carry: _Carry, config: StepConfig) -> _Carry:
    """A draft model's cache is cut at the same tokens as the target's first cache group.

    An incomplete prompt is never cut: less its `num_evicted`, it counts as within the budget.
    """
    policy, requests = config.policy, carry.requests
    assert policy
    tables = _narrowed(_next_slots(requests), carry, config, num_drafts=0).extended(0)
    results = [
        evict_when_full(policy, own, pools, tables, requests.num_computed, requests.query_buffer)
        for own, pools in zip(config.executions, carry.caches, strict=True)
    ]
    kv_lens, caches = zip(*results, strict=True)
    dropped = [table.kv_lens - kept for table, kept in zip(tables, kv_lens[0], strict=True)]
    requests = requests._replace(num_evicted=requests.num_evicted + jnp.stack(dropped, axis=1))
    return carry._replace(caches=caches, requests=requests)


def _advance(
    carry: _Carry,
    inputs: StepInputs,
    drafts: Drafts,
    accepted: Accepted,
    finite: Bool[Array, "rows levels"],
) -> _Carry:
    """Appends the new tokens, up to an end token or the greatest length."""
    requests, output, live = carry.requests, carry.output, _live(carry.requests)
    known = 1 if inputs.num_tokens is None else inputs.num_tokens  # tokens computed, drafts apart
    # A request gains tokens only once it has computed all that it had: not in mid-prompt, nor
    # while it replays its output after a preemption.
    draws = live & (requests.num_computed + known == requests.length)
    counts, levels = jnp.where(draws, accepted.counts, 0), jnp.arange(finite.shape[1])
    # Logits that are not finite end a request as an end token does, but their token is not kept.
    drawn = accepted.drawn
    ends = (drawn.tokens[:, :, None] == requests.sampling.end_tokens[:, None]).any(axis=2) | ~finite
    reached = levels < jnp.minimum(counts, requests.max_length - requests.length)[:, None]
    reached &= jnp.cumsum(ends, axis=1) - ends == 0  # up to the first end, and with it
    kept = reached & finite
    gained, accepted_drafts = kept.sum(axis=1, dtype=jnp.int32), jnp.maximum(counts - 1, 0)
    drafted = (drafts.tokens[:, 1:] != NO_DRAFT).sum(axis=1, dtype=jnp.int32)
    computed = jnp.where(live, known + accepted_drafts, 0)

    def reported(whole: Array, new: Array) -> Array:
        """Appends each row's `gained` entries. It gathers, since scatters share no kernel."""
        level = jnp.arange(whole.shape[1]) - Counts(*output.counts).tokens[:, None]
        level = level.reshape(level.shape + (1,) * (new.ndim - 2))
        is_new = (level >= 0) & (level < jnp.expand_dims(gained, range(1, new.ndim)))
        return jnp.where(is_new, jnp.take_along_axis(new, level, axis=1, mode="clip"), whole)

    columns = jnp.where(kept, requests.length[:, None] + levels, carry.tokens.shape[1])
    length = requests.length + gained
    added = Counts(
        tokens=gained,
        failures=(reached & ~finite).any(axis=1),
        steps=live,
        newly_computed=computed,
        drafted=jnp.where(draws, drafted, 0),
        accepted=jnp.minimum(accepted_drafts, gained),
    )
    return _Carry(
        steps=carry.steps + 1,
        caches=carry.caches,
        tokens=carry.tokens.at[inputs.indices[:, None], columns].set(drawn.tokens, mode="drop"),
        requests=requests._replace(
            length=length,
            max_length=jnp.where((reached & ends).any(axis=1), length, requests.max_length),
            num_computed=requests.num_computed + computed,
        ),
        output=output._replace(
            tokens=reported(output.tokens, drawn.tokens),
            logprobs=reported(output.logprobs, drawn.logprobs),
            top=jax.tree.map(reported, output.top, drawn.top),
            counts=output.counts + jnp.stack(added, dtype=jnp.int32),
        ),
    )


def _live(requests: RequestState) -> Bool[Array, " rows"]:
    return requests.length < requests.max_length


def _groups(requests: RequestState) -> list[tuple[Int[Array, "rows width"], Int[Array, " rows"]]]:
    """Each cache group's page table, and how many tokens it has evicted."""
    evicted = jnp.unstack(requests.num_evicted, axis=1)
    return list(zip(jnp.split(requests.page_table, len(evicted), axis=1), evicted, strict=True))


def _next_slots(requests: RequestState, sparse: SparseStep | None = None) -> NextSlots:
    """A request that has ended writes and reads nothing."""
    live, computed = _live(requests), requests.num_computed
    tables = tuple(GroupTable(table, computed - evicted) for table, evicted in _groups(requests))
    return NextSlots(jnp.where(live, computed, 0), tables, live, sparse)


def _narrowed(slots: NextSlots, carry: _Carry, config: StepConfig, num_drafts: int) -> NextSlots:
    """Under `evict_every`, a request that decodes uses only the first entries of its page table,
    and both attention and eviction are faster without the others."""
    if not (config.policy and config.policy.evict_every):
        return slots
    beyond, page_size = config.policy.evict_every + num_drafts, carry.caches[0][0].page_size
    tables = []
    for table, group in zip(slots.tables, config.executions[0].cache_groups, strict=True):
        width = -(-(group.budget + beyond) // page_size) if group.budget else None
        tables.append(table._replace(page_table=table.page_table[:, :width]))
    return slots._replace(tables=tuple(tables))


def _sparse(
    config: StepConfig, shape: StepShape, requests: RequestState, decodes: Int[Array, ""]
) -> SparseStep | None:
    if (policy := config.policy) is None:
        return None
    buffers = None
    if policy.evict_every:
        buffers = requests.query_buffer
    elif shape.tokens:  # a request gives up its query buffer once its prompt is complete
        buffers = jnp.where(requests.num_computed < requests.prompt_len, requests.query_buffer, -1)
    return SparseStep(policy, decodes if policy.topk else None, shape.width, buffers)


def _no_output(shape: StepShape, most: int) -> StepOutput:
    tokens = jnp.zeros((shape.rows, most), jnp.int32)
    each = jnp.zeros((*tokens.shape, shape.top_logprobs), jnp.int32)
    top = TopLogprobs(each.astype(jnp.float32), each) if shape.top_logprobs else None
    counts = jnp.zeros((len(Counts._fields), shape.rows), jnp.int32)
    return StepOutput(tokens, tokens.astype(jnp.float32), counts, top)
