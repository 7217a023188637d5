"""How far `eval` has come and how long is left: a bar in a terminal, and a line a minute in a log."""

import time
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from thermo_engine.api.results import Piece
from thermo_engine.cli.terminal import safe, stderr
from thermo_engine.evaluation.evaluate import Watcher
from thermo_engine.evaluation.planning import Plan, Work

_LOG_SECONDS, _BAR_SECONDS = 60.0, 0.25


class EvalProgress(Watcher):
    """Counts traces and tokens as they are made, and shows the rate and the time left."""

    def __init__(self) -> None:
        self._bar = Progress(
            BarColumn(20), TextColumn("{task.description}"), console=stderr, transient=True, redirect_stdout=False
        )
        self._task = self._bar.add_task("reading the first prompts")
        self._pause = _BAR_SECONDS if stderr.is_terminal else _LOG_SECONDS
        self._total = self._ended = self._tokens = self._ended_tokens = 0
        self._running: set[tuple[str, int]] = set()
        self._began = self._shown = time.monotonic()

    def started(self, plan: Plan, work: list[Work]) -> None:
        manifest, wanted = plan.manifest, len(plan.ids) * len(plan.slots)
        self._total = sum(len(item.slots) for item in work)
        self._began = self._shown = time.monotonic()
        news = f"Making {self._total:,} of {wanted:,} traces" if work else f"All {wanted:,} traces are there already"
        if continued := sum(len(item.job.replies_so_far) for item in work):
            news = f"Continuing {continued:,} traces that were cut off, and making {self._total - continued:,} more"
        stderr.print(safe(f"{news} ({manifest.backend}, {manifest.dtype}, seed {manifest.settings['seed']})", "dim"))
        if work and stderr.is_terminal:
            self._bar.start()

    def advanced(self, piece: Piece) -> None:
        self._tokens += piece.token_id is not None
        self._running.add((piece.id, piece.index))
        if piece.trace:
            self._running.remove((piece.id, piece.index))
            self._ended, self._ended_tokens = self._ended + 1, self._ended_tokens + len(piece.trace.token_ids)
        if (now := time.monotonic()) - self._shown >= self._pause:
            self._shown = now
            if stderr.is_terminal:
                self._bar.update(self._task, completed=self._ended, total=self._total, description=self._status(now))
            else:
                stderr.print(self._status(now))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        if self._ended:
            seconds = time.monotonic() - self._began
            made = f"Made {self._ended:,} traces, {self._ended_tokens:,} tokens, in {_duration(seconds)}"
            stderr.print(Text(made, "dim"))

    def _status(self, now: float) -> str:
        rate = self._tokens / (now - self._began)
        status = f"{self._ended:,} of {self._total:,} traces, {rate:,.0f} tokens/s"
        if not self._ended_tokens:
            return status
        # Short traces end first, so the running ones are taken to be half done, if that makes traces longer.
        length = max(self._ended_tokens / self._ended, self._tokens / (self._ended + len(self._running) / 2))
        return f"{status}, about {_duration((length * self._total - self._tokens) / rate)} left"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"
