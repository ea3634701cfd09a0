"""The scheduler against a device that is only a table of what each slot holds."""

import hypothesis
import hypothesis.strategies as st
from hypothesis import stateful

from jaxllm.engine.limits import Limits
from jaxllm.engine.page_pool import PagePool
from jaxllm.engine.placement import Drawn
from jaxllm.engine.request import Request
from jaxllm.engine.results import Stats
from jaxllm.engine.scheduler import Scheduler

END = 4


def next_token(history):
    return hash(tuple(history)) % (END + 1)


def alone(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_new_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.end_tokens:
            break
    return tokens[len(request.prompt) :]


class Simulation:
    """Runs a step ahead, as the engine does. A slot holds the whole history up to its token."""

    def __init__(self, **limits):
        defaults = {"max_batch_size": 4, "max_seq_len": 64, "max_num_tokens": 16, "page_size": 4}
        self.limits = Limits(**defaults | limits)
        self.scheduler = Scheduler(self.limits, Stats())
        self.memory, self.queries, self.seated = {}, {}, {}
        self.launched, self.requests = [], []

    def add(self, prompt, count, **fields):
        self.requests.append(Request(prompt, count, **fields))
        self.scheduler.add(self.requests[-1])
        return self.requests[-1]

    def address(self, placement, position):
        index, row = divmod(position - placement.evicted, self.limits.page_size)
        return placement.pages[index], row

    def held(self, placement, text, position):
        """Unless a token saw all before it, its key also depends on where the prompt ended."""
        count = len(placement.request.prompt)
        sparse = position >= count and (self.limits.sparse_decode or self.limits.evicted(count))
        return text[: position + 1], count if sparse else None

    def evict(self, placement):
        """Keeps the latest tokens."""
        prompt, limits = placement.request.prompt, self.limits
        assert placement.computed == len(prompt)
        for position in range(len(prompt) - limits.query_window, len(prompt)):
            ring = position % limits.query_window
            assert self.queries[placement.eviction.window, ring] == prompt[: position + 1]
        for slot, position in enumerate(range(limits.evicted(len(prompt)), len(prompt))):
            index, row = divmod(slot, limits.page_size)
            source = self.memory[self.address(placement, position)]
            self.memory[placement.eviction.pages[index], row] = source

    def step(self):
        chunks, limits = self.scheduler.schedule(), self.limits
        cost = sum(limits.decode_slots if c.speculates else c.stop - c.start for c in chunks)
        assert cost <= limits.max_num_tokens and len(chunks) <= limits.max_batch_size
        drawn = [self.speculate(chunk) for chunk in chunks if chunk.speculates]
        drawn += self.run([chunk for chunk in chunks if not chunk.speculates])
        self.scheduler.commit(self.launched)
        self.scheduler.sweep()
        self.launched = drawn
        return [(self.requests.index(c.placement.request), c.stop - c.start) for c in chunks]

    def write(self, placement, text, start):
        for position in range(start, len(text)):
            self.memory[self.address(placement, position)] = self.held(placement, text, position)
            if placement.eviction:
                ring = position % self.limits.query_window
                self.queries[placement.eviction.window, ring] = text[: position + 1]

    def read(self, placement, text, start):
        window = self.limits.window_left
        for position in range(
            placement.evicted if window < 0 else max(start - window, 0), len(text)
        ):
            found = self.memory[self.address(placement, position)]
            assert found == self.held(placement, text, position)

    def speculate(self, chunk):
        """Rejected drafts stay behind in the pages."""
        placement, text = chunk.placement, self.seated[chunk.placement.seat]
        start = len(text) - 1
        self.write(placement, text + ["draft"] * self.limits.overshoot, start)
        for _ in range(1 + hash(tuple(text)) // 7 % self.limits.max_gain):
            text.append(next_token(text))
        self.write(placement, text[:-1], start)
        self.read(placement, text[:-1], start)
        return Drawn(chunk, text[start + 1 :], [0] * (len(text) - start - 1))

    def run(self, chunks):
        in_flight = {drawn.chunk.placement: drawn.tokens for drawn in self.launched}
        texts = [
            (c.placement.request.tokens(0, c.stop) + in_flight.get(c.placement, []))[: c.stop]
            for c in chunks
        ]
        for chunk, text in zip(chunks, texts, strict=True):
            self.write(chunk.placement, text, chunk.start)
        for before, chunk, text in zip([None, *texts], chunks, texts, strict=False):
            if chunk.start < chunk.stop:
                self.read(chunk.placement, text, chunk.start)
            else:  # it draws from the logits of the chunk before it
                assert before == text == chunk.placement.request.prompt
            if chunk.draws:
                self.seated[chunk.placement.seat] = [*text, next_token(text)]
        if self.limits.sparse_decode:  # generated tokens come one by one, in the leading rows
            decodes = [chunk.decodes for chunk in chunks]
            assert decodes == sorted(decodes, reverse=True)
            assert all(c.decodes or c.stop <= len(c.placement.request.prompt) for c in chunks)
        for chunk in chunks:
            if chunk.placement.eviction and chunk.placement.past_prompt:
                self.evict(chunk.placement)
            for row in range(self.limits.page_size if chunk.copy else 0):
                self.memory[chunk.copy[1], row] = self.memory.get((chunk.copy[0], row))
        return [Drawn(c, self.seated[c.placement.seat][-1:], [0]) for c in chunks if c.draws]

    def drain(self):
        for _ in range(5000):
            if all(request.finish_reason for request in self.requests):
                return
            self.step()
        raise AssertionError("a request never ended")


class Machine(stateful.RuleBasedStateMachine):
    @stateful.initialize(
        num_pages=st.integers(3, 10),
        page_size=st.integers(1, 4),
        max_num_tokens=st.integers(1, 12),
        window_left=st.sampled_from([-1, -1, 0, 2]),
        prefix_cache=st.sampled_from([True, True, False]),
        prompt_budget=st.sampled_from([None, 3, 4]),
        sparse_decode=st.booleans(),
        drafts=st.sampled_from([(1, 1), (1, 1), (3, 3), (4, 2)]),
    )
    def start(self, prompt_budget, sparse_decode, drafts, **limits):
        limits["decode_slots"], limits["max_gain"] = drafts
        limits["max_num_tokens"] += drafts[0] - 1
        limits["num_pages"] += (drafts[0] - 1) // limits["page_size"]
        if limits["window_left"] < 0:
            limits.update(prompt_budget=prompt_budget, query_window=2, sparse_decode=sparse_decode)
        self.simulation = Simulation(**limits)

    @stateful.rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=14),
        count=st.integers(1, 14),
        ends=st.booleans(),
        samples=st.sampled_from([1, 1, 3]),
    )
    def add(self, prompt, count, ends, samples):
        limits = self.simulation.limits

        def pages(length):
            peak = limits.evicted(length) and limits.pages(length) + limits.survivor_pages(length)
            return max(peak, limits.pages_needed(length - limits.evicted(length) + count - 1))

        while pages(len(prompt)) > limits.num_pages:
            prompt, count = prompt[:-1] or prompt, max(count - 1, 1)
        for _ in range(samples):
            self.simulation.add(prompt, count, end_tokens=frozenset([END] * ends))

    @stateful.rule(count=st.integers(1, 4))
    def step(self, count):
        for _ in range(count):
            self.simulation.step()

    @stateful.precondition(lambda self: self.simulation.requests)
    @stateful.rule(data=st.data())
    def cancel(self, data):
        data.draw(st.sampled_from(self.simulation.requests)).cancel()
        self.simulation.scheduler.sweep()

    @stateful.precondition(lambda self: self.simulation.scheduler.running)
    @stateful.rule()
    def preempt(self):
        self.simulation.scheduler.preempt()

    @stateful.invariant()
    def pages_are_conserved(self):
        scheduler = self.simulation.scheduler
        held = [page for p in scheduler.running for page in p.pages[p.passed :]]
        held += [page for p in scheduler.running if p.eviction for page in p.eviction.pages]
        assert scheduler.pool.holders == [held.count(page) for page in range(scheduler.pool.size)]
        assert scheduler.pool.free + len(set(held)) == scheduler.pool.size
        assert not any(placement.pages for placement in scheduler.waiting)

    def teardown(self):
        if simulation := getattr(self, "simulation", None):
            simulation.drain()
            assert simulation.scheduler.pool.free == simulation.limits.num_pages
            for request in simulation.requests:
                cut = len(request.output) if request.finish_reason == "cancelled" else None
                assert request.output == alone(request)[:cut]


TestMachine = Machine.TestCase
TestMachine.settings = hypothesis.settings(
    max_examples=800, stateful_step_count=40, deadline=None, derandomize=True, database=None
)


def test_a_long_prompt_never_stalls_a_decode():
    simulation = Simulation(num_pages=32)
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
    simulation = Simulation(num_pages=6)
    old, new = simulation.add([1] * 3, 20), simulation.add([2] * 3, 20)
    while not simulation.scheduler.stats.preemptions:
        simulation.step()
    assert [p.request for p in simulation.scheduler.waiting] == [new]
    simulation.drain()
    assert (old.output, new.output) == (alone(old), alone(new))


def test_a_prompt_waits_until_its_survivors_have_room_too():
    sizes = {"max_seq_len": 128, "page_size": 8, "num_pages": 24, "max_num_tokens": 32}
    simulation = Simulation(**sizes, prompt_budget=64, query_window=4)
    simulation.add([1] * 5, 60)
    simulation.add([2] * 124, 3)
    simulation.drain()
    assert simulation.scheduler.stats.preemptions == 0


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
