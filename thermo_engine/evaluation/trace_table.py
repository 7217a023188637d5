"""Reads and grades a table of traces from any program, so that a report can treat it as it does a run."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from thermo_engine.answers import Equivalence, Task
from thermo_engine.errors import InputError, option
from thermo_engine.evaluation.grades import Grade, GradedTraces, mean_logprob
from thermo_engine.evaluation.judge import Judge, spelt
from thermo_engine.evaluation.manifest import Problem
from thermo_engine.readers import TRACE_ROLES, ColumnFlags, Columns, Row, TraceGroup, TraceRow, read_traces, traces_once
from thermo_engine.readers.golds import Gold, resolve_golds, warn_if_rarely_matched
from thermo_engine.readers.rows import column_option
from thermo_engine.readers.tables import given_rows

_ROLES = {**TRACE_ROLES, **{name: (name,) for name in ("correct", "weight", "level")}}
_ONLY_METHOD = "traces"  # The name of the method in a table that names none.
_EXAMPLE = "{'id': 'p1', 'method': 'mine', 'n_tokens': 120, 'answer': '2', 'correct': True}"


@dataclass(kw_only=True)
class GradedTable(GradedTraces):
    """A grade's `offset` is its place in `texts`."""

    texts: list[str] = field(default_factory=list)

    def text_of(self, grade: Grade) -> str:
        return self.texts[grade.offset]


class _Trace(NamedTuple):
    """What is kept of a trace, so that its tokens and their measures need not stay in memory."""

    text: str
    answer: Any
    correct: bool | None  # If the row says so itself.
    variant: tuple[float, float | None]  # Its τ and temperature.
    ending: str
    n_tokens: int
    mean_logprob: float | None
    weight: float | None


class _Entry(NamedTuple):
    """A row, before the whole table has shown how its gold answers are to be read."""

    where: str
    problem: Problem
    method: str
    gold: Gold | None  # None if the row has verdicts of its own.
    given_gold: Any  # For the user's own `grade`, which alone knows what a gold answer should look like.
    has_answers: bool
    traces: list[_Trace]


def grade_table(source: Any, judge: Judge, task: Task | None, column: ColumnFlags, encoding: str | None) -> GradedTable:
    """`source` is a file, or rows in memory. Every row is checked before any is graded."""
    columns, reader = Columns(_ROLES, column), _Reader(judge, task)
    if isinstance(source, str | os.PathLike):
        entries = read_traces(source, columns, encoding, reader.read)
    else:
        entries = traces_once(given_rows(source, columns, "traces", _EXAMPLE), reader.read)
    golds = [entry.gold for entry in entries if entry.gold]
    resolved = iter([entry.given_gold for entry in entries if entry.gold] if judge.grade else resolve_golds(golds))
    table = GradedTable(task=reader.task, variants={}, problems={}, votes=any(entry.has_answers for entry in entries))
    with Equivalence(reader.task) as equivalence:
        grader = _Grader(table, judge, equivalence)
        for entry in entries:
            grader.add(entry, next(resolved) if entry.gold else None)
    _check_weights(table)
    if len(golds) == len(entries):
        graded = ((f"problem {g.id}", table.problems[g.id].gold or "", g.answer, g.correct) for g in table.grades)
        warn_if_rarely_matched(f"`{golds[0].column}`", graded)
    return table


class _Reader:
    """Finds each row's answers and weights. Unless the task is given, the first row sets it."""

    def __init__(self, judge: Judge, task: Task | None) -> None:
        self.task: Task = task or "math"
        self._judge, self._given_task = judge, task
        self._has_tau: dict[str, bool] = {}  # By method.
        self._spellings: dict[str, str] = {}  # Each method's name, by what a slip of the hand leaves of it.

    def read(self, group: TraceGroup) -> _Entry:
        row = group.row
        if (id_ := group.id) is None:
            raise row.missing("id")
        if not (method := (row.text("method") or "").strip()) and row.has("method"):
            raise row.missing("method")
        first = self._spellings.setdefault(unicodedata.normalize("NFKC", method).casefold().rstrip("."), method)
        if first != method:
            raise row.error(f"the method {method!r} may be {first!r}; spell one method one way, or rename the other")
        has_gold = row.value("gold") is not None and (row.column("gold") != "answer" or group.layout != "trace")
        gold = row.value("gold") if has_gold else None
        self._follow_task(group, gold)
        has_texts = all(trace.row.has("text") for trace in group.traces)
        is_judged = all(trace.row.has("correct") for trace in group.traces) and not (
            self._judge.extract or self._judge.grade or (has_texts and has_gold and not row.has("answer"))
        )
        if not (is_judged or has_texts or has_gold or row.is_named("gold")):
            raise row.missing("gold" if row.has("correct") else "correct")
        to_grade = None if is_judged else group.gold(self.task)
        prompt, shown = row.value("prompt"), row.text("gold") if isinstance(gold, str | int | float) else None
        problem = Problem(id_, prompt if isinstance(prompt, list) else str(prompt or ""), shown, row.text("level"))
        names = {"id": id_, "method": method or _ONLY_METHOD}
        started = (trace for trace in group.traces if trace.is_finished or trace.n_tokens != 0)
        traces = [self._trace(trace, group, names, is_judged) for trace in started]
        given = to_grade.text if to_grade and isinstance(gold, str | None) else gold
        return _Entry(row.where, problem, names["method"], to_grade, given, not is_judged or row.has("answer"), traces)

    def _follow_task(self, group: TraceGroup, gold: object) -> None:
        if self._given_task:
            return
        if group.place == 0:
            self.task = group.task or ("choice" if re.fullmatch(r"\(?[A-Z]\)?", str(gold)) else "math")
        elif group.task not in (None, self.task):
            raise group.row.error(f"the task is {group.task}, but {self.task} in the first row; give {option('task')}")

    def _trace(self, trace: TraceRow, group: TraceGroup, names: dict[str, str], is_judged: bool) -> _Trace:
        row, correct = trace.row, None
        if is_judged:
            answer = _own_answer(row)
            if row.flag("correct") is None and answer is not None:
                raise row.missing("correct")
            correct = bool(row.flag("correct"))
        elif row.has("text"):
            answer = self._judge.answer(trace, self.task, group.options(self.task))
        elif row.has("answer") and not self._judge.extract:
            answer = _own_answer(row)
        else:
            raise row.missing("text")
        tau = trace.tau
        if self._has_tau.setdefault(names["method"], tau is not None) != (tau is not None):
            raise row.error(f"only some traces of {names['method']} have a `tau`; give it for all, or for none")
        if (n_tokens := trace.n_tokens) is None:
            raise row.missing("n_tokens")
        tau, logprobs = tau or 1.0, trace.logprobs
        ending = "cancelled" if not trace.is_finished else "length" if trace.is_cut_off else trace.ending or "stop"
        if self._judge.weight:
            read = {"text": trace.text, "answer": spelt(answer), "tau": tau, "n_tokens": n_tokens, "logprobs": logprobs}
            weight: float | None = self._judge.weigh(row.as_dict() | names | read | {"finish_reason": ending})
        else:
            weight = _weight(row)
        variant = tau, row.number("temperature")
        return _Trace(trace.text, answer, correct, variant, ending, n_tokens, mean_logprob(logprobs), weight)


class _Grader:
    """Fills a table, a row at a time."""

    def __init__(self, table: GradedTable, judge: Judge, equivalence: Equivalence) -> None:
        self._table, self._judge, self._equivalence = table, judge, equivalence
        self._variants: dict[Hashable, int] = {}
        self._samples: Counter[Hashable] = Counter()
        self._pools: dict[Hashable, int] = {}

    def add(self, entry: _Entry, gold: Any) -> None:
        """With no `gold`, the row's own answers and verdicts are taken as they are."""
        table, id_ = self._table, entry.problem.id
        problem = entry.problem if gold is None else replace(entry.problem, gold=str(gold))
        first = table.problems.setdefault(id_, problem)
        if first.gold and problem.gold and not self._equivalence.same(first.gold, problem.gold):
            raise InputError(
                f"{entry.where}: the id {id_!r} has another gold answer earlier; give each problem its own"
            )
        for trace in entry.traces:
            answer, variant = spelt(trace.answer), self._variant(entry.method, *trace.variant)
            correct, key = trace.correct, cast(Hashable, answer)
            if gold is not None:
                correct = self._judge.is_right(trace.answer, gold, trace.text, self._equivalence)
                key = answer and self._equivalence.key(answer)
            votes = answer is not None and trace.ending != "cancelled"
            pool = self._pools.setdefault(key, len(self._pools)) if votes else None
            slot = id_, entry.method, variant, self._samples[id_, entry.method, variant]
            self._samples[slot[:3]] += 1
            grade = Grade(*slot, answer, bool(correct), pool, trace.ending, trace.n_tokens, len(table.texts))
            table.grades.append(
                grade._replace(ungraded=correct is None, mean_logprob=trace.mean_logprob, weight=trace.weight)
            )
            table.texts.append(trace.text)

    def _variant(self, method: str, tau: float, temperature: float | None) -> int:
        variants = self._table.variants.setdefault(method, [])
        if (place := self._variants.setdefault((method, tau, temperature), len(variants))) == len(variants):
            variants.append({"tau": tau, "temperature": temperature})
        return place


def _own_answer(row: Row) -> str | None:
    return None if row.says_missing("answer") or (answer := row.answer("answer")) == "ERR" else answer


def _weight(row: Row) -> float | None:
    if (weight := row.number("weight")) is not None and weight < 0:
        raise row.error(
            f"`{row.column('weight')}` must be 0 or more, not {weight:g}; for a log-probability, take its exp"
        )
    return weight


def _check_weights(table: GradedTable) -> None:
    """A method may have no weights, and then votes by majority, but a default would distort the others' weights."""
    weighted = {grade.method for grade in table.grades if grade.weight is not None}
    for grade in table.grades:
        if grade.weight is None and grade.answer is not None and grade.method in weighted:
            raise InputError(
                f"a trace of {grade.method} on problem {grade.id} has no weight, and others of that method do; "
                f"give it one, or ignore them all with {column_option('weight')}"
            )
