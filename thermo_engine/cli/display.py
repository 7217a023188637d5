"""What `generate` shows a person: each variant's text as it is written, and then each prompt's result."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from thermo_engine.api.job import Job
from thermo_engine.api.progress import Progress
from thermo_engine.api.results import Piece, Result, Trace
from thermo_engine.cli.terminal import print_table, print_vote, safe, stderr, stdout
from thermo_engine.forecast import Forecast
from thermo_engine.thinking import THINK_CLOSE

_ANSWERS_PER_ROW = 3
_ANSWER_WIDTH = 40  # In a terminal.


def print_result(result: Result, *, titled: bool) -> None:
    """Prints a winning trace's reply if several traces voted, and otherwise every reply."""
    traces, vote = result.traces, result.vote
    if titled:
        title = safe(f"[{result.id}] {result.prompt if isinstance(result.prompt, str) else ''}", "bold", one_line=True)
        stdout.print(_shortened(title, stdout.width))
    if vote is None or len(traces) == 1:
        for trace in traces:
            _print_reply(result, trace, whole=True)
    else:
        _print_reply(result, next((t for t in traces if t.answer == vote.answer and t.text), traces[0]), whole=False)
    _print_variants(result)
    if vote is not None:
        stdout.print()
        print_vote(stdout, vote)
    if titled:
        stdout.print()


def tau_label(tau: float, is_map: bool) -> str:
    return f"map {tau:.3f}" if is_map else f"{tau:.2f}" if round(tau, 2) == tau else f"{tau:g}"


def _print_reply(result: Result, trace: Trace, *, whole: bool) -> None:
    _, thought, reply = trace.text.rpartition(THINK_CLOSE)
    after_thinking = bool(thought and reply.strip() and not whole)
    if len(result.traces) > 1:
        label = f"τ {tau_label(trace.tau, trace.tau_map is not None)}, temperature {trace.temperature:g}"
        stdout.print(Text(f"{label}, sample {trace.sample}{', after thinking' if after_thinking else ''}:", "dim"))
    stdout.print(safe((reply if after_thinking else result.settings["prefix"] + trace.text).strip()))
    stdout.print()


def _print_variants(result: Result) -> None:
    several = len({trace.temperature for trace in result.traces}) > 1
    tokens = "tokens" if result.settings["n"] == 1 else "mean tokens"
    rows: list[list[str | Text]] = []
    for (tau, tau_map, temperature), group in groupby(result.traces, lambda t: (t.tau, t.tau_map, t.temperature)):
        traces = list(group)
        started = [len(trace.token_ids) for trace in traces if trace.token_ids] or [0]
        rows.append(
            [
                tau_label(tau, tau_map is not None),
                *([f"{temperature:g}"] if several else []),
                _answers(traces, result.vote.answer if result.vote else None),
                f"{sum(started) / len(started):,.0f}",
                _endings(traces),
            ]
        )
    print_table(stdout, ["τ", *(["temperature"] if several else []), "answer", tokens, "ended"], rows, numeric=[tokens])


def _answers(traces: list[Trace], winner: str | None) -> Text:
    counts = Counter(trace.answer for trace in traces if trace.answer is not None).most_common()
    cells = [
        _shortened(safe(answer, "green" if answer == winner else "", one_line=True), _ANSWER_WIDTH)
        + Text(f" ×{count}" if len(traces) > 1 else "", "dim")
        for answer, count in counts[:_ANSWERS_PER_ROW]
    ]
    if len(counts) > _ANSWERS_PER_ROW:
        cells.append(Text(f"{len(counts) - _ANSWERS_PER_ROW} more", "dim"))
    return Text(", ").join(cells) or Text("-", "dim")


def _endings(traces: list[Trace]) -> Text:
    styles = {"stop": "", "length": "yellow", "cancelled": "dim", "error": "red"}
    counts = Counter(trace.finish_reason for trace in traces).most_common()
    return Text(", ").join(Text(f"{n} {reason}" if len(traces) > 1 else reason, styles[reason]) for reason, n in counts)


def _shortened(text: Text, width: int) -> Text:
    if stdout.is_terminal:
        text.truncate(width, overflow="ellipsis")
    return text


_TAIL = 300  # Characters kept of each trace's end.


@dataclass
class _Row:
    """The progress of one variant's traces, which is one line of the live table."""

    tokens: int = 0
    ended: int = 0
    answer: str | None = None
    tails: dict[int, str] = field(default_factory=dict)  # Of the traces that are running.


class LiveProgress:
    """Shows the text of the oldest prompt that has no result yet, and the progress. A log gets only the progress."""

    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = jobs
        self._samples = {job.id: job.options.n for job in jobs}
        self._done = 0
        self._rows: dict[str, dict[int, _Row]] = {}  # By prompt, then variant.
        self._progress = Progress(shown=not sys.stderr.isatty())
        self._progress.expect(jobs)
        self._last: Result | None = None
        self._live: Live | None = None

    def __enter__(self) -> Self:
        if stderr.is_terminal and self._done < len(self._jobs):
            self._live = Live(console=stderr, get_renderable=self._render, transient=True, redirect_stdout=False)
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def add(self, piece: Piece) -> None:
        row = self._rows.setdefault(piece.id, {}).setdefault(piece.index // self._samples[piece.id], _Row())
        self._progress.add(piece)
        row.tokens += piece.token_id is not None
        tail = (row.tails.get(piece.index, "") + piece.text)[-_TAIL:]
        if piece.trace is None:
            row.tails[piece.index] = tail
        else:
            row.tails.pop(piece.index, None)
            row.ended, row.answer = row.ended + 1, piece.trace.answer or row.answer

    @contextlib.contextmanager
    def paused(self, result: Result | None = None) -> Iterator[None]:
        """Clears the screen while something is printed. After a `result`, it moves on to the next prompt."""
        self.__exit__()
        if result:
            self._rows.pop(result.id, None)
            self._progress.add(result)
            self._done, self._last = self._done + 1, result
        yield
        self.__enter__()

    def print_summary(self) -> None:
        if self._last:
            tokens, seconds = self._progress.tokens, self._progress.seconds
            speed = f"{tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:,.0f} tokens/s"
            settings = "{backend}, {dtype}, tau-from {tau_from}, seed {seed}".format(**self._last.settings)
            stderr.print(Text(f"{speed} ({settings})", "dim"))

    def _render(self) -> Group:
        """Runs on rich's thread, so it copies whatever it iterates over."""
        job = self._jobs[self._done]
        rows, n = self._rows.get(job.id, {}), job.options.n
        table = Table(box=None, pad_edge=False, header_style="dim")
        for header in ("τ", "done", "tokens", ""):
            table.add_column(header, justify="right" if header in ("done", "tokens") else "left", no_wrap=True)
        for index, variant in enumerate(job.variants[: max(stderr.height - 4, 1)]):
            row = rows.get(index, _Row())
            label = tau_label(variant.mean_tau, variant.given_map is not None)
            label += f" at {variant.temperature:g}" if len(job.options.temperatures) > 1 else ""
            table.add_row(
                label, f"{row.ended}/{n}", f"{row.tokens:,}", _tail(row, max(stderr.width - 26 - len(label), 8))
            )
        return Group(table, self._status())

    def _status(self) -> Text:
        prompts = f"prompt {self._done + 1} of {len(self._jobs)} · " if len(self._jobs) > 1 else ""
        status = self._progress.status() if self._progress.tokens else "reading the prompt"
        rest = f" · {prompts}Ctrl-C shows what there is"
        return Text.assemble((status, "bold cyan"), (rest, "dim"), no_wrap=True, overflow="ellipsis")


def _tail(row: _Row, width: int) -> Text:
    if tails := list(row.tails.values()):
        text = safe(tails[0], "dim", one_line=True)
        text = text[max(len(text) - width, 0) :]
    else:
        text = safe(f"→ {row.answer or 'no answer'}" if row.ended else "", "bold", one_line=True)
    text.truncate(width, overflow="ellipsis")
    return text


def print_forecast(forecast: Forecast, of_all_traces: str = "", more_on_cache: str = "") -> None:
    time = f"not known: {forecast.timed_on}"
    if (hours := forecast.hours) is not None:
        span = f"{hours:,.1f} hours" if hours >= 1 else f"{hours * 60:.1f} minutes"
        time = f"about {span} on one engine here ({forecast.timed_on}), if every trace runs to its limit"
    lines = (
        f"Traces:   {of_all_traces}{forecast.traces_to_make:,} still to make\n"
        f"Tokens:   at most {forecast.most_tokens:,}\n"
        f"Memory:   {size(forecast.weights_bytes)} of weights, in {forecast.dtype}\n"
        f"KV cache: at least {size(forecast.kv_bytes_per_trace)}, for the longest trace{more_on_cache}\n"
        f"Time:     {time}"
    )
    stdout.print(safe(lines))


def size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
