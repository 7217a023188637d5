"""The real scheduler and the real early-stop launching, with recorded lengths and answers in place of a model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from thermo_engine.api.job import Job, make_jobs
from thermo_engine.api.options import Options
from thermo_engine.api.progress import Progress
from thermo_engine.api.results import Result
from thermo_engine.api.stream import Stream
from thermo_engine.checkpoint import Checkpoint
from thermo_engine.engine.loop import Inbox, Loop, Update
from thermo_engine.engine.pages import PagePool
from thermo_engine.engine.request import LiveTrace, Request
from thermo_engine.engine.scheduler import Scheduler
from thermo_engine.voting import Equivalence

Recording = Sequence[tuple[int, str | None]]  # Each trace's length and answer, in the order of `Result.traces`.


@dataclass(frozen=True)
class Device:
    """Sizes are in tokens, and a page holds one."""

    cache_tokens: int
    weight_tokens: int  # How many tokens' keys and values take as many bytes as the weights.
    step_tokens: int
    most_traces: int
    busy_traces: int


@dataclass
class Tally:
    steps: int = 0
    generated: int = 0
    recomputed: int = 0
    held: int = 0  # The tokens in the cache, summed over the steps. Each step reads them, and the weights, once.


class SimulatedLoop:
    """Stands in for `Loop`. It has no thread: it steps while its one caller waits for mail, so a run is repeatable."""

    def __init__(self, device: Device, checkpoint: Checkpoint, equivalence: Equivalence) -> None:
        self.most_traces, self.busy_traces = device.most_traces, device.busy_traces
        self.busy_tokens = device.weight_tokens
        self.scheduler = Scheduler(PagePool(device.cache_tokens, 1), device.step_tokens, device.most_traces)
        self.tally = Tally()
        self._checkpoint, self._equivalence = checkpoint, equivalence
        self._scripts: dict[Request, tuple[Progress, Recording]] = {}
        self._fates: dict[LiveTrace, tuple[int, int, str | None]] = {}
        self._mail: list[Update] = []

    def generate(self, recordings: Sequence[Recording], prompt_tokens: int, **options: Any) -> list[Result]:
        """Like `Engine.generate_many`, with a new prompt for each recording."""
        prompts = {str(at): [len(self._scripts) + at] * prompt_tokens for at in range(len(recordings))}

        def begin(job: Job) -> Progress:
            progress = Progress(job, self._checkpoint, self.scheduler.pool.capacity, self._equivalence)
            self._scripts[progress.request] = progress, recordings[int(job.id)]
            self.tally.recomputed -= prompt_tokens - 1  # The first prefill is no recomputation.
            return progress

        stream = Stream(cast(Loop, self), make_jobs(self._checkpoint, prompts, Options(**options)), begin, {})
        stream._feeder.inbox = _SteppingInbox(self._next_mail)
        return [event for event in stream if isinstance(event, Result)]

    def submit(self, traces: Iterable[LiveTrace], inbox: Inbox) -> None:
        for trace in traces:
            progress, recording = self._scripts[trace.request]
            index = progress.running[trace].index
            self._fates[trace] = index, *recording[index]
        self.scheduler.add(list(traces))

    def cancel(self, traces: Iterable[LiveTrace]) -> None:
        for trace in traces:
            if self._fates.pop(trace, None):
                trace.finish_reason = "cancelled"
                self._mail.append(Update(trace, "", "cancelled", None))
        self.scheduler.drop_finished()

    def _next_mail(self) -> list[Update]:
        while not self._mail:
            self._step()
        mail, self._mail = self._mail, []
        return mail

    def _step(self) -> None:
        batch, tally = self.scheduler.schedule(), self.tally
        tally.steps += 1
        tally.held += self.scheduler.pool.in_use
        for sequence, end in batch.chunks:
            sampling = sequence.traces if end == len(sequence.tokens) else []
            tally.recomputed += end - sequence.computed - bool(sampling)
            tally.generated += len(sampling)
            for trace in sampling:
                index, length, answer = self._fates[trace]
                trace.tokens.append(index)  # No two traces have the same tokens, so they share only the prompt.
                if len(trace.tokens) >= min(length, trace.request.max_tokens):
                    trace.finish_reason = "stop" if len(trace.tokens) == length else "length"
                    text = f"\\boxed{{{answer}}}" if answer and trace.finish_reason == "stop" else ""
                    self._mail.append(Update(trace, text, trace.finish_reason, None))
                    del self._fates[trace]
        self.scheduler.advance(batch)


class _SteppingInbox(Inbox):
    def __init__(self, next_mail: Callable[[], list[Update]]) -> None:
        self._next_mail = next_mail

    def get(self, block: bool = True, timeout: float | None = None) -> list[Update]:
        return self._next_mail()
