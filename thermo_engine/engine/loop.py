"""The thread that steps the engine. Callers talk to it through queues only.

So any number of threads share one batch, and an interrupt or a slow vote in a caller never reaches a step.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple

import torch

from thermo_engine.engine.reply import Reply
from thermo_engine.engine.request import Drawn, FinishReason, LiveTrace
from thermo_engine.engine.runner import Runner
from thermo_engine.engine.scheduler import Scheduler
from thermo_engine.engine.stepper import Stepper
from thermo_engine.errors import ThermoError


class Update(NamedTuple):
    """What one step did to one trace. A trace's last update has its finish reason."""

    trace: LiveTrace
    text: str
    finish_reason: FinishReason | None
    drawn: Drawn | None


class Load(NamedTuple):
    running_traces: int
    waiting_traces: int
    pages_in_use: int
    pages: int
    preemptions: int


class Inbox(SimpleQueue[list[Update] | BaseException]):
    """Where a caller's updates go. An exception ends all the traces that report there."""

    interval = 0.0  # The least seconds between two deliveries, unless a trace ends. Waking a caller slows the loop.
    due = 0.0
    every_token = True  # If not, a trace whose tokens are not measured has one update, with all its text.


@dataclass(frozen=True)
class _Listener:
    inbox: Inbox
    reply: Reply | None
    unsent: list[str] = field(default_factory=list)


class Loop:
    def __init__(self, runner: Runner) -> None:
        self.most_traces, self.busy_traces = runner.backend.most_traces, runner.backend.busy_traces
        self.busy_tokens = runner.decoder.config.weight_tokens
        self.runner = runner
        self.scheduler = Scheduler(runner.pool, runner.backend.step_tokens, self.most_traces)
        self._stepper = Stepper(self.scheduler, runner.launch, self._report, runner.backend.overlaps)
        self._outbox: dict[Inbox, list[Update]] = {}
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

    def load(self) -> Load:
        """A glance from another thread: the numbers may be of different moments."""
        scheduler, running = self.scheduler, sum(len(sequence.traces) for sequence in self.scheduler.running[:])
        waiting = max(len(self._listeners) - running, 0)
        return Load(running, waiting, scheduler.pool.in_use, scheduler.pool.capacity, scheduler.preemptions)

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
                    self._stepper.step()
                elif command := self._commands.get():
                    command()
                else:
                    break
            except Exception as error:
                self._fail(error)
            self._send()
        self._fail(ThermoError("the engine was closed while it was generating"))
        del self.runner, self._stepper
        torch.cuda.empty_cache()  # Gives the memory back to other programs. It does nothing where CUDA is not in use.

    def _cancel(self, traces: list[LiveTrace]) -> None:
        for trace in traces:
            if trace in self._listeners:
                trace.finish_reason = "cancelled"
                self._report(trace, None)
        self.scheduler.drop_finished()

    def _report(self, trace: LiveTrace, drawn: Drawn | None) -> None:
        listener = self._listeners[trace]
        listener.unsent.append(listener.reply.catch_up() if listener.reply else "")
        if not (trace.finish_reason or listener.inbox.every_token or trace.request.sampling.measure):
            return
        text = "".join(listener.unsent)
        listener.unsent.clear()
        update = Update(trace, text, trace.finish_reason, drawn if drawn and drawn.token >= 0 else None)
        self._outbox.setdefault(listener.inbox, []).append(update)
        if trace.finish_reason:
            listener.inbox.due = 0
            del self._listeners[trace]

    def _send(self) -> None:
        now = time.monotonic()
        for inbox in [inbox for inbox in self._outbox if inbox.due <= now]:
            inbox.due = now + inbox.interval
            inbox.put(self._outbox.pop(inbox))

    def _fail(self, error: BaseException) -> None:
        """Ends everything in flight. Only steps that were launched reach the prefix cache, so the engine can go on."""
        for trace in self._listeners:
            trace.finish_reason = "error"
        self.scheduler.drop_finished()
        inboxes = {listener.inbox for listener in self._listeners.values()}
        for inbox in inboxes:
            inbox.due = 0
        self._send()
        for inbox in inboxes:
            inbox.put(error)
        self._listeners.clear()
