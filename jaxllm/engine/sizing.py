"""Chooses an engine's limits from its options, its model, its device and, if known, its work."""

import dataclasses
import heapq
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jaxllm import devices, memory
from jaxllm.engine.buckets import rounded_up
from jaxllm.engine.group_sizes import GroupSizer
from jaxllm.engine.limits import (
    BATCH_SIZES,
    MAX_EVICTIONS,
    Limits,
    StepTime,
    longest_text,
    num_query_buffers,
    power_of_two,
)
from jaxllm.engine.options import EngineOptions
from jaxllm.kv_cache.groups import PAGE_SIZE
from jaxllm.kv_cache.latent_attention import SPAN
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.models import costs
from jaxllm.models.params import Params
from jaxllm.models.sharding import bytes_per_device
from jaxllm.speculative.drafter import Costs
from pallas_kernels.gemm import FP8, PACKED

LONG_PAGE_STEP = 128  # a contiguous cache's page is a multiple of this
SHORT_TEXT = 2048  # tokens
FEWEST_SNAPSHOTS = 8  # recurrent states beyond those of the running requests
TYPICAL_WINDOWS = 4  # a sequence's length, where only the window says anything of it


class Defaults(NamedTuple):
    max_batch_size: int
    max_num_tokens: int
    min_num_tokens: int
    kv_cache_fraction: float
    # Every call of `generate` is sized for at least this much, so that most share their programs.
    fewest_slots: int  # in the pool
    fewest_positions: int  # in a text
    prompt_rows: tuple[int, ...]  # the sizes of its batch


ON_CPU = Defaults(256, 512, 32, 0.1, 4096, SHORT_TEXT, BATCH_SIZES)
ON_GPU = Defaults(512, 8192, 256, 0.9, 2**17, 2**16, (128, 512))


def defaults() -> Defaults:
    return ON_CPU if devices.on_cpu() else ON_GPU


def choose_limits(
    params: Params,
    options: EngineOptions,
    work: Sequence[int] | None = None,
    longest_prompt: int | None = None,
) -> Limits:
    """Fills in what the options leave open.

    Args:
        work: Each request's greatest length, if all are known. The engine is then sized for
            them, rounded up generously, so that other calls find the same shapes compiled.
        longest_prompt: Among those requests.
    """
    _check_mesh(params)
    tree, default, specs = options.tree, defaults(), options.cache_specs(params)
    recurrent, state_bytes = specs[0].recurrent, 0
    if recurrent:  # the states have a pool of their own, which is taken out first
        state_bytes = sum(spec.nbytes(spec.groups[-1], pages=1) for spec in specs)
        specs = tuple(dataclasses.replace(spec, groups=spec.groups[:-1]) for spec in specs)
    slot_bytes = sum(-(-s.nbytes(g, pages=1) // g.page_size) for s in specs for g in s.groups)
    num_drafts = tree.size - 1
    batch_size = options.max_batch_size or default.max_batch_size
    seq_len = options.max_seq_len or params.config.context_length
    if work and options.contiguous:  # each sequence takes the memory of the longest
        batch_size = min(batch_size, power_of_two(len(work)))
        seq_len = min(seq_len, power_of_two(max(work), 512))
    elif work:
        batch_size = min(batch_size, rounded_up(len(work), default.prompt_rows))
        # A drafter or a policy may take time for every position, used or not.
        least = SHORT_TEXT if options.draft or options.sparse else default.fewest_positions
        seq_len = min(seq_len, power_of_two(max(work), least))
    max_num_tokens = options.max_num_tokens or default.max_num_tokens
    max_num_tokens = min(max_num_tokens, power_of_two(batch_size * (seq_len + num_drafts)))

    page_size = options.page_size or PAGE_SIZE
    spare = _spare_bytes(params, options, specs, batch_size, max_num_tokens)
    running = min(batch_size, rounded_up(len(work), BATCH_SIZES)) if work else batch_size
    prefix_cache = options.prefix_cache is not False and not options.contiguous
    num_states = running + prefix_cache * max(running // 4, FEWEST_SNAPSHOTS)
    share = options.kv_cache_fraction or default.kv_cache_fraction
    num_states = min(num_states, max(_coarse(int(spare * share / 2 / max(state_bytes, 1))), 1))
    state_slots = -(-num_states * state_bytes // slot_bytes)
    # The state holds each request's tokens as int32, and a step may copy them.
    pool_slots = options.num_pages * page_size if options.num_pages else spare // slot_bytes
    positions = longest_text(specs[0].groups[0], seq_len, pool_slots)
    room = max(spare - 2 * 4 * (batch_size + 1) * positions, 0) // slot_bytes  # in slots
    room, slots = max(room - state_slots, 0), max(int(room * share) - state_slots, 0)
    if work and devices.on_cpu() and options.kv_cache_fraction is None:
        slots = max(slots, min(2 * seq_len, room // 2))  # the modest default must fit one request

    if options.contiguous:
        # If only the batch size is known, the memory is divided among that many sequences.
        sequences = 1 if work or options.max_seq_len else options.max_batch_size or 1
        longest = min(seq_len + num_drafts, slots // sequences // LONG_PAGE_STEP * LONG_PAGE_STEP)
        page_size = max(-(-longest // LONG_PAGE_STEP), 1) * LONG_PAGE_STEP
    specs = tuple(spec.resolve(page_size, "xla") for spec in specs)
    first = specs[0].groups[0]
    wanted = batch_size * first.pages(seq_len + num_drafts)
    if work and not options.contiguous:
        pages = sum(first.pages(n + num_drafts) for n in heapq.nlargest(batch_size, work))
        wanted = min(wanted, first.pages(_pool_slots(pages * page_size, slots, slot_bytes)))
    prompt_len = min(power_of_two(longest_prompt or seq_len, 512), seq_len)
    if first.evict_every:  # only prompts are held whole, and few of them at a time
        prompts = min(batch_size, MAX_EVICTIONS) * first.pages(prompt_len)
        wanted = min(wanted, batch_size * first.pages_for(0, seq_len + num_drafts) + prompts)
    if any(group.evict_every or group.evicted(seq_len) for group in specs[0].groups):
        wanted += first.pages_for(seq_len, seq_len) + first.pages(first.slack(seq_len)) * batch_size
    typical = TYPICAL_WINDOWS * (params.config.sliding_window or seq_len)
    typical = power_of_two(sum(work) // len(work)) if work else min(typical, seq_len)
    sizes = GroupSizer(specs, prompt_len, typical, running, slots // page_size)
    most = sizes.most_pages()
    num_pages = options.num_pages or min(wanted, most if options.contiguous else _coarse(most))
    if not 0 < sizes.cost(sizes.of(num_pages)) * page_size <= room:
        raise ValueError(_no_room(slot_bytes, num_pages, page_size, room))
    pools = dict(zip(specs[0].groups, sizes.of(num_pages), strict=True))
    if recurrent:
        pools[dataclasses.replace(recurrent, page_size=page_size)] = num_states
    return Limits(
        max_batch_size=min(batch_size, num_pages) if options.contiguous else batch_size,
        max_seq_len=min(seq_len, page_size - num_drafts) if options.contiguous else seq_len,
        max_num_tokens=max_num_tokens,
        groups=tuple(pools),
        pool_sizes=tuple(pools.values()),
        min_num_tokens=default.min_num_tokens,
        prompt_rows=default.prompt_rows,
        steps_per_launch=options.steps_per_launch
        or _step_time(params, options, slot_bytes, state_bytes),
        prefix_cache=prefix_cache,
        tree_sizes=tree.sizes,
        step_tokens=min(max_num_tokens, options.draft.step_tokens)
        if options.draft
        else max_num_tokens,
        batch_invariant=options.batch_invariant,
        quantized=not devices.on_cpu() and _is_quantized(params),
    )


def _is_quantized(params: Params) -> bool:
    """`quantization_of` names every weight, which takes milliseconds of each call."""
    return not {FP8, PACKED}.isdisjoint(leaf.dtype for leaf in jax.tree.leaves(params.weights))


def _check_mesh(params: Params) -> None:
    if isinstance(params.mesh, Mesh) and params.mesh.is_multi_process:
        raise ValueError(
            "the engine runs in one process, and the mesh spans several; use jaxllm.rollout, or a "
            "mesh of jax.local_devices()"
        )
    if params.mesh is None and jax.sharding.get_abstract_mesh().size > 1:
        raise ValueError(
            "jax.set_mesh is in effect, and params has no mesh; load it with mesh=, or generate "
            "outside set_mesh"
        )


def _spare_bytes(
    params: Params,
    options: EngineOptions,
    specs: Sequence[CacheSpec],
    batch_size: int,
    max_num_tokens: int,
) -> int:
    """The device's memory less the weights, the query buffers and a step's temporaries."""
    drafter = _draft_costs(options).nbytes
    count = num_query_buffers(specs[0].groups[0], batch_size)
    buffers = sum(spec.nbytes(group, buffers=count) for spec in specs for group in spec.groups)
    verified = options.draft.step_tokens if options.draft else 0
    rows = max(batch_size, min(batch_size * options.tree.size, verified))
    logits = rows * params.config.vocab_size * 16  # four float32 arrays
    held = bytes_per_device(params) + drafter + buffers + logits
    temporaries = costs.activation_bytes(params, max_num_tokens, batch_size, SPAN)
    return max(memory.memory_bytes() - held - temporaries, 0)


def _pool_slots(needed: int, most: int, slot_bytes: int) -> int:
    """Pools grow fourfold, so that few sizes are compiled; twofold where memory is short. The
    smallest leaves at least three quarters of the memory to others."""
    slots = min(defaults().fewest_slots, max(_coarse(most // 4), 1))
    while slots < needed:
        slots *= 4
    return slots if slots * slot_bytes < memory.free_bytes() * 0.9 else power_of_two(needed)


def _step_time(
    params: Params, options: EngineOptions, slot_bytes: int, state_bytes: int
) -> StepTime | int:
    """On the CPU the host does the step's work itself, so longer launches would gain nothing."""
    if devices.on_cpu():
        return 1
    (fixed, per_token), drafter = costs.seconds(params), _draft_costs(options)
    per_slot = slot_bytes / (bandwidth := devices.nominal_rates()[0])
    per_token += 2 * state_bytes / bandwidth
    return StepTime(fixed + drafter.fixed_seconds, per_token + drafter.seconds_per_token, per_slot)


def _draft_costs(options: EngineOptions) -> Costs:
    return options.draft.estimate_costs() if options.draft else Costs(0)


def _coarse(count: int) -> int:
    """Rounds down to five significant bits, so that near sizes share a compilation."""
    shift = max(count.bit_length() - 5, 0)
    return count >> shift << shift


def _no_room(slot_bytes: int, num_pages: int, page_size: int, room: int) -> str:
    fits = f"the device has room for {room // page_size} beside the weights and working arrays"
    if num_pages:
        size = memory.gibibytes(num_pages * page_size * slot_bytes)
        remedy = "lower num_pages or max_seq_len"
        return f"{num_pages} pages of {page_size} slots take {size}, but {fits}; {remedy}"
    return (
        f"the cache's share of memory is less than one page of {page_size} slots, and {fits}; "
        "raise kv_cache_fraction, or lower max_num_tokens"
    )
