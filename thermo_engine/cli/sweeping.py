"""Runs `generate`'s jobs: results go out as they come, and Ctrl-C ends the traces but keeps what there is."""

import contextlib
import errno
import json
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import typer

from thermo_engine.api.job import Job
from thermo_engine.api.results import Piece, Result
from thermo_engine.cli.display import print_result
from thermo_engine.cli.live import LiveProgress
from thermo_engine.cli.terminal import print_json, warn
from thermo_engine.errors import ThermoError
from thermo_engine.outputs import has_content

if TYPE_CHECKING:
    from thermo_engine.api.engine import EngineClient
    from thermo_engine.workers.pool import WorkerPool


def run_jobs(
    engine: "EngineClient | WorkerPool",
    jobs: list[Job],
    *,
    output: Path | None,
    overwrite: bool,
    as_json: bool,
    titled: bool,
) -> None:
    endings: Counter[str] = Counter()
    limits: set[str] = set()  # What cut traces off, and the way out.
    shown, file, by_id = 0, None, {job.id: job for job in jobs}
    with engine.run(jobs) as stream, contextlib.ExitStack() as stack:
        interrupted = stack.enter_context(_on_interrupt(stream.cancel))
        live = stack.enter_context(LiveProgress(jobs))
        for event in stream:
            if isinstance(event, Piece):
                live.add(event)
                continue
            if output:
                file = _write(output, overwrite, file, event, stack)
            with live.paused(event):
                if as_json:
                    print_json(event.to_dict())
                else:
                    print_result(event, titled=titled)
            endings.update(trace.finish_reason for trace in event.traces)
            if any(trace.finish_reason == "length" for trace in event.traces):
                limits.add(_limit(by_id[event.id], event))
            shown += 1
    if not as_json:
        live.print_summary()

    if limits and not jobs[0].options.ignore_eos:
        warn(f"{endings['length']} of {endings.total()} traces hit the length limit: {'; '.join(sorted(limits))}")
    if endings and endings["error"] == endings.total():
        raise ThermoError("the model's logits were not finite in any trace; check the weights, or try a τ nearer 1")
    if endings["error"]:
        warn(f"{endings['error']} of {endings.total()} traces ended because the model's logits were not finite")
    if interrupted.is_set():
        warn(
            "interrupted"
            + (f"; {len(jobs) - shown} of {len(jobs)} prompts have no result" if shown < len(jobs) else "")
        )
        raise typer.Exit(130)


def _limit(job: Job, result: Result) -> str:
    if result.settings["max_tokens"] < job.max_tokens:
        return "the KV cache holds no more; raise --kv-cache"
    return "the model's context is full" if job.fills_context else f"raise --max-tokens from {job.max_tokens}"


def _write(path: Path, overwrite: bool, file: TextIO | None, result: Result, stack: contextlib.ExitStack) -> TextIO:
    """The file is opened for the first result, so that a run that fails before then destroys nothing."""
    try:
        if file is None and not overwrite and has_content(path):
            raise FileExistsError(errno.EEXIST, "another program has written it since this run began")
        file = file or stack.enter_context(path.open("w", encoding="ascii"))
        print(json.dumps(result.to_dict()), file=file, flush=True)
    except OSError as error:
        print_json(result.to_dict())
        with contextlib.suppress(OSError):
            stack.close()
        raise ThermoError(f"--output {path}: {error.strerror}; the last result went to standard output") from error
    return file


@contextlib.contextmanager
def _on_interrupt(cancel: Callable[[], None]) -> Iterator[threading.Event]:
    """The first Ctrl-C calls `cancel`. A second one interrupts as usual."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, before)
        interrupted.set()
        cancel()

    before = signal.signal(signal.SIGINT, handle)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)
