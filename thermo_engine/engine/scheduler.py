"""Decides what each step computes. No tensors.

One rule covers prefill, chunked prefill, decode and recomputation: a running sequence's computed tokens catch up with
its known tokens. When pages run out, the youngest sequence gives up its own and waits.
"""

from array import array
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from thermo_engine.engine.pages import PagePool
from thermo_engine.engine.request import LiveTrace
from thermo_engine.engine.sequence import Sequence


@dataclass
class Batch:
    chunks: list[tuple[Sequence, int]] = field(default_factory=list)  # Each computes up to the position given.
    copies: list[tuple[int, int]] = field(default_factory=list)


class Scheduler:
    """A request's prompt and `max_tokens` must fit the pool when it runs alone, so the oldest can always go on."""

    def __init__(self, pool: PagePool, step_tokens: int, most_traces: int) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.preemptions = 0
        self._step_tokens = step_tokens
        self._most_traces = most_traces
        self._usual_share = 0.5  # Of `max_tokens`, that recent traces have used.

    def add(self, traces: list[LiveTrace]) -> None:
        """They are all of one request."""
        request = traces[0].request
        groups = _grouped(traces, lambda trace: trace.tau.key) if request.start == 0 else [list(traces)]
        self.waiting.extend(Sequence(request, group, array("i", request.prompt)) for group in groups)

    def schedule(self) -> Batch:
        self._admit()
        batch, budget, size = Batch(), self._step_tokens, self.pool.page_size
        claimed: set[bytes] = set()  # Pages that an older sequence is about to compute.
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            self._reuse_pages(sequence)
            end = sequence.end
            if sequence.computed == end:
                self.running[index : index + 1] = self._fork(sequence, lambda trace: trace.tau.key)
                continue
            index += 1
            if end - sequence.computed > 1:
                keys = [
                    sequence.key(page, size) for page in range(sequence.computed // size, sequence.reusable // size)
                ]
                if not budget or (keys and keys[0] in claimed):
                    continue
                claimed.update(keys)
                end = min(end, sequence.computed + budget)
                budget -= end - sequence.computed
            if self._make_room(sequence, end, batch):
                batch.chunks.append((sequence, end))
        batch.chunks.sort(key=lambda chunk: chunk[0].request.serial)
        return batch

    def advance(self, batch: Batch) -> None:
        """Call it once the batch is computed, and each trace that sampled has been given its token."""
        forks: dict[Sequence, list[Sequence]] = {}
        for sequence, end in batch.chunks:
            request, begin = sequence.request, sequence.computed
            sequence.computed = end
            if begin < len(request.prompt):
                request.prefill_tokens += min(end, len(request.prompt)) - begin
                self._remember_pages(sequence, begin, min(end, len(request.prompt)))
            if end < len(sequence.tokens):
                continue
            for trace in sequence.traces:
                if trace.finish_reason and request.stop_ids and request.max_tokens:
                    self._usual_share += 0.05 * (len(trace.tokens) / request.max_tokens - self._usual_share)
            forks[sequence] = self._fork(sequence, lambda trace: trace.tokens[-1])
            for fork in forks[sequence]:
                fork.tokens.append(fork.traces[0].tokens[-1])
        self.running = [fork for sequence in self.running for fork in forks.get(sequence, [sequence])]

    def drop_finished(self) -> None:
        """Call it after ending traces between steps."""
        self.running = [kept for sequence in self.running for kept in self._fork(sequence, lambda _: None)]
        self.waiting = deque(kept for sequence in self.waiting for kept in self._fork(sequence, lambda _: None))

    def _fork(self, sequence: Sequence, by: Callable[[LiveTrace], Hashable]) -> list[Sequence]:
        """One sequence for each group of unfinished traces, all on the same pages."""
        groups = _grouped([trace for trace in sequence.traces if not trace.finish_reason], by)
        if not groups:
            self.pool.release(sequence.pages)
            return []
        sequence.traces = groups[0]
        for _ in groups[1:]:
            self.pool.hold(sequence.pages)
        return [sequence, *(sequence.copy_for(group) for group in groups[1:])]

    def _admit(self) -> None:
        """Starts as many waiting traces as are expected to fit until they end, so that little is recomputed."""
        places = self._most_traces - sum(len(sequence.traces) for sequence in self.running)
        if not self.waiting or places <= 0:
            return
        room = self.pool.available
        for sequence in self.running:
            shared, own = self._expected_pages(sequence)
            room -= shared + own * len(sequence.traces) - len(sequence.pages)
        while self.waiting and places > 0:
            sequence = self.waiting[0]
            shared, own = self._expected_pages(sequence)
            room -= shared - sum(self.pool.holders(page) > 0 for page in self._cached_pages(sequence))
            count = min(len(sequence.traces), places, max(room // own, 0 if self.running else 1))
            if count == 0:
                return
            if count < len(sequence.traces):
                self.running.append(sequence.copy_for(sequence.traces[:count]))
                del sequence.traces[:count]
                return
            self.running.append(self.waiting.popleft())
            self._reuse_pages(sequence)
            room, places = room - own * count, places - count

    def _expected_pages(self, sequence: Sequence) -> tuple[int, int]:
        """The full pages that its traces share, and how many more each is expected to need."""
        request = sequence.request
        usual = request.max_tokens * (self._usual_share if request.stop_ids else 1)
        generated = min(request.max_tokens, int(max(usual, 1.25 * sequence.generated)))
        shared = len(sequence.tokens) // self.pool.page_size
        return shared, max(self.pool.pages_for(len(request.prompt) + generated) - shared, 1)

    def _make_room(self, sequence: Sequence, end: int, batch: Batch) -> bool:
        """Gives it pages of its own to write up to `end`, at the cost of younger sequences if need be."""
        pool, pages = self.pool, sequence.pages
        while True:
            must_copy = sequence.computed % pool.page_size > 0 and pool.holders(pages[-1]) > 1
            new = pool.pages_for(end) - len(pages)
            if new + must_copy == 0 or new + must_copy <= pool.available:
                break
            if self.running[-1] is sequence:
                return False
            self._preempt(self.running.pop())
        if must_copy:
            batch.copies.append((pages[-1], pool.allocate()))
            pool.release(pages[-1:])
            pages[-1] = batch.copies[-1][1]
        pages.extend(pool.allocate() for _ in range(new))
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._remember_pages(sequence, 0, sequence.computed)  # Some may still be there when it resumes.
        self.pool.release(sequence.pages)
        del sequence.pages[:]
        sequence.computed = 0
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _remember_pages(self, sequence: Sequence, begin: int, end: int) -> None:
        size = self.pool.page_size
        for page in range(begin // size, end // size):
            self.pool.remember(sequence.key(page, size), sequence.pages[page])

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        """The pages in the prefix cache that go on from its last full one."""
        size, pages = self.pool.page_size, []
        for index in range(sequence.computed // size, sequence.reusable // size):
            if (page := self.pool.find(sequence.key(index, size))) is None:
                break
            pages.append(page)
        return pages

    def _reuse_pages(self, sequence: Sequence) -> None:
        if len(sequence.tokens) - sequence.computed > 1 and (found := self._cached_pages(sequence)):
            full = sequence.computed // self.pool.page_size
            self.pool.hold(found)
            self.pool.release(sequence.pages[full:])
            sequence.pages[full:] = array("i", found)
            sequence.computed = len(sequence.pages) * self.pool.page_size


def _grouped(traces: list[LiveTrace], by: Callable[[LiveTrace], Hashable]) -> list[list[LiveTrace]]:
    groups: dict[Hashable, list[LiveTrace]] = {}
    for trace in traces:
        groups.setdefault(by(trace), []).append(trace)
    return list(groups.values())
