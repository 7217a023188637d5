"""Computes one run's rows of each table."""

import re
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from thermo_engine.evaluation.report import intervals
from thermo_engine.evaluation.report.intervals import Estimate, Scores
from thermo_engine.evaluation.report.outcomes import Outcomes, Sweep
from thermo_engine.evaluation.report.tables import Record
from thermo_engine.evaluation.report.votes import BETAS, THETAS, Votes, count_votes, cross_validated, stopped_early

_MAPS = ("layerwise", "headwise")
_MOST_LEVELS = 12  # With more, the column is not a scale of difficulty.


def findings(outcomes: Outcomes) -> dict[str, list[Record]]:
    sweeps, budget = outcomes.sweeps, outcomes.budget
    # Programs have no answers to compare, so they do not vote.
    votes = {} if outcomes.run.manifest.task == "code" else {name: count_votes(s) for name, s in sweeps.items()}
    pairs = list(_differences(outcomes, votes))
    ats = sweeps.get("ats")
    return {
        "pass_at_k": [
            {"method": name}
            | _cells("pass_at_1", intervals.mean(sweep.pass_at(1)))
            | _cells("pass_at_10", intervals.mean(sweep.pass_at(10)) if budget >= 10 else Estimate(None))
            | _cells("pass_at_all", intervals.mean(sweep.pass_at(budget)))
            for name, sweep in sweeps.items()
        ],
        "pass_curve": [
            {"method": name, "k": k} | _cells("pass_at_k", intervals.mean(sweep.pass_at(k)))
            for name, sweep in sweeps.items()
            for k in _ks(budget)
        ],
        "differences": [row for row in pairs if not _is_map_against_uniform(row)],
        "votes": [row for name in votes for row in _votes(sweeps[name], votes[name])],
        "theta_beta": [
            {"method": name, "theta": theta, "beta": beta, "accuracy": float(votes[name].grid[:, i, j].mean())}
            for name in votes
            if _varies_tau(sweeps[name])
            for i, theta in enumerate(THETAS)
            for j, beta in enumerate(BETAS)
        ],
        "by_tau": list(_by_tau(ats, list(range(len(outcomes.ids))))) if ats else [],
        "by_level": list(_by_level(outcomes, ats)) if ats else [],
        "maps": [row for row in pairs if _is_map_against_uniform(row)],
        "early_stop": [row for name in votes for row in _early_stops(sweeps[name], votes[name])],
        "traces": [_endings(sweep, answers=bool(votes)) for sweep in sweeps.values()],
    }


def _cells(key: str, estimate: Estimate) -> Record:
    return dict(zip((key, f"{key}_low", f"{key}_high"), estimate, strict=True))


def _compared(scores: Scores, baseline: Scores) -> Record:
    estimate = intervals.difference(scores, baseline)
    return _cells("difference", estimate) | {"verdict": estimate.verdict}


def _ks(budget: int) -> list[int]:
    steps = (first * 10**power for power in range(6) for first in (1, 2, 3, 5, 7))
    return [*(k for k in steps if k < budget), budget]


def _varies_tau(sweep: Sweep) -> bool:
    return len(set(sweep.taus)) > 1


def _is_map_against_uniform(row: Record) -> bool:
    return row["method"] in _MAPS and row["baseline"] == "ats"


def _differences(outcomes: Outcomes, votes: dict[str, Votes]) -> Iterator[Record]:
    sweeps = outcomes.sweeps
    metrics = {
        f"Pass@{k}": {name: sweep.pass_at(k) for name, sweep in sweeps.items()} for k in (1, 10) if k <= outcomes.budget
    }
    if votes:
        metrics["vote"] = {name: outcome.difficulty for name, outcome in votes.items()}
    for metric, scores in metrics.items():
        for baseline, method in combinations(sweeps, 2):
            if method not in _MAPS or baseline == "ats" or "ats" not in sweeps:
                names = {"metric": metric, "method": method, "baseline": baseline}
                yield names | _compared(scores[method], scores[baseline])


def _votes(sweep: Sweep, votes: Votes) -> Iterator[Record]:
    rules = {"majority": votes.majority}
    if _varies_tau(sweep):
        rules |= {"difficulty": votes.difficulty, "cross-validated": cross_validated(votes.grid)}
    for rule, scores in rules.items():
        row = {"method": sweep.method, "vote": rule} | _cells("accuracy", intervals.mean(scores))
        if rule == "majority":
            yield (
                row | _cells("difference", Estimate(None)) | {"verdict": None} | _cells("relative_gain", Estimate(None))
            )
        else:
            gain = intervals.relative_gain(scores, votes.majority)
            yield row | _compared(scores, votes.majority) | _cells("relative_gain", gain)


def _by_tau(sweep: Sweep, problems: list[int]) -> Iterator[Record]:
    correct, tokens, cut_off = sweep.correct[problems], sweep.tokens[problems], sweep.ended_by("length")[problems]
    for tau in sorted(set(sweep.taus)):
        traces = np.array(sweep.taus) == tau
        yield (
            {"tau": tau}
            | _cells("accuracy", intervals.mean(correct[:, traces].mean(axis=1)))
            | {"tokens": float(tokens[:, traces].mean()), "cut_off": float(cut_off[:, traces].mean())}
        )


def _by_level(outcomes: Outcomes, sweep: Sweep) -> Iterator[Record]:
    levels: dict[str, list[int]] = {}
    for index, id in enumerate(outcomes.ids):
        if (level := outcomes.run.problems[id].level) is not None:
            levels.setdefault(str(level), []).append(index)
    if len(levels) <= _MOST_LEVELS:
        for level in sorted(levels, key=lambda level: re.sub(r"\d+", lambda digits: digits[0].zfill(9), level)):
            for row in _by_tau(sweep, levels[level]):
                yield {"level": level, "problems": len(levels[level])} | row


def _early_stops(sweep: Sweep, votes: Votes) -> Iterator[Record]:
    whole = sweep.tokens.sum(axis=1).astype(float)
    replays = {"off": (votes.difficulty, whole)}
    replays |= {"exact": stopped_early(sweep, "exact"), "confident": stopped_early(sweep, "confident")}
    for early_stop, (right, tokens) in replays.items():
        yield (
            {"method": sweep.method, "early_stop": early_stop}
            | _cells("accuracy", intervals.mean(right))
            | {"tokens": float(tokens.mean()), "saving": float(whole.sum() / tokens.sum()) if tokens.any() else None}
        )


def _endings(sweep: Sweep, answers: bool) -> Record:
    unanswered = np.mean([mark.answer is None for marks in sweep.marks for mark in marks])
    return (
        {"method": sweep.method, "traces": sweep.tokens.size, "tokens": float(sweep.tokens.mean())}
        | _cells("cut_off", intervals.mean(sweep.ended_by("length").mean(axis=1)))
        | {"unanswered": float(unanswered) if answers else None, "errors": int(sweep.ended_by("error").sum())}
    )
