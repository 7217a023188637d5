"""Which waiting traces may start: as many as are expected to fit until they end, so that little is recomputed."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator

from thermo_engine.engine.pages import PagePool
from thermo_engine.engine.request import LiveTrace
from thermo_engine.engine.sequence import Sequence

NEWCOMER_TRACES = 16  # How many running traces a caller with none may take from the largest caller.


class Admission:
    """Each caller has a queue, and the one with the fewest running traces goes next."""

    def __init__(self, pool: PagePool, most_traces: int) -> None:
        self._pool = pool
        self._most_traces = most_traces
        self._queues: dict[Hashable, deque[Sequence]] = {}
        self._usual_share = 0.5  # Of `max_tokens`, that recent traces have used.

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for queue in self._queues.values() for sequence in queue)

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        queue = self._queues.setdefault(sequence.request.caller, deque())
        queue.insert(0 if first else len(queue), sequence)

    def keep(self, wanted: Callable[[Sequence], object]) -> None:
        queues = {caller: deque(filter(wanted, queue)) for caller, queue in self._queues.items()}
        self._queues = {caller: queue for caller, queue in queues.items() if queue}

    def learn(self, ended: LiveTrace) -> None:
        request = ended.request
        if ended.finish_reason in ("stop", "length") and request.stop_ids:
            self._usual_share += 0.05 * (len(ended.tokens) / request.max_tokens - self._usual_share)

    def admit(self, running: list[Sequence], preempt: Callable[[Sequence], None]) -> None:
        if not self._queues:
            return
        counts: Counter[Hashable] = Counter()
        for sequence in running:
            counts[sequence.request.caller] += len(sequence.traces)
        growth = sum(map(self._growth, running))
        while self._queues:
            caller = min(self._queues, key=counts.__getitem__)
            sequence = self._queues[caller][0]
            sequence.reuse_cached_pages(self._pool)
            shared, own = self._expected_pages(sequence)
            room = self._pool.available - growth - (shared - len(sequence.pages))
            count = min(len(sequence.traces), self._most_traces - counts.total(), max(room // own, 0 if running else 1))
            if count < min(len(sequence.traces), NEWCOMER_TRACES) and not counts[caller] and not sequence.generated:
                victim = _youngest_of_the_largest(running, counts)
                if victim and counts[victim.request.caller] - len(victim.traces) > count:
                    growth -= self._growth(victim)
                    counts[victim.request.caller] -= len(victim.traces)
                    running.remove(victim)
                    preempt(victim)
                    sequence.release(self._pool)
                    continue
            if count == 0:
                sequence.release(self._pool)
                return
            running.append(self._take(sequence, count))
            counts[caller] += count
            growth += self._growth(running[-1])

    def _take(self, sequence: Sequence, count: int) -> Sequence:
        """The first traces of the sequence at the head of its queue, with its pages."""
        if count < len(sequence.traces):
            started = sequence.copy_for(sequence.traces[:count])
            self._pool.hold(started.pages)
            sequence.release(self._pool)
            del sequence.traces[:count]
            return started
        queue = self._queues[sequence.request.caller]
        if len(queue) == 1:
            del self._queues[sequence.request.caller]
        return queue.popleft()  # Itself and no copy, since a step in flight may still owe it a token.

    def _growth(self, sequence: Sequence) -> int:
        shared, own = self._expected_pages(sequence)
        return shared + own * len(sequence.traces) - len(sequence.pages)

    def _expected_pages(self, sequence: Sequence) -> tuple[int, int]:
        """The full pages that its traces share, and how many more each is expected to need."""
        request = sequence.request
        usual = request.max_tokens * (self._usual_share if request.stop_ids else 1)
        generated = min(request.max_tokens, int(max(usual, 1.25 * sequence.generated)))
        shared = len(sequence.tokens) // self._pool.page_size
        return shared, max(self._pool.pages_for(len(request.prompt) + generated) - shared, 1)


def _youngest_of_the_largest(running: list[Sequence], counts: Counter[Hashable]) -> Sequence | None:
    return max(reversed(running), key=lambda sequence: counts[sequence.request.caller], default=None)
