"""The report's tables: their columns, and how a row reads. Every form of the report is made from these."""

from dataclasses import dataclass
from typing import Any, Literal

Record = dict[str, Any]


@dataclass(frozen=True)
class Column:
    """A `share` or a `change` is a fraction in the data, with `KEY_low` and `KEY_high` if it has an interval."""

    key: str
    header: str
    kind: Literal["text", "number", "count", "share", "change", "times"] = "text"

    def show(self, row: Record) -> str:
        value = row[self.key]
        if value is None:
            return "-"
        if self.kind not in ("share", "change"):
            return {"text": "{}", "number": "{:g}", "count": "{:,.0f}", "times": "{:.2f}×"}[self.kind].format(value)
        form = "+z.1f" if self.kind == "change" else "z.1f"
        low, high = row.get(f"{self.key}_low"), row.get(f"{self.key}_high")
        return f"{100 * value:{form}}" + ("" if low is None else f" [{100 * low:{form}}, {100 * (high or 0):{form}}]")


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    columns: tuple[Column, ...]
    brief: bool = True  # Whether the terminal shows it. The long ones are the data of the page's charts.

    def shown_columns(self, rows: list[Record], several_runs: bool) -> list[Column]:
        columns = [Column("run", "run"), *self.columns] if several_runs else self.columns
        return [column for column in columns if any(row[column.key] is not None for row in rows)]


_METHOD, _VERDICT = Column("method", "method"), Column("verdict", "verdict")
_ACCURACY, _TOKENS = Column("accuracy", "accuracy %", "share"), Column("tokens", "mean tokens", "count")
_DIFFERENCE = Column("difference", "points", "change")
_TAU, _CUT_OFF = Column("tau", "τ", "number"), Column("cut_off", "cut off %", "share")
_PAIR = (Column("metric", "measure"), _METHOD, Column("baseline", "against"), _DIFFERENCE, _VERDICT)

TABLES = {
    "pass_at_k": Table(
        "Pass@K",
        "The chance that K of a problem's traces include a right one, in percent. "
        "Brackets hold 95% intervals, by bootstrap over problems.",
        (
            _METHOD,
            Column("pass_at_1", "Pass@1", "share"),
            Column("pass_at_10", "Pass@10", "share"),
            Column("pass_at_all", "Pass@all", "share"),
        ),
    ),
    "pass_curve": Table(
        "Pass@K by K",
        "Each method's Pass@K as K grows to the whole budget.",
        (_METHOD, Column("k", "K", "count"), Column("pass_at_k", "Pass@K", "share")),
        brief=False,
    ),
    "differences": Table(
        "Differences between methods",
        "Paired on the same problems. Each interval is 95% on its own, so one in twenty excludes 0 by chance.",
        _PAIR,
    ),
    "votes": Table(
        "Majority against difficulty-induced voting",
        "Points and relative gain are against the same method's majority. With cross-validation, θ and β are chosen "
        "without the problems on which they are scored.",
        (
            _METHOD,
            Column("vote", "vote"),
            _ACCURACY,
            _DIFFERENCE,
            Column("relative_gain", "relative gain %", "change"),
            _VERDICT,
        ),
    ),
    "theta_beta": Table(
        "The sweep of θ and β",
        "Difficulty-induced accuracy on all problems. The best cell flatters, as it is chosen on what it is scored on: "
        "quote the cross-validated figure.",
        (_METHOD, Column("theta", "θ", "number"), Column("beta", "β", "number"), _ACCURACY),
        brief=False,
    ),
    "by_tau": Table(
        "Accuracy and tokens by τ",
        "The traces of ats, one by one, with no vote.",
        (_TAU, _ACCURACY, _TOKENS, _CUT_OFF),
    ),
    "by_level": Table(
        "Accuracy and tokens by difficulty level",
        "The traces of ats, by the level that the data gives each problem.",
        (Column("level", "level"), Column("problems", "problems", "count"), _TAU, _ACCURACY, _TOKENS),
        brief=False,
    ),
    "maps": Table(
        "Layer-wise and head-wise against uniform τ",
        "A τ drawn for each layer or each head, against ats, whose τ is the same everywhere.",
        _PAIR,
    ),
    "early_stop": Table(
        "Early stop",
        "The default vote, replayed one trace at a time. A live run saves less, as its traces run side by side.",
        (
            _METHOD,
            Column("early_stop", "early stop"),
            _ACCURACY,
            Column("tokens", "tokens a problem", "count"),
            Column("saving", "fewer by", "times"),
        ),
    ),
    "traces": Table(
        "How traces ended",
        "A trace that is cut off by the length limit seldom has an answer, and counts as wrong if it has none.",
        (
            _METHOD,
            Column("traces", "traces", "count"),
            _TOKENS,
            _CUT_OFF,
            Column("unanswered", "no answer %", "share"),
            Column("errors", "errors", "count"),
        ),
    ),
}
