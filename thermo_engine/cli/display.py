"""One prompt's result, for a person to read."""

from collections import Counter
from itertools import groupby

from rich.text import Text

from thermo_engine.api.results import Result, Trace
from thermo_engine.cli.terminal import print_table, print_vote, safe, stdout
from thermo_engine.tags import THINK_CLOSE

_ANSWERS_PER_ROW = 3
_ANSWER_WIDTH = 40  # In a terminal.


def print_result(result: Result, *, titled: bool) -> None:
    """With a vote among several traces, the reply of one that won. Otherwise, every reply."""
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
