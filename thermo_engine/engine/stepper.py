"""One step after another: schedule, launch, collect.

On a device that computes while the host goes on, each step is launched before the last one's tokens are collected, and
takes them straight from the device. A trace that turns out to have ended has then cost one row too many.
"""

from collections.abc import Callable
from typing import Any, Protocol

from thermo_engine.engine.planner import Planned, plan_step
from thermo_engine.engine.request import Drawn, LiveTrace
from thermo_engine.engine.scheduler import Batch, Scheduler
from thermo_engine.engine.sequence import UNKNOWN
from thermo_engine.kernels.plan import Plan


class Launched(Protocol):
    @property
    def logits(self) -> Any:
        """[outputs, vocab], until the next launch."""

    @property
    def entropy(self) -> Any:
        """[outputs, layers, heads], or None."""

    def drawn(self) -> list[Drawn]:
        """Waits for the device."""


class Stepper:
    def __init__(
        self,
        scheduler: Scheduler,
        launch: Callable[[Plan], Launched],
        report: Callable[[LiveTrace, Drawn | None], None],
        overlap: bool,
    ) -> None:
        """`report` is told of each trace that has grown or ended, and may end it."""
        self._scheduler, self._launch, self._report, self._overlap = scheduler, launch, report, overlap
        self._in_flight: tuple[Batch, Planned, Launched] | None = None

    def step(self) -> None:
        preemptions = self._scheduler.preemptions
        batch, before = self._scheduler.schedule(), self._in_flight
        self._in_flight = None
        if batch.chunks:
            planned = plan_step(batch, before[1] if before else None)
            self._in_flight = batch, planned, self._launch(planned.plan)
        ended = self._collect(*before) if before else False
        if self._in_flight and not (self._overlap and self._in_flight[1].predictable):
            current, self._in_flight = self._in_flight, None
            self._collect(*current)
        self._scheduler.advance(batch)
        if ended:  # They were running a step ago, so they wait only if they have just been preempted.
            self._scheduler.drop_finished(waiting_too=self._scheduler.preemptions > preemptions)

    def _collect(self, batch: Batch, planned: Planned, launched: Launched) -> bool:
        """Returns whether any trace ended."""
        ended = False
        for trace, drawn in zip(planned.sampling, launched.drawn(), strict=True):
            if not trace.finish_reason:
                trace.append(drawn.token)
                self._report(trace, drawn)
                ended |= bool(trace.finish_reason)
        for sequence, _ in batch.chunks:
            if sequence.tokens[-1] == UNKNOWN and len(sequence.traces[0].tokens) == sequence.generated:
                sequence.tokens[-1] = sequence.traces[0].tokens[-1]
        for sequence, begin, rows in planned.readings:
            assert sequence.request.reader
            entropy = None if launched.entropy is None else launched.entropy[rows]
            sequence.request.reader(begin, launched.logits[rows], entropy)
            if begin + rows.stop - rows.start == len(sequence.tokens):
                sequence.traces[0].finish_reason = "length"
                self._report(sequence.traces[0], None)
        return ended
