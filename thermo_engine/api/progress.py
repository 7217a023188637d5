"""The progress bar of every command and call. Where nothing can be redrawn, as in a log, it is a line a minute."""

import shutil
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any, Self

from thermo_engine.api.job import Job
from thermo_engine.api.results import Piece, Result
from thermo_engine.errors import counted

_BAR_SECONDS, _LOG_SECONDS = 0.1, 60.0


class Progress:
    """Shows one stage of work at a time on standard error, or nothing if it is not `shown`."""

    def __init__(self, shown: bool = True) -> None:
        self._is_shown = shown
        self._redraws = shown and ("ipykernel" in sys.modules or sys.stderr.isatty())
        self._bar: Any = None
        self._begin("", 0)

    def _begin(self, stage: str, total: int) -> None:
        self._stage, self._total = stage, total
        self._done = self.tokens = self._ended_tokens = 0
        self._given: dict[tuple[str, int], int] = {}
        self._running = Counter[tuple[str, int]]()  # Each one's tokens so far.
        self._ended = Counter[str]()  # By prompt.
        self._began = time.monotonic()
        self._due = self._began + (0 if self._redraws else _LOG_SECONDS)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def show(self, stage: str, done: int, total: int = 0) -> None:
        """Says how far a stage is. A total of 0 is not known."""
        if stage != self._stage:
            self.close()
            self._begin(stage, total)
        self._done, self._total = done, total
        self._draw()

    def expect(self, jobs: list[Job]) -> None:
        """Begins a stage that makes these jobs' traces, whose pieces and results then go to `add`."""
        self.close()
        self._begin("", sum(len(variant.samples) for job in jobs for variant in job.variants))
        begun = ((job.id, index, reply) for job in jobs for index, reply in job.replies_so_far.items())
        self._given = {(id, index): len(reply.tokens) - reply.kept for id, index, reply in begun}
        self._draw()

    def add(self, event: Piece | Result) -> None:
        if isinstance(event, Result):  # Early stop may have left some of its traces unlaunched.
            self._done += len(event.traces) - self._ended.pop(event.id, 0)
            return
        trace = event.id, event.index
        if self._given.get(trace):  # The tokens that a reply was given to begin with are not made here.
            self._given[trace] -= 1
        elif event.token_id is not None:
            self.tokens, self._running[trace] = self.tokens + 1, self._running[trace] + 1
        if event.trace:
            self._done, self._ended[event.id] = self._done + 1, self._ended[event.id] + 1
            self._ended_tokens += self._running.pop(trace, 0)
        self._draw()

    def close(self) -> None:
        """Ends the stage. Of one that made traces, a last line stays."""
        if self._bar is not None or (self._is_shown and self._done and not self._stage):
            self._write(self.status(is_last=True))
        if self._bar is not None:
            self._bar.close()
        self._bar, self._done = None, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _draw(self) -> None:
        if self._is_shown and (now := time.monotonic()) >= self._due:
            self._due = now + (_BAR_SECONDS if self._redraws else _LOG_SECONDS)
            self._write(self.status())

    def _write(self, status: str) -> None:
        if not self._redraws:
            with suppress(OSError):  # Nobody reads the progress any more, but the results may still be wanted.
                print(status, file=sys.stderr, flush=True)
            return
        if self._bar is None:
            from tqdm.auto import tqdm  # In a notebook, this loads its widgets.

            layout = "{desc} |{bar}|" if self._total else "{desc}"
            size = {"ncols": shutil.get_terminal_size().columns - 1, "nrows": 24} if sys.stderr.isatty() else {}
            self._bar = tqdm(total=self._total or None, bar_format=layout, leave=not self._stage, **size)
        self._bar.n = self._done
        self._bar.set_description_str(status)

    def status(self, is_last: bool = False) -> str:
        done, total, seconds = self._done, self._total, self.seconds
        if self._stage:
            left = f", about {_duration(seconds * (total - done) / done)} left" if 0 < done < total else ""
            return f"{self._stage}: {done:,}{f'/{total:,}' if total else ''}{left}"
        status = f"{done:,}/{total:,} traces"
        if is_last:
            return f"{status}, {counted(self.tokens, 'token')}, in {_duration(seconds)}"
        rate = self.tokens / max(seconds, 1e-3)
        if not (done and self._ended_tokens):
            return f"{status}, {counted(self.tokens, 'token')}, {rate:,.0f} tokens/s"
        # Short traces end first, so the running ones are taken to be half done, if that makes traces longer.
        length = max(self._ended_tokens / done, self.tokens / (done + len(self._running) / 2))
        return f"{status}, {rate:,.0f} tokens/s, about {_duration((length * total - self.tokens) / rate)} left"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{max(seconds, 0):.0f} s"
