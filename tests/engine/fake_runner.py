"""A runner whose device is only a table of what each slot holds: the whole text up to its token.

Like the real one it knows a request only from what the scheduler sends, and reports a launch late.
"""

import dataclasses
import itertools

from jaxllm.engine.scheduler import LaunchOutput, RowOutput

END, POISON = 4, 9  # a chunk that holds POISON writes NaN to all of its slots


def next_token(text):
    return hash(tuple(text)) % (END + 1)


def alone(request):
    """The output that a request must give, however it is scheduled."""
    text = list(request.prompt)
    while POISON not in text and len(text) < len(request.prompt) + request.max_new_tokens:
        text.append(next_token(text))
        if text[-1] in request.end_tokens:
            break
    return text[len(request.prompt) :]


@dataclasses.dataclass
class Row:
    text: list
    prompt_len: int
    cut_len: int
    max_length: int
    end_tokens: frozenset
    computed: int
    window: int
    evicted: list  # in each cache group, once the prompt is complete
    pages: dict = dataclasses.field(default_factory=dict)  # by cache group and entry
    clean: bool = True  # whether its last logits were finite


class FakeRunner:
    def __init__(self, limits):
        self.limits, self.batches = limits, []
        self.rows, self.memory, self.queries, self.launched = {}, {}, {}, None
        self.paged = limits.groups[: -1 if limits.recurrent else None]

    def ready_among(self, requests):
        return list(requests)

    def reset(self):
        self.launched = None

    def run(self, batch):
        before, self.launched = self.launched, batch and LaunchOutput(batch, self.launch(batch))
        return before

    def launch(self, batch):
        limits = self.limits
        self.batches.append(batch)
        cost = len(batch.decodes) * batch.nodes + sum(batch.chunks.values())
        assert cost <= limits.max_num_tokens and not (batch.chunks and batch.num_steps > 1)
        for request, cached in batch.new_requests.items():
            self.rows[request.row] = Row(
                request.prompt + request.output,
                len(request.prompt),
                request.cut_len,
                len(request.prompt) + request.max_new_tokens,
                request.end_tokens,
                cached,
                batch.cache.buffer_index.get(request, -1),
                [group.evicted(request.cut_len) for group in self.paged],
            )
        for group, new_pages in enumerate(batch.cache.new_pages):
            for request, first, pages in new_pages:
                assert max(pages, default=0) < limits.pool_sizes[group]
                table = self.rows[request.row].pages
                table.update(((group, entry), page) for entry, page in enumerate(pages, first))

        self.copy(batch.cache.copies_before)
        outputs = [self.decode(self.rows[r.row], batch.num_steps) for r in batch.decodes]
        for request, (slot, count) in batch.cache.snapshots.items():
            row = self.rows[request.row]
            assert 0 < count <= batch.chunks[request]
            self.absorb(row, row.text[: row.computed + count], slot)
        outputs += self.read_prompts([(self.rows[r.row], n) for r, n in batch.chunks.items()])
        for eviction in batch.cache.evictions:
            self.evict(*eviction)
        self.copy(batch.cache.copies)
        for source, target in batch.cache.query_buffer_copies:
            self.queries[target] = dict(self.queries[source])
        requests = [*batch.decodes, *batch.chunks]
        return [row._replace(request=r) for r, row in zip(requests, outputs, strict=True)]

    def copy(self, pages):
        for group, copies in enumerate(pages):
            for (source, target), row in itertools.product(copies, range(self.limits.page_size)):
                self.memory[group, target, row] = self.memory.get((group, source, row))

    def decode(self, row, num_steps):
        """Rejected drafts stay behind in the pages."""
        first, length, steps = row.computed, len(row.text), 0
        while steps < num_steps and len(row.text) < row.max_length:
            start, steps, text = row.computed, steps + 1, row.text[: row.computed + 1]
            assert start >= row.prompt_len
            self.write(row, text + ["draft"] * self.limits.num_drafts, start)
            replays = len(text) < len(row.text)
            for _ in range(
                0 if replays else hash(tuple(text)) // 7 % self.limits.max_tokens_per_step
            ):
                text.append(next_token(text))
            text = text[: start + self.steps_until_eviction(row)]
            self.write(row, text, start)
            self.read(row, text, start)
            row.computed = len(text)
            if not replays:
                self.append(row, [*text[start + 1 :], next_token(text)])
            self.evict_when_full(row)
        return self.output(row, length, steps, row.computed - first)

    def read_prompts(self, chunks):
        """All writes come first, so a prompt can read what another writes in the same step."""
        for row, count in chunks:
            self.write(row, row.text[: row.computed + count], row.computed)
            assert not self.limits.replays_by_decoding or row.computed + count <= row.prompt_len
        outputs, before = [], None
        for row, count in chunks:
            length = len(row.text)
            if count:
                self.read(row, row.text[: row.computed + count], row.computed)
                before = row
            else:  # it draws from the logits of the chunk before it
                assert before.text[: before.computed] == row.text
                row.clean = before.clean
            row.computed += count
            if draws := row.computed == length:
                self.append(row, [next_token(row.text)])
            outputs.append(
                self.output(row, length, 1, count)._replace(failed=draws and not row.clean)
            )
        return outputs

    def append(self, row, tokens):
        for token in tokens if row.clean else ():
            if len(row.text) < row.max_length:
                row.text.append(token)
                row.max_length = len(row.text) if token in row.end_tokens else row.max_length
        row.max_length = row.max_length if row.clean else len(row.text)

    def output(self, row, length, steps, computed):
        tokens = row.text[length:]
        failed = bool(steps) and not row.clean
        return RowOutput(None, tokens, [0.0] * len(tokens), failed, steps, computed, 0, 0)

    def steps_until_eviction(self, row):
        if not (every := self.limits.evict_every):
            return 99
        groups = zip(self.paged, row.evicted, strict=True)
        return min(g.budget + every - row.computed + n for g, n in groups if g.budget)

    def evict_when_full(self, row):
        """Keeps the latest tokens, in place."""
        for group, spec in enumerate(self.paged):
            budget, every = spec.budget, spec.evict_every
            if every and row.computed - row.evicted[group] >= budget + every:
                self.check_queries(row.window, row.computed)
                positions = range(row.computed - budget, row.computed)
                kept = [self.memory[self.address(row, group, p)] for p in positions]
                row.evicted[group] = row.computed - budget
                self.memory |= zip(
                    (self.address(row, group, p) for p in positions), kept, strict=True
                )

    def check_queries(self, buffer, length):
        for position in range(max(length - self.limits.groups[0].window_size, 0), length):
            assert self.queries[buffer][position % self.ring] == position

    @property
    def ring(self):
        return self.limits.groups[0].window_size + self.limits.num_drafts

    def evicted(self, row, group):
        return row.evicted[group] if row.computed >= row.cut_len else 0

    def address(self, row, group, position):
        entry, offset = divmod(position - self.evicted(row, group), self.limits.page_size)
        return group, row.pages[group, entry], offset

    def held(self, row, text, position):
        """A key also depends on where any cut fell before it, and where selection began."""
        cut = self.limits.moves_prompt(row.cut_len) and position >= row.cut_len
        selected = self.limits.selects and position >= row.prompt_len
        return text[: position + 1], cut * row.cut_len, selected * row.prompt_len

    def write(self, row, text, start):
        for position in range(start, len(text)):
            held = "NaN" if POISON in text else self.held(row, text, position)
            for group in range(len(row.evicted)):
                self.memory[self.address(row, group, position)] = held
                if self.evicted(row, group):  # another head's token may lie further on
                    self.address(
                        row, group, position + self.limits.groups[group].slack(row.cut_len)
                    )
            if row.window >= 0 and (position < row.cut_len or self.limits.evict_every):
                self.queries.setdefault(row.window, {})[position % self.ring] = position

    def absorb(self, row, text, slot=None):
        """A state holds its whole text. One that a snapshot takes shares its chunk's NaN."""
        group = len(self.paged)
        own = group, row.pages[group, 0], 0
        before = self.memory[own] if row.computed else None
        assert before in ("NaN", self.held(row, text, row.computed - 1) if row.computed else None)
        spoilt = before == "NaN" or POISON in row.text
        row.clean &= before != "NaN"
        target = own if slot is None else (group, slot, 0)
        self.memory[target] = "NaN" if spoilt else self.held(row, text, len(text) - 1)

    def read(self, row, text, start):
        if self.limits.recurrent:
            self.absorb(row, text)
        for group, spec in enumerate(self.paged):
            window = getattr(spec, "window_left", -1)
            first = self.evicted(row, group) if window < 0 else max(start - window, 0)
            for position in range(first, len(text)):
                found = self.memory[self.address(row, group, position)]
                assert found in ("NaN", self.held(row, text, position))
                row.clean &= found != "NaN"

    def evict(self, _, length, buffer, moves):
        """Keeps a prompt's latest tokens."""
        size = self.limits.page_size
        self.check_queries(buffer, length)
        for group, (pages, survivors) in enumerate(moves):
            first = self.limits.groups[group].evicted(length)
            for slot, position in enumerate(range(first, length) if pages else ()):
                kept = self.memory[group, pages[position // size], position % size]
                self.memory[group, survivors[slot // size], slot % size] = kept
