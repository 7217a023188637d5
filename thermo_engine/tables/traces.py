"""Reads recorded traces, ours or another engine's, down to their answers."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from thermo_engine.errors import doubt
from thermo_engine.tables.decoding import Source
from thermo_engine.tables.formats import read_rows
from thermo_engine.tables.row import Row
from thermo_engine.tags import THINK_CLOSE, THINK_OPEN
from thermo_engine.voting.extraction import TASKS, Task, extract_answer

_COLUMNS = ["id", "tau", "text", "answer", "traces", "problem_id", "n_tokens", "sample", "finish_reason"]
_CUT_OFF = ("length", "max_tokens")
_NEVER_FINISHED = ("cancelled", "canceled", "abort")


@dataclass(frozen=True)
class RecordedTrace:
    tau: float
    sample: int
    answer: str | None
    finished: bool
    n_tokens: int | None


@dataclass
class RecordedProblem:
    """The traces that vote together. `method` is the sweep's name in a run folder."""

    id: str
    method: str | None
    task: Task
    traces: list[RecordedTrace] = field(default_factory=list)


def recorded_answer(row: Row, task: Task, parent: Row | None = None) -> str | None:
    """The answer in a row's `text`, going by what the row says about thinking and about how the trace ended."""
    text = row.text("text") or ""
    if row.flag("think_closed") and THINK_CLOSE not in text:
        text = text.replace(THINK_OPEN, "")  # the text was abridged, and lost its closing tag
    ending = _ending(row)
    if ending == "error" or ending in _NEVER_FINISHED:
        return None
    thinking = _starts_in_thinking(row, parent)
    # R1 writes no opening tag. So a trace that was cut off before any closing tag was, for all we know, still thinking.
    return extract_answer(
        text, task, thinking=ending in _CUT_OFF if thinking is None else thinking, truncated=ending in _CUT_OFF
    )


def read_problems(path: Source, task: Task | None = None, *, needs_tau: bool = True) -> list[RecordedProblem]:
    """From `generate`'s output, a row per trace, or a run folder. With no `task`, it is the file's own, or math."""
    if os.path.isdir(path):
        path = Path(path, "traces.jsonl")
    gatherings: dict[tuple[str, str | None], _Gathering] = {}
    for row in read_rows(path, _COLUMNS):
        if (id_ := row.text("id", "problem_id")) is None:
            raise row.missing("id")
        key = (id_.strip(), (row.text("method") or "").strip() or None)
        own_task = _task(row)
        if key not in gatherings:
            gatherings[key] = _Gathering(RecordedProblem(*key, task or own_task or "math"), needs_tau)
        gatherings[key].add(row, own_task)
    if where := next((each.repeated for each in gatherings.values() if each.repeated), None):
        doubt(f"{where}: an earlier row has the same id, τ and sample; both vote")
    return [gathering.finish() for gathering in gatherings.values()]


class _Gathering:
    """Collects one problem's traces, keeping none of their texts."""

    def __init__(self, problem: RecordedProblem, needs_tau: bool) -> None:
        self._problem, self._needs_tau = problem, needs_tau
        self.repeated: str | None = None  # Where a trace first has the τ and sample of an earlier one.
        self._names: set[tuple[object, ...]] = set()
        self._prompt: object = None
        self._seen: Counter[float] = Counter()
        self._prompt_opens_thinking = False
        self._never_closed: list[int] = []  # the traces that are all thinking, if the prompt opened it
        self._replies_at_once = False  # whether a trace ran to its end with no thinking
        self._cut_off: dict[int, str | None] = {}  # the answers that traces have if they were not thinking

    def add(self, row: Row, own_task: Task | None) -> None:
        same_task = own_task in (None, self._problem.task)
        if row.value("traces") is None:
            self._add(row, None, same_task and (self._given_answer(row) or not row.has("text")))
            return
        if self._problem.traces and row.value("prompt") != self._prompt:
            raise row.error(f"the id {self._problem.id!r} was already used for another prompt")
        self._prompt = row.value("prompt")
        for trace in nested_traces(row):
            # `generate` knew whether its prompt opened a thinking block, so its verdict of no answer stands too.
            has_verdict = trace.value("answer") is not None or (trace.has("answer") and row.value("vote") is not None)
            self._add(trace, row, same_task and has_verdict)

    def finish(self) -> RecordedProblem:
        if self._prompt_opens_thinking:
            for index in self._never_closed:
                self._problem.traces[index] = replace(self._problem.traces[index], answer=None)
        elif self._replies_at_once:
            for index, answer in self._cut_off.items():
                self._problem.traces[index] = replace(self._problem.traces[index], answer=answer)
        return self._problem

    def _given_answer(self, row: Row) -> bool:
        """In free text, a word such as `null` may be the answer."""
        return row.value("answer") is not None and (self._problem.task == "text" or not row.says_missing("answer"))

    def _add(self, row: Row, parent: Row | None, answer_is_given: bool) -> None:
        if not row.has("text", "answer"):
            raise row.missing("text", "answer")
        if answer_is_given or not row.has("text"):
            answer = row.answer("answer") if self._given_answer(row) else None
        else:
            answer = recorded_answer(row, self._problem.task, parent)
            text = row.text("text") or ""
            if THINK_CLOSE in text:
                self._prompt_opens_thinking |= THINK_OPEN not in text
            elif _starts_in_thinking(row, parent) is None:
                self._note_unclosed(text, _ending(row))
        tau, sample, n_tokens = self._tau(row), row.count("sample"), row.count("n_tokens")
        if n_tokens is None and isinstance(token_ids := row.value("token_ids"), list):
            n_tokens = len(token_ids)
        self._problem.traces.append(
            RecordedTrace(
                tau=tau,
                sample=self._seen[tau] if sample is None else sample,
                answer=None if answer == "ERR" or _ending(row) == "error" else answer,
                finished=_ending(row) not in _NEVER_FINISHED,
                n_tokens=n_tokens,
            )
        )
        self._seen[tau] += 1
        if sample is not None and parent is None:
            self._note_name(row, (tau, sample, *(str(row.value(name)) for name in ("variant", "temperature", "seed"))))

    def _note_name(self, row: Row, name: tuple[object, ...]) -> None:
        if name in self._names:
            self.repeated = self.repeated or row.where
        self._names.add(name)

    def _note_unclosed(self, text: str, ending: str) -> None:
        """Only the problem's other traces can tell whether this one is thinking."""
        index = len(self._problem.traces)
        if not ending:
            self._never_closed.append(index)
        elif ending in _CUT_OFF:
            self._cut_off[index] = extract_answer(text, self._problem.task, truncated=True)
        elif ending == "stop" and THINK_OPEN not in text:
            self._replies_at_once = True

    def _tau(self, row: Row) -> float:
        tau = row.number("tau")
        if tau is None and self._needs_tau:
            raise (
                row.missing("tau") if row.has("tau") else row.error("there is no `tau`; add it, or use --vote majority")
            )
        if tau is not None and not 0 < tau < math.inf:
            raise row.error(f"`tau` must be above 0, not {tau:g}")
        return tau or 1.0


def nested_traces(row: Row) -> Iterator[Row]:
    traces = row.value("traces")
    if not isinstance(traces, list) or not all(isinstance(trace, dict) for trace in traces):
        raise row.error("`traces` must be a list of objects, as `generate --json` writes it")
    return (Row(f"{row.where}, trace {number}", trace.items()) for number, trace in enumerate(traces, 1))


def settings_of(row: Row) -> Row:
    settings = row.value("settings")
    return Row(f"{row.where}, `settings`", settings.items() if isinstance(settings, dict) else ())


def _task(row: Row) -> Task | None:
    named = (settings_of(row).text("task") or row.text("task") or "").strip().lower()
    return next((task for task in TASKS if task == named), None)


def _ending(row: Row) -> str:
    return (row.text("finish_reason") or "").strip().lower()


def _starts_in_thinking(row: Row, parent: Row | None) -> bool | None:
    """Whether the text is thinking until a closing tag. None if the row does not say."""
    if (closed := row.flag("think_closed")) is not None:
        return not closed
    for source in (row, settings_of(parent or row)):
        # Some engines keep the thoughts themselves under this name.
        if (source.text("thinking") or "").strip().lower() in ("true", "false", "1", "0"):
            return source.flag("thinking")
    prompt = (parent or row).value("prompt")
    return True if isinstance(prompt, str) and prompt.rstrip().endswith(THINK_OPEN) else None
