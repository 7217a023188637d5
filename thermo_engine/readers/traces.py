"""The one reader of recorded traces, ours or another engine's: row by row, or gathered by problem for a vote."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from thermo_engine.answers import Equivalence, Task, extract_answer, is_correct
from thermo_engine.answers.extraction import TASKS
from thermo_engine.errors import option, warn
from thermo_engine.readers.prompts import GOLD_COLUMNS, OPTION_COLUMNS, REFERENCE_COLUMNS, options_of
from thermo_engine.readers.rows import PROMPT_COLUMNS, ColumnFlags, Columns, Row, column_key, column_option
from thermo_engine.readers.tables import read_rows
from thermo_engine.readers.text_files import Source, name_of
from thermo_engine.thinking import THINK_CLOSE, THINK_OPEN
from thermo_engine.voting.rules import DEFAULT_METHOD, confidence_weight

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
                f"{option('vote', 'confidence')} needs `logprobs`, as `generate --logprobs` writes them, "
                f"or `mean_logprob`; name the column with {column_option('logprobs', 'NAME')}"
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
                warn(f"{row.where}: `{row.column('text')}` is empty, so this problem has no traces")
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
                f"correct it, or ignore it with {column_option(role)}"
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


@dataclass(frozen=True)
class RecordedTrace:
    """What a vote needs of one trace."""

    tau: float
    sample: int
    answer: str | None
    finished: bool
    n_tokens: int | None
    weight: float = 0.0  # In a confidence vote.


@dataclass
class RecordedProblem:
    """The traces that vote together. `method` is the sweep's name in a run folder."""

    id: str
    method: str | None
    task: Task
    traces: list[RecordedTrace] = field(default_factory=list)


def read_problems(
    path: Source, task: Task | None = None, *, method: str = DEFAULT_METHOD, column: ColumnFlags = None
) -> list[RecordedProblem]:
    """Gathers traces by problem.

    With no `task`, it is the file's own, or math. The vote's `method` decides which columns are needed.
    """
    columns, gold_check = Columns(TRACE_ROLES, column), _GoldCheck()
    collectors: dict[tuple[str, str | None], _ProblemCollector] = {}
    for group in read_traces(path, columns):
        if (id_ := group.id) is None:
            raise group.row.missing("id")
        key, own_task = (id_, (group.row.text("method") or "").strip() or None), group.task
        if key not in collectors:
            collectors[key] = _ProblemCollector(RecordedProblem(*key, task or own_task or "math"), method)
        collectors[key].add(group, own_task)
        if group.layout == "trace" and "answer" not in columns.named:
            gold_check.add(id_, group.traces[0], collectors[key].problem.task)
    columns.log(path)
    if where := next((each.repeated for each in collectors.values() if each.repeated), None):
        warn(f"{where}: an earlier row has the same id, τ and sample; both vote")
    if cause := gold_check.suspicion():
        warn(
            f"{name_of(path)}: `answer` looks like the gold answer: {cause}; "
            f"{column_option('answer', 'answer')} keeps this vote"
        )
    return [collector.finish() for collector in collectors.values()]


class _GoldCheck:
    """Watches a file with a row for each trace for signs that `answer` is the problem's answer, not the trace's."""

    def __init__(self) -> None:
        self._by_id: dict[str, str] = {}
        self._rows = 0
        self._varies = False
        self._differing: Counter[tuple[Task, str, str]] = Counter()  # A text's answer, and its row's `answer`.
        self._unread_list: str | None = None  # A column that may hold the samples.
        self._are_questions = False

    def add(self, id_: str, trace: TraceRow, task: Task) -> None:
        row = trace.row
        if self._varies:
            return
        given = None if row.says_missing("answer") else row.answer("answer")
        if given is None or self._by_id.setdefault(id_, given) != given:
            self._varies = True
            return
        self._rows += 1
        if not row.has("text"):
            self._are_questions |= row.has("prompt") and not row.has("tau")
            self._unread_list = self._unread_list or _list_of_texts(row)
        elif (found := trace.answer(task)) not in (None, given):
            self._differing[task, str(found), given] += 1

    def suspicion(self) -> str | None:
        if self._varies:
            return None
        if self._rows == len(self._by_id) and (self._unread_list or self._are_questions):
            samples = self._unread_list or "NAME"
            return f"each id has one row and no text. To vote on samples, add {column_option('text', samples)}"
        disagreeing = 0
        for task in {task for task, _, _ in self._differing}:
            with Equivalence(task) as equivalence:
                for (own, found, given), count in self._differing.items():
                    disagreeing += count * (own == task and not is_correct(found, given, equivalence))
        if not disagreeing:
            return None
        return (
            f"it is constant for each id, and disagrees with {disagreeing:,} of {self._rows:,} texts. "
            f"To vote on the texts, add {column_option('gold', 'answer')}"
        )


def _list_of_texts(row: Row) -> str | None:
    cells = ((header, row.structure(header)) for header in row.headers if row.headers.count(header) == 1)
    return next((name for name, cell in cells if isinstance(cell, list) and cell and isinstance(cell[0], str)), None)


class _ProblemCollector:
    """Collects one problem's traces."""

    def __init__(self, problem: RecordedProblem, method: str) -> None:
        self.problem, self._needs_tau, self._needs_weight = problem, method == "difficulty", method == "confidence"
        self.repeated: str | None = None  # Where a trace first has the τ and sample of an earlier one.
        self._names: set[tuple[object, ...]] = set()
        self._prompt: object = None
        self._seen: Counter[float] = Counter()
        self._prompt_opens_thinking = False
        self._never_closed: list[int] = []  # The traces that are all thinking, if the prompt opened it.
        self._replies_at_once = False  # Whether a trace ran to its end with no thinking.
        self._cut_off: dict[int, str | None] = {}  # The answers that traces have if they were not thinking.

    def add(self, group: TraceGroup, own_task: Task | None) -> None:
        row, same_task = group.row, own_task in (None, self.problem.task)
        if group.layout != "trace":
            if self.problem.traces and row.value("prompt") != self._prompt:
                raise row.error(f"the id {self.problem.id!r} was already used for another prompt")
            self._prompt = row.value("prompt")
        # `generate` knew whether its prompt opened a thinking block, so its verdict of no answer stands too.
        has_voted = group.layout == "result" and row.value("vote") is not None
        for trace in group.traces:
            is_given = self._has_answer(trace.row) or (has_voted and trace.row.has("answer"))
            self._add(trace, same_task and is_given, needs_tau=self._needs_tau and group.layout != "samples")

    def finish(self) -> RecordedProblem:
        if self._prompt_opens_thinking:
            for index in self._never_closed:
                self.problem.traces[index] = replace(self.problem.traces[index], answer=None)
        elif self._replies_at_once:
            for index, answer in self._cut_off.items():
                self.problem.traces[index] = replace(self.problem.traces[index], answer=answer)
        return self.problem

    def _has_answer(self, row: Row) -> bool:
        """Whether the row gives an answer. In free text, a word such as `null` may be one."""
        return row.value("answer") is not None and (self.problem.task == "text" or not row.says_missing("answer"))

    def _add(self, trace: TraceRow, answer_is_given: bool, *, needs_tau: bool) -> None:
        row = trace.row
        if not row.has("text", "answer"):
            raise row.missing("text", "answer")
        if answer_is_given or not row.has("text"):
            answer = row.answer("answer") if self._has_answer(row) else None
        else:
            answer = trace.answer(self.problem.task)
            if THINK_CLOSE in trace.text:
                self._prompt_opens_thinking |= THINK_OPEN not in trace.text
            elif trace.starts_in_thinking is None:
                self._note_unclosed(trace)
        tau, sample, n_tokens = _tau(row, needs_tau), row.count("sample"), row.count("n_tokens")
        if n_tokens is None and isinstance(token_ids := row.value("token_ids"), list):
            n_tokens = len(token_ids)
        self.problem.traces.append(
            RecordedTrace(
                tau=tau,
                sample=self._seen[tau] if sample is None else sample,
                answer=None if answer == "ERR" or trace.ending == "error" else answer,
                finished=trace.is_finished,
                n_tokens=n_tokens,
                weight=trace.confidence if self._needs_weight and trace.is_finished else 0.0,
            )
        )
        self._seen[tau] += 1
        if sample is not None and trace.parent is None:
            self._note_name(row, (tau, sample, *(str(row.value(name)) for name in ("variant", "temperature", "seed"))))

    def _note_name(self, row: Row, name: tuple[object, ...]) -> None:
        if name in self._names:
            self.repeated = self.repeated or row.where
        self._names.add(name)

    def _note_unclosed(self, trace: TraceRow) -> None:
        """Only the problem's other traces can tell whether this one is thinking."""
        index = len(self.problem.traces)
        if not trace.ending:
            self._never_closed.append(index)
        elif trace.is_cut_off:
            self._cut_off[index] = extract_answer(trace.text, self.problem.task, truncated=True)
        elif trace.ending == "stop" and THINK_OPEN not in trace.text:
            self._replies_at_once = True


def _tau(row: Row, is_needed: bool) -> float:
    tau = row.number("tau")
    if tau is None and is_needed:
        if row.has("tau"):
            raise row.missing("tau")
        raise row.error(
            "there is no `tau`; "
            f"name its column with {column_option('tau', 'NAME')}, or use {option('vote', 'majority')}"
        )
    if tau is not None and not 0 < tau < math.inf:
        raise row.error(f"`tau` must be above 0, not {tau:g}")
    return tau or 1.0
