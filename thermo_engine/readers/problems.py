"""Gathers recorded traces by problem, with what a vote needs of each."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

from thermo_engine.answers import Equivalence, Task, extract_answer, is_correct
from thermo_engine.answers.choices import Choices
from thermo_engine.errors import InputError, option
from thermo_engine.readers.rows import ColumnFlags, Columns, Row, column_option
from thermo_engine.readers.text_files import Source, name_of
from thermo_engine.readers.traces import TRACE_ROLES, TraceGroup, TraceRow, read_traces
from thermo_engine.thinking import THINK_CLOSE, THINK_OPEN
from thermo_engine.voting.rules import Difficulty, TraceFacts, VoteRule


class RecordedTrace(NamedTuple):
    """What a vote needs of one trace."""

    tau: float
    sample: int
    answer: str | None
    finished: bool
    n_tokens: int | None
    weight: float | None  # What the vote's rule gave it.


@dataclass(frozen=True)
class RecordedProblem:
    """The traces that vote together. `method` is the sweep's name in a run folder."""

    id: str
    method: str | None
    task: Task
    traces: list[RecordedTrace]


_Key = tuple[str, str | None]  # An id and a method.

# What a trace shows about thinking. R1 writes no opening tag, so only a problem's traces together can tell.
_Sign = Literal["opened by the prompt", "replies at once", "no closing tag", "cut off", None]


class _Reading(NamedTuple):
    """A trace, before the others of its problem have been seen."""

    trace: RecordedTrace  # Its sample is -1 if the file gives none.
    sign: _Sign
    answer_unless_thinking: str | None


def read_problems(
    path: Source,
    task: Task | None = None,
    rule: VoteRule = Difficulty(),  # noqa: B008 (It is frozen.)
    column: ColumnFlags = None,
    encoding: str | None = None,
) -> list[RecordedProblem]:
    """With no `task`, it is the file's own, or math. The `rule` decides which columns are needed."""
    columns, gold_check = Columns(TRACE_ROLES, column), _GoldCheck()
    tasks: dict[_Key, Task] = {}
    questions: dict[_Key, int] = {}

    def read(group: TraceGroup) -> tuple[_Key, list[_Reading]]:
        if (id_ := group.id) is None:
            raise group.row.missing("id")
        key = id_, (group.row.text("method") or "").strip() or None
        own_task = tasks.setdefault(key, task or group.task or "math")
        if group.layout != "trace" and questions.setdefault(key, question := _question(group.row)) != question:
            raise group.row.error(f"the id {id_!r} was already used for another prompt or gold answer")
        options = group.options(own_task)
        if group.layout != "result" and "answer" not in columns.named:
            for trace in group.traces:
                gold_check.add(id_, trace, own_task, options)
        return key, [_read(trace, group, own_task, options, rule) for trace in group.traces]

    readings: dict[_Key, list[_Reading]] = defaultdict(list)
    for key, own in read_traces(path, columns, encoding, read):
        readings[key] += own
    if cause := gold_check.suspicion():
        raise InputError(
            f"{name_of(path)}: `answer` looks like the gold answer: {cause}. "
            f"To vote on it all the same, add {column_option('answer', 'answer')}"
        )
    return [RecordedProblem(*key, tasks[key], _settled(own)) for key, own in readings.items()]


def _question(row: Row) -> int:
    """A hash of what was asked. A conversation may go on with the reply, so only its first question counts."""
    prompt = row.value("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        prompt = next((m.get("content") for m in prompt if isinstance(m, dict) and m.get("role") == "user"), None)
    return hash(str((prompt, None if row.is_named("answer") else row.value("gold"))))


def _read(trace: TraceRow, group: TraceGroup, task: Task, options: Choices, rule: VoteRule) -> _Reading:
    row, plain = trace.row, None
    sign: _Sign = None
    if not row.has("text", "answer"):
        raise row.missing("text", "answer")
    # In free text, a word such as `null` may be an answer.
    has_answer = row.value("answer") is not None and (task == "text" or not row.says_missing("answer"))
    # `generate` knew whether its prompt opened a thinking block, so its verdict of no answer stands too.
    has_voted = group.layout == "result" and group.row.value("vote") is not None and row.has("answer")
    if not row.has("text") or ((has_answer or has_voted) and group.task in (None, task)):
        answer = row.answer("answer") if has_answer else None
    else:
        answer, sign = trace.answer(task, options), _sign(trace)
        if sign == "cut off":
            plain = extract_answer(trace.text, task, truncated=True, options=options)
    tau = _tau(trace, is_needed="tau" in rule.needs and group.layout != "samples" and bool(trace.text or has_answer))
    sample, n_tokens = row.count("sample"), trace.n_tokens
    weight = rule.weigh(_facts(trace, tau, n_tokens, rule)) if trace.is_finished else None
    answer = None if answer == "ERR" or trace.ending == "error" else answer
    recorded = RecordedTrace(tau, -1 if sample is None else sample, answer, trace.is_finished, n_tokens, weight)
    return _Reading(recorded, sign, plain)


def _sign(trace: TraceRow) -> _Sign:
    if THINK_CLOSE in trace.text:
        return None if THINK_OPEN in trace.text else "opened by the prompt"
    if trace.starts_in_thinking is not None:
        return None
    if trace.ending in ("stop", "end_turn") and THINK_OPEN not in trace.text:
        return "replies at once"
    return "cut off" if trace.is_cut_off else None if trace.ending else "no closing tag"


def _settled(readings: list[_Reading]) -> list[RecordedTrace]:
    """A problem's traces, with a number for each sample, and the answers that they have given what the others show."""
    signs = {reading.sign for reading in readings}
    seen: Counter[float] = Counter()
    traces = []
    for trace, sign, plain in readings:
        if "opened by the prompt" in signs:
            trace = trace._replace(answer=None) if sign == "no closing tag" else trace
        elif "replies at once" in signs and sign == "cut off":
            trace = trace._replace(answer=plain)
        traces.append(trace._replace(sample=seen[trace.tau]) if trace.sample < 0 else trace)
        seen[trace.tau] += 1
    return traces


def _tau(trace: TraceRow, is_needed: bool) -> float:
    row, tau = trace.row, trace.tau
    if tau is None and is_needed:
        if row.has("tau"):
            raise row.missing("tau")
        raise row.error(
            "there is no `tau`; "
            f"name its column with {column_option('tau', 'NAME')}, or use {option('vote', 'majority')}"
        )
    return tau or 1.0


def _facts(trace: TraceRow, tau: float, n_tokens: int | None, rule: VoteRule) -> TraceFacts:
    logprobs = trace.logprobs if "mean_logprob" in rule.needs else []
    if logprobs is None and (trace.text or not trace.row.has("text")):
        raise trace.row.error(
            f"{option('vote', rule.name)} needs `logprobs`, as `generate --logprobs` writes them, "
            f"or `mean_logprob`; name the column with {column_option('logprobs', 'NAME')}"
        )
    if n_tokens is None and "n_tokens" in rule.needs:
        raise trace.row.missing("n_tokens")
    return TraceFacts.of(tau, n_tokens or 0, logprobs)


class _GoldCheck:
    """Watches for signs that the `answer` of each trace is the problem's answer, and not the trace's."""

    def __init__(self) -> None:
        self._by_id: dict[str, str | None] = {}
        self._rows = 0
        self._varies = False
        self._differing: Counter[tuple[Task, str, str]] = Counter()  # A text's answer, and its row's `answer`.
        self._unread_list: str | None = None  # A column that may hold the samples.
        self._are_questions = False

    def add(self, id_: str, trace: TraceRow, task: Task, options: Choices) -> None:
        row = trace.row
        if self._varies:
            return
        given = None if row.says_missing("answer") else row.answer("answer")
        self._varies = self._by_id.setdefault(id_, given) != given
        if given is None:
            return
        self._rows += 1
        if not row.has("text"):
            self._are_questions |= row.has("prompt") and not row.has("tau")
            self._unread_list = self._unread_list or _list_of_texts(row)
        elif (found := trace.answer(task, options)) not in (None, given):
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
