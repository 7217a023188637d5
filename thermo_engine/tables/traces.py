"""The one reader of recorded traces, ours or another engine's: a row for each trace, or a row with a list of them."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from thermo_engine.errors import doubt
from thermo_engine.tables.choices import OPTION_COLUMNS, options_of
from thermo_engine.tables.columns import PROMPT_COLUMNS, Columns, column_key
from thermo_engine.tables.decoding import Source
from thermo_engine.tables.formats import read_rows
from thermo_engine.tables.gold import GOLD_COLUMNS, REFERENCE_COLUMNS
from thermo_engine.tables.row import Row
from thermo_engine.tags import THINK_CLOSE, THINK_OPEN
from thermo_engine.voting.extraction import TASKS, Task, extract_answer
from thermo_engine.voting.rule import confidence_weight

SAMPLE_COLUMNS = ("generations", "responses", "completions")
REPLY_COLUMNS = ("response", "generation", "completion", "output")  # A file of prompts may have these too.

# What a row with a list of samples may give once for all of them, or as a list with a value for each.
_PER_TRACE_ROLES = {
    "tau": ("tau",),
    "temperature": ("temperature",),
    "sample": ("sample",),
    "n_tokens": ("n_tokens",),
    "mean_logprob": ("mean_logprob",),
    "finish_reason": ("finish_reason", "finish_reasons"),
    "thinking": ("thinking",),
    "think_closed": ("think_closed",),
}
TRACE_ROLES = {
    "id": ("id", "problem_id", "task_id", "question_id"),
    "text": (*SAMPLE_COLUMNS, "text", *REPLY_COLUMNS),
    "answer": ("answer",),
    "traces": ("traces",),
    **_PER_TRACE_ROLES,
    "logprobs": ("logprobs",),
    "method": ("method",),
    "task": ("task",),
    "prompt": PROMPT_COLUMNS,
    "options": OPTION_COLUMNS,
    "gold": tuple(dict.fromkeys(["gold", *REFERENCE_COLUMNS, *GOLD_COLUMNS])),
}

_CUT_OFF = ("length", "max_tokens")
_NEVER_FINISHED = ("cancelled", "canceled", "abort")


@dataclass(frozen=True)
class TraceRow:
    """One recorded trace. `parent` is the row that holds it, if that is not its own."""

    row: Row
    parent: Row | None = None

    @property
    def text(self) -> str:
        return self.row.text("text") or ""

    @property
    def ending(self) -> str:
        return (self.row.text("finish_reason") or "").strip().lower()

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
    def confidence(self) -> float:
        """Its weight in a confidence vote, from its tokens' log-probabilities or from their mean."""
        row = self.row
        logprobs: object
        if (mean := row.number("mean_logprob")) is not None:
            role, logprobs = "mean_logprob", [mean]
        elif (logprobs := row.structure(role := "logprobs")) is None:
            raise row.error(
                "--vote confidence needs `logprobs`, as `generate --logprobs` writes them, or `mean_logprob`; "
                "name the column with --column logprobs=NAME"
            )
        if not isinstance(logprobs, list) or not all(map(_is_logprob, logprobs)):
            form = "a list with a log-probability for each token" if role == "logprobs" else "a log-probability"
            raise row.error(f"`{row.column(role)}` must be {form}: a number that is at most 0")
        return confidence_weight(logprobs)

    def answer(self, task: Task) -> str | None:
        """The answer in its text, going by what the row says about thinking and about how the trace ended."""
        text, thinking, cut_off = self.text, self.starts_in_thinking, self.is_cut_off
        if self.row.flag("think_closed") and THINK_CLOSE not in text:
            text = text.replace(THINK_OPEN, "")  # The text was abridged, and lost its closing tag.
        if self.ending == "error" or not self.is_finished:
            return None
        # R1 writes no opening tag, so a trace that was cut off before any closing tag may still have been thinking.
        return extract_answer(text, task, thinking=cut_off if thinking is None else thinking, truncated=cut_off)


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
        return (self.row.text("id") or "").strip() or (str(self.place) if self.layout == "samples" else None)

    @property
    def task(self) -> Task | None:
        """The task that the row names, or that its options imply."""
        named = (settings_of(self.row).text("task") or self.row.text("task") or "").strip().lower()
        return next((task for task in TASKS if task == named), None) or ("choice" if options_of(self.row) else None)


def read_traces(path: Source, columns: Columns) -> Iterator[TraceGroup]:
    """A last line that was cut short is left out, with a warning. A folder stands for its traces.jsonl."""
    file = Path(path, "traces.jsonl") if os.path.isdir(path) else path
    return traces_in(read_rows(file, columns, may_be_torn=True))


def traces_in(rows: Iterable[Row]) -> Iterator[TraceGroup]:
    has_warned = False
    for place, row in enumerate(rows):
        if not row.is_named("text") and (nested := row.structure("traces")) is not None:
            if not isinstance(nested, list) or not all(isinstance(trace, dict) for trace in nested):
                raise row.error("`traces` must be a list of objects, as `generate --json` writes it")
            cells = (Row(f"{row.where}, trace {number}", trace.items()) for number, trace in enumerate(nested, 1))
            yield TraceGroup(row, place, "result", [TraceRow(each, row) for each in cells])
        elif (samples := _samples(row)) is None:
            yield TraceGroup(row, place, "trace", [TraceRow(row)])
        else:
            if not samples and not has_warned:
                has_warned = True
                doubt(f"{row.where}: `{row.column('text')}` is empty, so this problem has no traces")
            yield TraceGroup(row, place, "samples", [TraceRow(sample, row) for sample in samples])


def settings_of(row: Row) -> Row:
    settings = row.value("settings")
    return Row(f"{row.where}, `settings`", settings.items() if isinstance(settings, dict) else ())


def _is_logprob(value: object) -> bool:
    """Rounding may leave a certain token's value just above 0."""
    return isinstance(value, int | float) and not isinstance(value, bool) and -1e300 < value <= 1e-3


def _samples(row: Row) -> list[Row] | None:
    """A row for each sample, or None if there is no list of them. Beside such a list, `answer` is the gold answer."""
    lists = {"text": _sampled_texts(row), "answer": row.structure("answer") if row.is_named("answer") else None}
    if not (cells := {role: cell for role, cell in lists.items() if isinstance(cell, list)}):
        return None
    first = next(iter(cells))
    if not (count := len(cells[first])):
        return []
    for role in _PER_TRACE_ROLES:
        if (cell := row.structure(role)) is not None:
            cells[role] = cell if isinstance(cell, list) else [cell] * count
    if isinstance(logprobs := row.structure("logprobs"), list) and len(logprobs) == count:
        cells["logprobs"] = logprobs  # Any other shape is no error, since only a confidence vote reads them.
    for role, values in cells.items():
        if len(values) != count:
            raise row.error(
                f"`{row.column(role)}` has {len(values)} values for the {count} samples in `{row.column(first)}`; "
                f"correct it, or ignore it with --column {role}="
            )
    samples = []
    for number, values_of_one in enumerate(zip(*cells.values(), strict=True), 1):
        own = dict(zip(cells, values_of_one, strict=True))
        if isinstance(fields := own.get("text"), dict):  # As vLLM's outputs are, or chat messages.
            if not fields.keys() & {"text", "content"}:
                raise row.error(f"sample {number} in `{row.column('text')}` must be text, or an object with `text`")
            own |= fields | {"text": fields.get("text", fields.get("content"))}
        samples.append(Row(f"{row.where}, sample {number}", own.items()))
    return samples


def _sampled_texts(row: Row) -> object:
    if column_key(row.column("text")) not in SAMPLE_COLUMNS:
        # A model's reply may itself be a list in JSON, so text is parsed only where a list could not be stored.
        return row.structure("text") if row.is_all_text and row.is_named("text") else row.value("text")
    if (cell := row.structure("text")) is None:
        return [] if row.has("text") and not row.has("tau", "sample") else None
    if isinstance(cell, str) and cell.lstrip().startswith(('["', "['")):
        raise row.error(f"`{row.column('text')}` is not a whole list; write it as JSON")
    return cell
