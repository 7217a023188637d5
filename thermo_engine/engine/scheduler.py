"""Decides what each step computes. No tensors.

One rule covers prefill, chunked prefill, decode and recomputation: a running sequence's computed tokens catch up with
its known tokens. When pages run out, the youngest sequence gives up its own and waits.
"""

from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from thermo_engine.engine.admission import Admission
from thermo_engine.engine.pages import PagePool
from thermo_engine.engine.request import LiveTrace
from thermo_engine.engine.sequence import UNKNOWN, Sequence

_MOST_LOGITS = 256  # Positions of one request in a step, when every one has a whole row of logits.


@dataclass
class Batch:
    chunks: list[tuple[Sequence, int]] = field(default_factory=list)  # Each computes up to the position given.
    copies: list[tuple[int, int]] = field(default_factory=list)
    attention_top: int = 0


class Scheduler:
    """A request's prompt and `max_tokens` must fit the pool when it runs alone, so the oldest can always go on."""

    def __init__(self, pool: PagePool, step_tokens: int, most_traces: int) -> None:
        self.pool = pool
        self.waiting = Admission(pool, most_traces)
        self.running: list[Sequence] = []  # Oldest first.
        self.preemptions = 0
        self._step_tokens = step_tokens

    def add(self, traces: list[LiveTrace]) -> None:
        """They are all of one request."""
        request = traces[0].request
        for group in _grouped(traces, lambda trace: trace.tau.key if request.start == 0 else None):
            self.waiting.add(Sequence(request, group, array("i", request.prompt)))

    def schedule(self) -> Batch:
        self.waiting.admit(self.running, self._preempt)
        batch, budget = Batch(), self._step_tokens
        claimed: set[bytes] = set()  # Pages that an older sequence is about to compute.
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if len(sequence.tokens) - sequence.computed > 1:
                sequence.reuse_cached_pages(self.pool)
            end = sequence.end
            if sequence.computed == end:
                self.running[index : index + 1] = self._fork(sequence, lambda trace: trace.tau.key)
                continue
            index += 1
            if sequence.generated == sequence.request.max_tokens:
                continue  # Its last token is on its way from the device.
            top = sequence.request.sampling.attention_top
            if top and batch.attention_top not in (0, top):
                continue  # A step measures attention entropy over one K.
            if end - sequence.computed > 1:
                keys = sequence.keys_ahead(self.pool.page_size)
                if not budget or (keys and keys[0] in claimed):
                    continue
                claimed.update(keys)
                end = min(end, sequence.computed + min(budget, _MOST_LOGITS if sequence.request.reader else budget))
                budget -= end - sequence.computed
            if self._make_room(sequence, end, batch):
                batch.chunks.append((sequence, end))
                batch.attention_top = top or batch.attention_top
        batch.chunks.sort(key=lambda chunk: chunk[0].request.serial)
        return batch

    def advance(self, batch: Batch) -> None:
        """Each trace that sampled has been given its token. One that is alone in its sequence may get it later."""
        forks: dict[Sequence, list[Sequence]] = {}
        for sequence, end in batch.chunks:
            request, begin, generated = sequence.request, sequence.computed, sequence.generated
            sequence.computed = end
            if begin < len(request.prompt):
                request.prefill_tokens += min(end, len(request.prompt)) - begin
                sequence.offer_pages(self.pool, begin, min(end, len(request.prompt)))
            if end == len(sequence.tokens):
                forks[sequence] = self._fork(sequence, lambda trace: tuple(trace.tokens[-1:]))
                for fork in forks[sequence]:
                    fork.tokens.extend(fork.traces[0].tokens[generated:] or [UNKNOWN])
        self.running = [fork for sequence in self.running for fork in forks.get(sequence, [sequence])]

    def drop_finished(self, *, waiting_too: bool = True) -> None:
        """Call it between steps, after traces have ended. Those that wait can be very many."""
        self.running = [kept for sequence in self.running for kept in self._fork(sequence, lambda _: None)]
        if waiting_too:
            self.waiting.keep(lambda sequence: self._fork(sequence, lambda _: None))

    def _fork(self, sequence: Sequence, by: Callable[[LiveTrace], Hashable]) -> list[Sequence]:
        """One sequence for each group of unfinished traces, all on the same pages."""
        if len(sequence.traces) == 1 and not sequence.traces[0].finish_reason:
            return [sequence]
        for trace in sequence.traces:
            self.waiting.learn(trace)
        groups = _grouped([trace for trace in sequence.traces if not trace.finish_reason], by)
        if not groups:
            sequence.release(self.pool)
            return []
        sequence.traces = groups[0]
        for _ in groups[1:]:
            self.pool.hold(sequence.pages)
        return [sequence, *(sequence.copy_for(group) for group in groups[1:])]

    def _make_room(self, sequence: Sequence, end: int, batch: Batch) -> bool:
        """Gives it pages of its own to write up to `end`, at the cost of younger sequences if need be."""
        pool, pages = self.pool, sequence.pages
        while True:
            must_copy = sequence.computed % pool.page_size > 0 and pool.holders(pages[-1]) > 1
            new = pool.pages_for(end) - len(pages)
            if new + must_copy == 0:
                return True
            if new + must_copy <= pool.available:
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
        sequence.offer_pages(self.pool, 0, sequence.computed)  # Some may still be there when it resumes.
        sequence.release(self.pool)
        self.waiting.add(sequence, first=True)
        self.preemptions += 1


def _grouped(traces: list[LiveTrace], by: Callable[[LiveTrace], Hashable]) -> list[list[LiveTrace]]:
    groups: dict[Hashable, list[LiveTrace]] = {}
    for trace in traces:
        groups.setdefault(by(trace), []).append(trace)
    return list(groups.values())
