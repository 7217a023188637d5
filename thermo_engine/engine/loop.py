"""The thread that steps the engine. Callers talk to it through queues only.

So any number of threads share one batch, and an interrupt or a slow vote in a caller never reaches a step.
"""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NamedTuple

from thermo_engine.engine.planner import plan_step
from thermo_engine.engine.reply import Reply
from thermo_engine.engine.request import FinishReason, LiveTrace
from thermo_engine.engine.runner import Runner
from thermo_engine.engine.scheduler import Scheduler
from thermo_engine.errors import ThermoError


class Update(NamedTuple):
    """What one step did to one trace. A trace's last update has its finish reason."""

    trace: LiveTrace
    text: str
    finish_reason: FinishReason | None
    token: int | None = None
    logprob: float = 0.0
    decoding_entropy: float = 0.0
    attention_entropy: float = 0.0


Inbox = SimpleQueue[list[Update] | BaseException]  # An exception ends all the traces that report there.


@dataclass(frozen=True)
class _Listener:
    inbox: Inbox
    reply: Reply | None


class Loop:
    def __init__(self, runner: Runner) -> None:
        self.most_traces, self.busy_traces = runner.backend.most_traces, runner.backend.busy_traces
        self.runner = runner
        self.scheduler = Scheduler(runner.pool, runner.backend.step_tokens, self.most_traces)
        self._listeners: dict[LiveTrace, _Listener] = {}
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._closed = False
        self._closing = threading.RLock()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="thermo-engine", daemon=True)
        self._thread.start()

    def submit(self, traces: dict[LiveTrace, Reply | None], inbox: Inbox) -> None:
        """They are all of one request. The caller leaves each alone until its last update."""

        def add() -> None:
            self._listeners.update((trace, _Listener(inbox, reply)) for trace, reply in traces.items())
            self.scheduler.add(list(traces))

        if os.getpid() != self._process:
            raise ThermoError("an engine does not survive fork; create one in the child process")
        with self._closing:
            if self._closed:
                raise ThermoError("the engine is closed")
            self._commands.put(add)

    def cancel(self, traces: Iterable[LiveTrace]) -> None:
        if doomed := list(traces):
            self._commands.put(lambda: self._cancel(doomed))

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._closing:
            self._closed = True
            self._commands.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while True:
            try:
                if self._listeners and self._commands.empty():
                    self._step()
                elif command := self._commands.get():
                    command()
                else:
                    break
            except Exception as error:
                self._fail(error)
        self._fail(ThermoError("the engine was closed while it was generating"))
        del self.runner

    def _step(self) -> None:
        batch = self.scheduler.schedule()
        planned = plan_step(batch)
        outcome = self.runner.run(planned.plan)
        updates = []
        for trace, (token, *measures) in zip(planned.sampling, outcome.drawn, strict=True):
            trace.append(int(token))
            text = self._text(trace)
            updates.append(Update(trace, text, trace.finish_reason, int(token) if token >= 0 else None, *measures))
        for rows, target in planned.logits:
            target[:] = outcome.logits[rows].cpu().numpy()
        for sequence, end in batch.chunks:
            if sequence.request.logits is not None and end == len(sequence.tokens):
                sequence.traces[0].finish_reason = "length"
                updates.append(Update(sequence.traces[0], "", "length"))
        self.scheduler.advance(batch)
        self._report(updates)

    def _cancel(self, traces: list[LiveTrace]) -> None:
        updates = []
        for trace in traces:
            if trace in self._listeners and not trace.finish_reason:
                trace.finish_reason = "cancelled"
                updates.append(Update(trace, self._text(trace), "cancelled"))
        self.scheduler.drop_finished()
        self._report(updates)

    def _text(self, trace: LiveTrace) -> str:
        reply = self._listeners[trace].reply
        return reply.catch_up() if reply else ""

    def _report(self, updates: list[Update]) -> None:
        mail: dict[Inbox, list[Update]] = {}
        for update in updates:
            mail.setdefault(self._listeners[update.trace].inbox, []).append(update)
            if update.finish_reason:
                del self._listeners[update.trace]
        for inbox, letters in mail.items():
            inbox.put(letters)

    def _fail(self, error: BaseException) -> None:
        """Ends everything in flight. Only finished steps reach the prefix cache, so the engine can go on."""
        for trace in self._listeners:
            trace.finish_reason = "error"
        self.scheduler.drop_finished()
        for inbox in {listener.inbox for listener in self._listeners.values()}:
            inbox.put(error)
        self._listeners.clear()
