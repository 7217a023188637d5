"""Runs `generate`'s jobs: results go to the file as they end, and an interrupt keeps what there is."""

import contextlib
import sys
from collections import Counter, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer

from thermo_engine.api.job import Job
from thermo_engine.api.results import Piece, Result
from thermo_engine.cli.display import LiveProgress, print_result
from thermo_engine.cli.result_file import ResultFile, StoredResults
from thermo_engine.cli.terminal import discard, note, on_interrupt, print_json, print_warning
from thermo_engine.errors import ThermoError

if TYPE_CHECKING:
    from thermo_engine.api.engine import EngineClient
    from thermo_engine.workers.pool import WorkerPool


def run_jobs(
    engine: "EngineClient | WorkerPool",
    jobs: list[Job],
    *,
    output: ResultFile | None,
    resume: bool,
    as_json: bool,
    titled: bool,
) -> None:
    if output and resume:
        stored = StoredResults(jobs, engine.settings, engine.capacity.tokens)
        with contextlib.closing(stored), _explained(output):
            output.resume(stored.is_finished)
        note(f"{sum(job.id in output for job in jobs):,} of {len(jobs):,} prompts are in {output.path} already")
    missing = {job.id: job for job in jobs if not (output and job.id in output)}
    live = LiveProgress(list(missing.values()))
    printer = _Printer(jobs, output, live, as_json=as_json, titled=titled)
    endings: Counter[str] = Counter()
    limits: set[str] = set()  # What cut traces off, and the way out.
    was_interrupted = False
    if missing:
        ordered = output is None or output.is_stream
        with (
            engine.run([*missing.values()], ordered=ordered) as stream,
            on_interrupt(stream.cancel) as interrupted,
            live,
        ):
            for event in stream:
                if isinstance(event, Piece):
                    live.add(event)
                    continue
                job = missing.pop(event.id)
                printer.waiting[event.id] = event
                if output:
                    _store(output, event)
                printer.print_ready()
                endings.update(trace.finish_reason for trace in event.traces)
                if not job.options.ignore_eos and any(trace.finish_reason == "length" for trace in event.traces):
                    limits.add(_limit(job, event))
            printer.print_ready(skip_missing=True)
        was_interrupted = interrupted.is_set()
    printer.print_ready()
    if output:
        with _explained(output):
            output.finish()
    if not as_json:
        live.print_summary()

    if limits:
        print_warning(
            f"{endings['length']} of {endings.total()} traces hit the length limit: {'; '.join(sorted(limits))}"
        )
    if endings and endings["error"] == endings.total():
        raise ThermoError("the model's logits were not finite in any trace; check the weights, or try a τ nearer 1")
    if endings["error"]:
        print_warning(
            f"{endings['error']} of {endings.total()} traces ended because the model's logits were not finite"
        )
    if was_interrupted:
        lacking = f"; {len(missing)} of {len(jobs)} prompts have no result" if missing else ""
        print_warning(
            f"interrupted{lacking}{'; --resume completes the file' if output and not output.is_stream else ''}"
        )
        raise typer.Exit(130)


class _Printer:
    """Prints results in input order, whichever ends first. Of those that were resumed, it prints only the JSON."""

    def __init__(
        self, jobs: list[Job], output: ResultFile | None, live: LiveProgress, *, as_json: bool, titled: bool
    ) -> None:
        self.waiting: dict[str, Result] = {}
        self._ids = deque(job.id for job in jobs)
        self._output, self._live, self._as_json, self._titled = output, live, as_json, titled

    def print_ready(self, *, skip_missing: bool = False) -> None:
        while self._ids:
            if result := self.waiting.pop(self._ids[0], None):
                with self._live.paused(result), self._outliving_stdout():
                    print_json(result.to_dict()) if self._as_json else print_result(result, titled=self._titled)
            elif self._output and self._ids[0] in self._output:
                if self._as_json:
                    with self._live.paused(), self._outliving_stdout():
                        print_json(self._output.read(self._ids[0]))
            elif not skip_missing:
                return
            self._ids.popleft()

    @contextlib.contextmanager
    def _outliving_stdout(self) -> Iterator[None]:
        """With a file to write, a reader that has gone is no reason to stop."""
        try:
            yield
            sys.stdout.flush()
        except OSError as error:
            if self._output is None:
                raise
            discard(sys.stdout)
            print_warning(f"standard output: {error.strerror}; the results still go to {self._output.path}")


def _limit(job: Job, result: Result) -> str:
    if result.settings["max_tokens"] < job.max_tokens:
        return "the KV cache holds no more; raise --kv-cache"
    return "the model's context is full" if job.fills_context else f"raise --max-tokens from {job.max_tokens}"


def _store(output: ResultFile, result: Result) -> None:
    try:
        output.append(result.to_dict())
    except OSError as error:
        print_json(result.to_dict())
        raise ThermoError(
            f"--output {output.path}: {error.strerror}; the last result went to standard output"
        ) from error


@contextlib.contextmanager
def _explained(output: ResultFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ThermoError(
            f"--output {output.path}: {error.strerror}. Its results are safe; mend that, and add --resume"
        ) from error
