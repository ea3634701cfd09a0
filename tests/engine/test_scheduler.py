"""The loop, the scheduler and the KV cache manager, on a fake runner."""

import dataclasses
from fractions import Fraction

import hypothesis
import hypothesis.strategies as st
import pytest
from hypothesis import stateful

from jaxllm.engine import waiting
from jaxllm.engine.limits import LONGEST_WAIT, Limits, StepTime
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.page_pool import PagePool
from jaxllm.engine.request import Request
from jaxllm.kv_cache.groups import Adaptive, Evicting, Full, Recurrent, Window
from jaxllm.sampling.options import Sampling
from tests.engine.fake_runner import END, POISON, FakeRunner, alone

DEFAULTS = {"max_batch_size": 4, "max_seq_len": 64, "max_num_tokens": 16}
FULL = Full(layers=(0,))


def limits_of(pools, page_size=4, **others):
    """`pools` has the pages of each cache group, or is those of one full group."""
    pools = pools if isinstance(pools, dict) else {FULL: pools}
    groups = tuple(dataclasses.replace(group, page_size=page_size) for group in pools)
    return Limits(groups=groups, pool_sizes=tuple(pools.values()), **DEFAULTS | others)


def windowed(full_pages, window_left, pages):
    return {FULL: full_pages, Window(layers=(1, 2, 3, 4, 5), window_left=window_left): pages}


@pytest.fixture(autouse=True)
def short_prefixes_count(monkeypatch):
    monkeypatch.setattr(waiting, "PREFIX_STEP", 4)


class Simulation:
    def __init__(self, pools, **limits):
        self.limits = limits_of(pools, **limits)
        self.loop, self.requests = EngineLoop(FakeRunner(self.limits)), []
        self.batches = self.loop.runner.batches

    def add(self, prompt, count, **fields):
        self.requests.append(Request(prompt, count, **fields))
        self.loop.add(self.requests[-1:])
        return self.requests[-1]

    def step(self):
        """Returns each scheduled request's number, and its number of tokens."""
        self.loop.step()
        work = dict.fromkeys(self.batches[-1].decodes, 1) | self.batches[-1].chunks
        return [(self.requests.index(request), count) for request, count in work.items()]

    def drain(self):
        for _ in range(5000):
            if all(request.finish_reason for request in self.requests):
                return self.loop.stats()
            self.loop.step()
        raise AssertionError("a request never ended")


class Machine(stateful.RuleBasedStateMachine):
    @stateful.initialize(
        num_pages=st.integers(3, 12),
        page_size=st.integers(1, 4),
        max_num_tokens=st.integers(1, 12),
        steps_per_launch=st.sampled_from([1, 2, 5]),
        window_left=st.sampled_from([None, None, None, 0, 1, 2, 5]),
        prefix_cache=st.sampled_from([True, True, False]),
        budgets=st.sampled_from([(), (None,), (None,), (3,), (4,), (4, 2), (Fraction(1, 2),)]),
        kind=st.sampled_from([Evicting, Adaptive]),
        selects=st.booleans(),
        evict_every=st.sampled_from([None, 1, 3]),
        tree_sizes=st.sampled_from([(1,), (1,), (1, 2, 3), (1, 4)]),
        states=st.sampled_from([0, 0, 0, 1, 3, 8]),
    )
    def start(self, num_pages, states, window_left, budgets, kind, selects, evict_every, **limits):
        evict_every = None if Fraction(1, 2) in budgets else evict_every
        drafts = limits["tree_sizes"][-1] - 1
        limits["step_tokens"] = limits["max_num_tokens"]
        num_pages += drafts // limits["page_size"] + (2 + (kind is Adaptive)) * any(budgets)
        policy = {"evict_every": evict_every, "window_size": 2, "max_drafts": drafts}
        groups = [
            kind(layers=(0,), summary_size=selects, budget=budget, **policy)
            if budget
            else Full(layers=(0,), summary_size=selects)
            for budget in budgets
        ]
        if window_left is not None or not groups:
            groups.append(Window(layers=(1, 2), window_left=window_left or 0))
        pools = {group: num_pages - bool(index) for index, group in enumerate(groups)}
        pools |= {Recurrent(layers=(3,)): states} if states else {}
        self.simulation, self.cancelled = Simulation(pools, **limits), set()

    @stateful.rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=14),
        count=st.integers(1, 14),
        ends=st.booleans(),
        samples=st.sampled_from([1, 1, 3]),
        poisoned=st.sampled_from([False] * 5 + [True]),
        context=st.sampled_from([[], [], [0] * 5, [0, 1] * 3]),
    )
    def add(self, prompt, count, ends, samples, poisoned, context):
        limits, prompt = self.simulation.limits, (context + prompt)[:14]
        cuts_context = context and limits.groups[0].budget and not limits.evict_every

        def cut_len():
            return min(len(context), len(prompt)) if cuts_context else len(prompt)

        def fits(group, pages):
            length, survivors = cut_len(), limits.survivor_pages(group, cut_len())
            peak = survivors and group.pages(length) + survivors
            return max(peak, limits.pages_needed(group, length, len(prompt) + count - 1)) <= pages

        while not all(map(fits, limits.groups, limits.pool_sizes)):
            prompt, count = prompt[:-1] or prompt, max(count - 1, 1)
        prompt = [*prompt[:-1], POISON] if poisoned else prompt
        for _ in range(samples):
            fields = {
                "sampling": Sampling(evict_at=cut_len()),
                "end_tokens": frozenset([END] * ends),
            }
            self.simulation.add(prompt, count, **fields)

    @stateful.rule(count=st.integers(1, 4), max_steps=st.sampled_from([1, 32]))
    def step(self, count, max_steps):
        for _ in range(count):
            self.simulation.loop.step(max_steps)

    @stateful.precondition(lambda self: self.simulation.requests)
    @stateful.rule(data=st.data())
    def cancel(self, data):
        request = data.draw(st.sampled_from(self.simulation.requests))
        if self.simulation.loop.cancel([request]):
            self.cancelled.add(request)

    @stateful.precondition(lambda self: len(self.simulation.batches) % 4 == 3)
    @stateful.rule()
    def fail_in_a_step(self):
        with pytest.raises(ZeroDivisionError):
            self.simulation.loop.exclusively(lambda: 1 / 0)
        self.simulation.loop.step()

    @stateful.invariant()
    def pages_are_conserved(self):
        scheduler = self.simulation.loop.scheduler
        for group in scheduler.kv_cache.groups:
            pool, tables = group.pool, group.tables
            held = [page for t in tables.values() for page in t.pages[t.passed :] + t.survivors]
            assert pool.ref_counts == [held.count(page) for page in range(pool.size)]
            assert pool.free + len(set(held)) == pool.size
            assert set(tables) == set(scheduler.running)

    def teardown(self):
        if simulation := getattr(self, "simulation", None):
            assert simulation.drain().pages_in_use == 0
            for request in simulation.requests:
                if request in self.cancelled:
                    assert request.output == alone(request)[: len(request.output)]
                else:
                    assert request.output == alone(request)
                    assert (request.error is not None) == (POISON in request.prompt)


TestMachine = Machine.TestCase
TestMachine.settings = hypothesis.settings(
    max_examples=300, stateful_step_count=40, deadline=None, derandomize=True, database=None
)


def test_a_long_prompt_never_stalls_a_decode():
    simulation = Simulation(32)
    simulation.add([1, 2], 9)
    simulation.add([3] * 40, 2)
    simulation.add([2] * 9, 2)
    assert [simulation.step() for _ in range(4)] == [
        [(0, 2), (1, 14)],
        [(0, 1), (1, 15)],
        [(0, 1), (1, 11), (2, 4)],
        [(0, 1), (1, 1), (2, 5)],
    ]


def test_the_newest_request_is_preempted():
    simulation = Simulation(6)
    old, new = simulation.add([1] * 3, 20), simulation.add([2] * 3, 20)
    while not simulation.loop.stats().preemptions:
        simulation.step()
    assert list(simulation.loop.scheduler.waiting) == [new]
    simulation.drain()
    assert (old.output, new.output) == (alone(old), alone(new))


def test_a_prompt_waits_until_its_survivors_have_room_too():
    sizes = {"max_seq_len": 128, "page_size": 8, "max_num_tokens": 32}
    simulation = Simulation({Evicting(layers=(0,), budget=64, window_size=4): 24}, **sizes)
    simulation.add([1] * 5, 60)
    simulation.add([2] * 124, 3)
    assert simulation.drain().preemptions == 0


def test_a_prefix_needs_only_the_last_pages_of_its_windowed_layers():
    simulation = Simulation(windowed(64, 4, 8))
    simulation.add([1] * 50, 1)
    simulation.drain()
    later = simulation.add([1] * 50 + [2], 3)
    assert simulation.drain().prefix_hit_tokens == 48 and later.output == alone(later)


def test_a_long_prompt_leaves_the_decodes_their_windowed_pages():
    simulation = Simulation(windowed(64, 4, 8), max_num_tokens=64)
    simulation.add([2], 40)
    simulation.add([1] * 60, 2)
    assert simulation.drain().preemptions == 0


def test_a_pool_with_room_for_every_window_runs_the_whole_batch():
    simulation = Simulation(windowed(256, 7, 8 * 3 + 1), max_batch_size=8)
    for number in range(8):
        simulation.add([number] * 8, 40)
    assert simulation.drain().preemptions == 0
    reads_prompts = [bool(batch.chunks) for batch in simulation.batches]
    assert reads_prompts == sorted(reads_prompts, reverse=True)  # no request had to wait


def test_samples_that_share_a_window_keep_a_page_each_to_grow_into():
    simulation, prompt = Simulation(windowed(256, 7, 12), max_batch_size=8), [1] * 9
    for sample in range(8):
        simulation.add(prompt, 40, sample=sample)
    simulation.step()
    group = simulation.loop.scheduler.kv_cache.groups[1]
    assert 1 < len(group.tables) <= group.pool.free + 1


def test_a_launch_runs_several_steps_unless_it_reads_a_prompt():
    simulation = Simulation(32, steps_per_launch=8)
    simulation.add([1, 2], 30)
    simulation.step(), simulation.step()
    simulation.add([3], 2)
    stats = simulation.drain()
    assert [batch.num_steps for batch in simulation.batches] == [1, 8, 1, 8, 8, 8]
    assert (stats.steps, stats.computed_tokens, stats.generated_tokens) == (30, 32 + 1, 32)


def test_nothing_is_preempted_for_the_sake_of_a_longer_launch():
    simulation = Simulation(4, steps_per_launch=8)
    simulation.add([1] * 4, 5)
    simulation.add([2], 9)
    assert simulation.drain().preemptions == 0
    assert simulation.batches[1].num_steps == 1


@pytest.mark.parametrize("seconds", [1e-5, 1e-3, 4e-3, 8e-3, 0.02, 0.5])
def test_two_launches_keep_a_new_request_waiting_no_longer_than_allowed(seconds):
    time = StepTime(seconds / 2, per_token=seconds / 40, per_slot=seconds / 4000)
    steps = limits_of(1, steps_per_launch=time).num_steps(10, 1000)
    assert steps == 1 or 2 * steps * seconds <= LONGEST_WAIT + seconds
    assert steps == 32 or 2 * (steps + 1) * seconds > LONGEST_WAIT + seconds


@pytest.mark.all_shapes
def test_a_prompt_is_cut_rather_than_padded_far():
    sizes = {"max_seq_len": 8192, "max_num_tokens": 8192, "min_num_tokens": 256, "page_size": 512}
    simulation = Simulation(16, **sizes)
    simulation.add([1] * 3250, 1)
    assert [simulation.step() for _ in range(3)] == [[(0, 2048)], [(0, 1024)], [(0, 178)]]


def test_only_new_pages_are_sent():
    simulation = Simulation(32)
    simulation.add([1] * 6, 8)
    simulation.drain()
    sent = [
        [(first, len(pages)) for _, first, pages in b.cache.new_pages[0]]
        for b in simulation.batches
    ]
    assert sent == [[(0, 2)], [], [], [(2, 1)], [], [], [], [(3, 1)]]


def test_a_request_is_not_failed_for_the_nan_in_anothers_pages():
    simulation = Simulation(32)
    guilty, innocent = simulation.add([1] * 8 + [POISON], 3), simulation.add([1] * 9, 3)
    assert simulation.drain().prefix_hit_tokens == 8
    assert isinstance(guilty.error, FloatingPointError)
    assert (innocent.error, innocent.output) == (None, alone(innocent))


def test_the_least_recently_used_prefix_goes_first():
    pool = PagePool(3)
    pages = [pool.take() for _ in range(3)]
    pool.publish(pages[0], b"a")
    pool.publish(pages[1], b"b")
    for page in pages:
        pool.release(page)
    pool.share(pool.find(b"a"))
    pool.release(pages[0])
    assert [pool.take(), pool.take()] == [pages[2], pages[1]]
    assert (pool.find(b"a"), pool.find(b"b")) == (pages[0], None)


def order_of_starting(simulation):
    simulation.drain()
    started = (r for batch in filter(None, simulation.batches) for r in batch.new_requests)
    return [simulation.requests.index(request) for request in started]


def test_requests_that_share_a_prefix_start_together():
    """Three documents under one system prompt, whose questions arrive in turn."""
    simulation = Simulation(64, max_batch_size=3)
    for number in range(9):
        simulation.add([7] * 4 + [2 + number % 3] * 4 + [10 + number], 5)
    assert order_of_starting(simulation) == [0, 3, 6, 1, 4, 7, 2, 5, 8]
    assert simulation.loop.stats().prefix_hit_tokens == 2 * 4 + 6 * 8


def test_a_batch_of_requests_goes_ahead_of_another_at_most():
    simulation = Simulation(64, max_batch_size=3)
    for number in range(9):
        simulation.add([3 if number == 1 else 2] * 4 + [10 + number], 5)
    assert order_of_starting(simulation) == [0, 2, 3, 4, 1, 5, 6, 7, 8]


def test_decodes_that_share_pages_are_neighbours():
    simulation = Simulation(64, max_batch_size=6)
    for number in range(6):
        simulation.add([2 + number % 2] * 8 + [10 + number], 20)
        simulation.step()
    documents = [number % 2 for number, _ in simulation.step()]
    assert documents in ([0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0])
    assert simulation.batches[-1].shared_slots == 4 * 8
