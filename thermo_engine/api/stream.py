"""Runs jobs on the engine's loop, keeps its batch full, and yields what comes back. Votes run here, off the loop."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import chain
from typing import Any, Self

from thermo_engine.api.job import Job
from thermo_engine.api.progress import Progress
from thermo_engine.api.results import Piece, Result
from thermo_engine.engine.loop import Inbox, Loop
from thermo_engine.engine.request import Request

LEAST_BUSY = 12  # With fewer traces at once, a close vote waits for one round of them after another.


class Stream:
    """An iterator over each `Piece` as it is made, and each prompt's `Result` in the order of the prompts.

    Leaving its `with` block, closing it or dropping it stops its traces.
    """

    def __init__(self, loop: Loop, jobs: Iterable[Job], begin: Callable[[Job], Progress], settings: dict[str, Any]):
        self._feeder = _Feeder(loop, deque(jobs), begin, settings)
        self._batches = self._feeder.run()  # Internal: the events as they were delivered together.
        self._events = chain.from_iterable(self._batches)

    def cancel(self) -> None:
        """Ends the traces, and lets the iteration go on to results with what there is. Safe in a signal handler."""
        self._feeder.cancelled = True
        self._feeder.inbox.put([])

    def close(self) -> None:
        self._batches.close()
        self._events = chain()

    def _pace(self, seconds: float) -> None:
        """Internal: after the first, deliveries come at most this often, or when a trace ends."""
        self._feeder.inbox.interval = seconds

    def _results(self) -> list[Result]:
        """Internal: runs to the end. Making a piece of every token would take longer than a GPU's step."""
        self._feeder.inbox.every_token = False
        return [event for event in self if isinstance(event, Result)]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece | Result:
        return next(self._events)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Feeder:
    def __init__(self, loop: Loop, jobs: deque[Job], begin: Callable[[Job], Progress], settings: dict[str, Any]):
        self.cancelled = False
        self.inbox = Inbox()
        self._loop, self._jobs, self._begin, self._settings = loop, jobs, begin, settings
        self._open: dict[Request, Progress] = {}
        self._unreported: deque[Progress] = deque()

    def run(self) -> Generator[Sequence[Piece | Result], None, None]:
        try:
            self._steer(())
            while self._unreported:
                mail = self.inbox.get()
                if isinstance(mail, BaseException):
                    raise mail
                pieces = [self._open[update.trace.request].receive(update) for update in mail]
                changed = {self._open[update.trace.request]: None for update in mail if update.finish_reason}
                if changed or not mail:
                    self._steer(changed)
                yield pieces
                while self._unreported and self._unreported[0].done:
                    yield [self._unreported.popleft().result(self._settings)]
        finally:
            self._loop.cancel(trace for progress in self._open.values() for trace in progress.running)

    def _steer(self, changed: Iterable[Progress]) -> None:
        """Cancels what cannot matter, and launches what is needed, then new prompts, then what may be needed."""
        if self.cancelled:
            self._jobs.clear()
            for progress in self._open.values():
                progress.give_up()
            self._loop.cancel(trace for progress in self._open.values() for trace in progress.running)
        else:
            for progress in changed:
                self._loop.cancel(progress.needless())
                self._launch(progress)
        self._open = {request: progress for request, progress in self._open.items() if not progress.done}

        running = sum(len(progress.running) for progress in self._open.values())
        while self._jobs and running < self._loop.most_traces:
            progress = self._begin(self._jobs.popleft())
            progress.request.caller = self.inbox
            self._open[progress.request] = progress
            self._unreported.append(progress)
            running += self._launch(progress, spare=0 if self._jobs else self._busy(progress) - running)
        for progress in self._open.values():
            if running < self._busy(progress):
                running += self._launch(progress, spare=self._busy(progress) - running)

    def _busy(self, progress: Progress) -> int:
        """How many traces like its own keep the device busy. Up to here, one that may not be needed costs little.

        A step reads the weights once, and all of each trace, which on average is half grown. So long traces are never
        free to add, however idle the arithmetic units are.
        """
        return min(self._loop.busy_traces, max(2 * self._loop.busy_tokens // progress.longest, LEAST_BUSY))

    def _launch(self, progress: Progress, spare: int = 0) -> int:
        if traces := progress.launch(spare):
            self._loop.submit(traces, self.inbox)
        return len(traces)
