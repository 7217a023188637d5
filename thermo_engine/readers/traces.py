"""The one reader of recorded traces, ours or another engine's. It gives each row's traces, and counts a copy once."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

from thermo_engine.answers import Task, extract_answer
from thermo_engine.answers.choices import Choices, listed_options
from thermo_engine.answers.extraction import TASKS
from thermo_engine.errors import counted, warn
from thermo_engine.readers.golds import GOLD_COLUMNS, GOLD_ROLES, OPTION_COLUMNS, REFERENCE_COLUMNS, Gold, options_of
from thermo_engine.readers.prompts import PROMPT_ROLES
from thermo_engine.readers.rows import PROMPT_COLUMNS, Columns, Row, column_option
from thermo_engine.readers.samples import PER_SAMPLE_ROLES, REPLY_COLUMNS, SAMPLE_COLUMNS, samples_of
from thermo_engine.readers.tables import read_rows
from thermo_engine.readers.text_files import Source
from thermo_engine.thinking import THINK_CLOSE, THINK_OPEN

T = TypeVar("T")

TRACE_ROLES = {
    "id": ("id", "problem_id", "task_id", "question_id", "doc_id", "custom_id"),
    "text": (*SAMPLE_COLUMNS, "text", *REPLY_COLUMNS),
    "answer": ("answer",),
    "traces": ("traces",),
    **PER_SAMPLE_ROLES,
    "logprobs": ("logprobs",),
    "method": ("method",),
    "task": ("task",),
    "prompt": PROMPT_COLUMNS,
    "system": PROMPT_ROLES["system"],
    "options": OPTION_COLUMNS,
    **GOLD_ROLES,
    "gold": tuple(dict.fromkeys(["gold", *REFERENCE_COLUMNS, *GOLD_COLUMNS])),
}

_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
_NEVER_FINISHED = ("cancelled", "canceled", "abort")
# Rows of one id that differ in any of these are different traces, whatever their texts.
_NAMING = ("method", "tau", "tau_map", "temperature", "variant", "sample", "seed", "model", "epoch", "step")


@dataclass(frozen=True)
class TraceRow:
    """One recorded trace. `parent` is the result of `generate` that holds it, if it is from one."""

    row: Row
    parent: Row | None = None

    @cached_property
    def text(self) -> str:
        return self.row.text("text") or ""

    @cached_property
    def ending(self) -> str:
        reason = self.row.value("finish_reason")
        return str((reason.get("type") if isinstance(reason, dict) else reason) or "").strip().lower()

    @property
    def tau(self) -> float | None:
        if (tau := self.row.number("tau")) is not None and not 0 < tau < math.inf:
            raise self.row.error(f"`{self.row.column('tau')}` must be above 0, not {tau:g}")
        return tau

    @property
    def n_tokens(self) -> int | None:
        if (count := self.row.count("n_tokens")) is not None:
            return count
        return len(token_ids) if isinstance(token_ids := self.row.structure("token_ids"), list) else None

    @property
    def is_cut_off(self) -> bool:
        return self.ending in _CUT_OFF

    @property
    def is_finished(self) -> bool:
        return self.ending not in _NEVER_FINISHED

    @property
    def starts_in_thinking(self) -> bool | None:
        """Whether the text is thinking until a closing tag. None if the row does not say."""
        if (closed := self.row.flag("think_closed")) is not None:
            return not closed
        outer = self.parent or self.row
        for source in (self.row, settings_of(outer)):
            # Some engines keep the thoughts themselves under this name.
            if (source.text("thinking") or "").strip().lower() in ("true", "false", "1", "0"):
                return source.flag("thinking")
        return True if any(text.rstrip().endswith(THINK_OPEN) for _, text in outer.texts("prompt")) else None

    @property
    def logprobs(self) -> list[float] | None:
        """Its tokens' log-probabilities, or just their mean."""
        row = self.row
        role = "logprobs" if (mean := row.number("mean_logprob")) is None else "mean_logprob"
        logprobs = row.structure("logprobs") if mean is None else [mean]
        if isinstance(logprobs, dict):  # As OpenAI's routes give them.
            logprobs = Row(row.where, logprobs.items()).value("content.logprob", "token_logprobs") or logprobs
        if logprobs is not None and not (isinstance(logprobs, list) and all(map(_is_logprob, logprobs))):
            form = "a list with a log-probability for each token" if role == "logprobs" else "a log-probability"
            raise row.error(f"`{row.column(role)}` must be {form}: a number that is at most 0")
        return logprobs

    def answer(self, task: Task, options: Choices | None = None) -> str | None:
        """The answer in its text, going by what the row says about thinking and about how the trace ended."""
        text, thinking, cut_off = self.text, self.starts_in_thinking, self.is_cut_off
        if self.row.flag("think_closed") and THINK_CLOSE not in text:
            text = text.replace(THINK_OPEN, "")  # The text was abridged, and lost its closing tag.
        if self.ending == "error" or not self.is_finished:
            return None
        # R1 writes no opening tag, so a trace that was cut off before any closing tag may still have been thinking.
        thinking = cut_off if thinking is None else thinking
        return extract_answer(text, task, thinking=thinking, truncated=cut_off, options=options)


@dataclass(frozen=True)
class TraceGroup:
    """The traces in one row of a file: the row itself, a list of sampled texts, or a result of `generate`."""

    row: Row
    place: int  # Among the file's rows, from 0.
    layout: Literal["trace", "samples", "result"]
    traces: list[TraceRow]

    @property
    def id(self) -> str | None:
        """A row with a list of samples is a whole problem, so its place will do for an id."""
        cell = self.row.value("id")  # It may be a list, where the chat messages of a prompt stand in for an id.
        text = str(cell) if isinstance(cell, list) else self.row.text("id")
        return (text or "").strip() or (str(self.place) if self.layout == "samples" else None)

    @property
    def task(self) -> Task | None:
        """The task that the row names, or that its options imply."""
        named = (settings_of(self.row).text("task") or self.row.text("task") or "").strip().lower()
        return next((task for task in TASKS if task == named), None) or ("choice" if options_of(self.row) else None)

    def gold(self, task: Task) -> Gold:
        row = self.row
        if self.layout == "trace" and row.column("gold") == "answer" and not row.is_named("gold"):
            raise row.error(
                "there is no `gold`, and beside one text `answer` may be that text's own; "
                f"if it is the gold answer, add {column_option('gold', 'answer')}"
            )
        return Gold.of(row, options_of(row), task, len(self.traces))

    def options(self, task: Task) -> Choices:
        """The options by whose text a reply may pick one: those of the row, or else those that its prompt lists."""
        return (options_of(self.row) or listed_options(self.row.value("prompt"))) if task == "choice" else {}


def read_traces(path: Source, columns: Columns, encoding: str | None, keep: Callable[[TraceGroup], T]) -> list[T]:
    """`traces_once` for a file, or a folder's traces.jsonl. A torn last line is left out, with a warning."""
    file = Path(path, "traces.jsonl") if os.path.isdir(path) else path
    kept = traces_once(read_rows(file, columns, encoding, may_be_torn=True), keep)
    columns.log(path)
    return kept


def traces_once(rows: Iterable[Row], keep: Callable[[TraceGroup], T]) -> list[T]:
    """What `keep` makes of each row that is not a copy of an earlier one, so that no text need stay in memory."""
    copies = _Copies()
    kept = []
    for group in traces_in(rows):
        copies.watch(group)
        kept.append(keep(group))
    if places := copies.places():
        warn(
            f"{places[min(places)]}: this row repeats an earlier one; {counted(len(places), 'such row')} left out. "
            f"To count every row, add {column_option('sample')}"
        )
    return [each for place, each in enumerate(kept) if place not in places]


class _Copies:
    """Finds the rows that repeat earlier ones, as after joining files, or in a log with a row for each filter.

    Two samples may well have the same text. So without a sample's number, only nested samples are taken for copies,
    and only if nowhere in the file do two rows of one problem differ.
    """

    def __init__(self) -> None:
        self._contents: dict[int, int] = {}  # Hashes, of what a row holds by what it is called.
        self._numbered: dict[int, str] = {}  # Where each copy is, by its place.
        self._unnumbered: dict[int, str] = {}
        self._some_differ = False

    def watch(self, group: TraceGroup) -> None:
        row = group.row
        is_numbered = group.layout == "trace" and row.value("sample") is not None
        is_nested = group.layout != "trace" or group.traces[0].row is not row
        if group.id is None or not row.columns.of("sample") or not (is_numbered or is_nested):
            return
        name = hash((group.id, *(str(row.value(column)) for column in _NAMING)))
        traces = [(trace.text, trace.row.value("answer"), trace.row.value("n_tokens")) for trace in group.traces]
        content = hash(str([row.value("gold"), *traces]))
        if name not in self._contents:
            self._contents[name] = content
        elif self._contents[name] == content:
            (self._numbered if is_numbered else self._unnumbered)[group.place] = row.where
        elif is_numbered:
            raise row.error(
                "an earlier row has the same id, τ and sample, and another text or answer; "
                f"remove one, or count every row with {column_option('sample')}"
            )
        else:
            self._some_differ = True

    def places(self) -> dict[int, str]:
        return self._numbered | ({} if self._some_differ else self._unnumbered)


def traces_in(rows: Iterable[Row]) -> Iterator[TraceGroup]:
    for place, row in enumerate(rows):
        if not row.is_named("text") and (nested := row.structure("traces")) is not None:
            if not isinstance(nested, list) or not all(isinstance(trace, dict) for trace in nested):
                raise row.error("`traces` must be a list of objects, as `generate --json` writes it")
            cells = (Row(f"{row.where}, trace {number}", trace.items()) for number, trace in enumerate(nested, 1))
            yield TraceGroup(row, place, "result", [TraceRow(each, row) for each in cells])
            continue
        samples, is_list = samples_of(row)
        if not samples:
            cause = f"`{row.column('text')}` is empty, so this problem has no traces"
            row.columns.warn_once("no traces", f"{row.where}: {cause}")
        yield TraceGroup(row, place, "samples" if is_list else "trace", [*map(TraceRow, samples)])


def settings_of(row: Row) -> Row:
    settings = row.value("settings")
    return Row(f"{row.where}, `settings`", settings.items() if isinstance(settings, dict) else ())


def _is_logprob(value: object) -> bool:
    """Rounding may leave a certain token's value just above 0."""
    return isinstance(value, int | float) and not isinstance(value, bool) and -1e300 < value <= 1e-3
