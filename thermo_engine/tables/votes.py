"""Gathers recorded traces by problem for a vote, keeping their answers and none of their texts."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from thermo_engine.errors import doubt
from thermo_engine.tables.columns import ColumnFlags, Columns
from thermo_engine.tables.decoding import Source, name_of
from thermo_engine.tables.row import Row
from thermo_engine.tables.traces import TRACE_ROLES, TraceGroup, TraceRow, read_traces
from thermo_engine.tags import THINK_CLOSE, THINK_OPEN
from thermo_engine.voting import Equivalence, Task, extract_answer, is_correct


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
    path: Source, task: Task | None = None, *, method: str = "difficulty", column: ColumnFlags = None
) -> list[RecordedProblem]:
    """With no `task`, it is the file's own, or math. The vote's `method` decides which columns are needed."""
    columns, gold_check = Columns(TRACE_ROLES, column), _GoldCheck()
    gatherings: dict[tuple[str, str | None], _Gathering] = {}
    for group in read_traces(path, columns):
        if (id_ := group.id) is None:
            raise group.row.missing("id")
        key, own_task = (id_, (group.row.text("method") or "").strip() or None), group.task
        if key not in gatherings:
            gatherings[key] = _Gathering(RecordedProblem(*key, task or own_task or "math"), method)
        gatherings[key].add(group, own_task)
        if group.layout == "trace" and "answer" not in columns.named:
            gold_check.add(id_, group.traces[0], gatherings[key].problem.task)
    columns.log(path)
    if where := next((each.repeated for each in gatherings.values() if each.repeated), None):
        doubt(f"{where}: an earlier row has the same id, τ and sample; both vote")
    if cause := gold_check.suspicion():
        doubt(f"{name_of(path)}: `answer` looks like the gold answer: {cause}; --column answer=answer keeps this vote")
    return [gathering.finish() for gathering in gatherings.values()]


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
            return f"each id has one row and no text. To vote on samples, add --column text={samples}"
        disagreeing = 0
        for task in {task for task, _, _ in self._differing}:
            with Equivalence(task) as equivalence:
                for (own, found, given), count in self._differing.items():
                    disagreeing += count * (own == task and not is_correct(found, given, equivalence))
        if not disagreeing:
            return None
        return (
            f"it is constant for each id, and disagrees with {disagreeing:,} of {self._rows:,} texts. "
            "To vote on the texts, add --column gold=answer"
        )


def _list_of_texts(row: Row) -> str | None:
    cells = ((header, row.structure(header)) for header in row.headers if row.headers.count(header) == 1)
    return next((name for name, cell in cells if isinstance(cell, list) and cell and isinstance(cell[0], str)), None)


class _Gathering:
    """Collects one problem's traces."""

    def __init__(self, problem: RecordedProblem, method: str) -> None:
        self.problem, self._needs_tau, self._needs_weight = problem, method == "difficulty", method == "confidence"
        self.repeated: str | None = None  # Where a trace first has the τ and sample of an earlier one.
        self._names: set[tuple[object, ...]] = set()
        self._prompt: object = None
        self._seen: Counter[float] = Counter()
        self._prompt_opens_thinking = False
        self._never_closed: list[int] = []  # the traces that are all thinking, if the prompt opened it
        self._replies_at_once = False  # whether a trace ran to its end with no thinking
        self._cut_off: dict[int, str | None] = {}  # the answers that traces have if they were not thinking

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
        """In free text, a word such as `null` may be the answer."""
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
        raise row.error("there is no `tau`; name its column with --column tau=NAME, or use --vote majority")
    if tau is not None and not 0 < tau < math.inf:
        raise row.error(f"`tau` must be above 0, not {tau:g}")
    return tau or 1.0
