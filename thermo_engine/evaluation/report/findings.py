"""Computes one run's rows of each table."""

import re
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from thermo_engine.evaluation.report import intervals
from thermo_engine.evaluation.report.intervals import Estimate, Scores
from thermo_engine.evaluation.report.outcomes import (
    BETAS,
    THETAS,
    Outcomes,
    Sweep,
    Votes,
    count_votes,
    cross_validated,
    stopped_early,
)
from thermo_engine.evaluation.report.tables import Record
from thermo_engine.voting import VoteRule

_MAPS = ("layerwise", "headwise")
_METRICS = ("Pass@1", "Pass@10", "vote", "difficulty vote", "confidence vote")
_MAX_LEVELS = 12  # With more, the column is not a scale of difficulty.


def votes_of(outcomes: Outcomes) -> dict[str, Votes]:
    """By method. Programs have no answers to compare, so they do not vote."""
    if outcomes.run.manifest.task == "code":
        return {}
    return {name: count_votes(sweep) for name, sweep in outcomes.sweeps.items()}


def findings(outcomes: Outcomes, votes: dict[str, Votes]) -> dict[str, list[Record]]:
    sweeps, manifest = outcomes.sweeps, outcomes.run.manifest
    pairs = list(_differences(outcomes, votes))
    swept = [s for name, s in sweeps.items() if name == "ats" or (name in manifest.own_methods and _tau_groups(s)[1:])]
    rule = VoteRule(stop_confidence=manifest.early_stop_confidence)
    return {
        "pass_at_k": [
            {"method": name}
            | cells("pass_at_1", intervals.mean(sweep.pass_at(1)))
            | cells("pass_at_10", intervals.mean(sweep.pass_at(10)) if len(sweep.slots) >= 10 else Estimate(None))
            | cells("pass_at_all", intervals.mean(sweep.pass_at(len(sweep.slots))))
            for name, sweep in sweeps.items()
        ],
        "pass_curve": [
            {"method": name, "k": k} | cells("pass_at_k", intervals.mean(sweep.pass_at(k)))
            for name, sweep in sweeps.items()
            for k in _ks(len(sweep.slots))
        ],
        "differences": [row for row in pairs if not _is_map_against_uniform(row)],
        "votes": [row for name in votes for row in _votes(sweeps[name], votes[name])],
        "theta_beta": [
            {"method": name, "theta": theta, "beta": beta, "accuracy": float(votes[name].grid[:, i, j].mean())}
            for name in votes
            if sweeps[name].varies_tau
            for i, theta in enumerate(THETAS)
            for j, beta in enumerate(BETAS)
        ],
        "by_tau": [row for sweep in swept for row in _by_tau(sweep, list(range(len(outcomes.ids))))],
        "by_level": [row for sweep in swept for row in _by_level(outcomes, sweep)],
        "maps": [row for row in pairs if _is_map_against_uniform(row)],
        "early_stop": [row for name in votes for row in _early_stops(sweeps[name], votes[name], rule)],
        "traces": [_endings(sweep, answers=bool(votes)) for sweep in sweeps.values()],
    }


def cells(key: str, estimate: Estimate) -> Record:
    return dict(zip((key, f"{key}_low", f"{key}_high"), estimate, strict=True))


def _compared(scores: Scores, baseline: Scores) -> Record:
    estimate = intervals.difference(scores, baseline)
    return cells("difference", estimate) | {"verdict": estimate.verdict}


def _ks(budget: int) -> list[int]:
    steps = (first * 10**power for power in range(6) for first in (1, 2, 3, 5, 7))
    return [*(k for k in steps if k < budget), budget]


def _is_map_against_uniform(row: Record) -> bool:
    return row["method"] in _MAPS and row["baseline"] == "ats"


def shared_measures(
    sweep: Sweep, votes: Votes | None, other: Sweep, other_votes: Votes | None
) -> Iterator[tuple[Record, Scores, Scores]]:
    """Each measure that two methods both have, with their scores. A vote has the same rule on both sides."""
    for k in (1, 10):
        if k <= min(len(sweep.slots), len(other.slots)):
            yield {"metric": f"Pass@{k}", "rule": None}, sweep.pass_at(k), other.pass_at(k)
    if votes and other_votes:
        yield {"metric": "vote", "rule": "majority"}, votes.majority, other_votes.majority
        if sweep.varies_tau and other.varies_tau:
            yield {"metric": "difficulty vote", "rule": "difficulty"}, votes.difficulty, other_votes.difficulty
        if votes.confidence is not None and other_votes.confidence is not None:
            yield {"metric": "confidence vote", "rule": "confidence"}, votes.confidence, other_votes.confidence


def _differences(outcomes: Outcomes, votes: dict[str, Votes]) -> list[Record]:
    sweeps, rows = outcomes.sweeps, []
    for baseline, method in combinations(sweeps, 2):
        if method not in _MAPS or baseline == "ats" or "ats" not in sweeps:
            measures = shared_measures(sweeps[method], votes.get(method), sweeps[baseline], votes.get(baseline))
            names = {"method": method, "baseline": baseline}
            rows += [measure | names | _compared(scores, other) for measure, scores, other in measures]
    return sorted(rows, key=lambda row: _METRICS.index(row["metric"]))


def _votes(sweep: Sweep, votes: Votes) -> Iterator[Record]:
    rules = {"majority": votes.majority}
    if sweep.varies_tau:
        rules |= {"difficulty": votes.difficulty, "cross-validated": cross_validated(votes.grid)}
    if votes.confidence is not None:
        rules["confidence"] = votes.confidence
    for rule, scores in rules.items():
        row = {"method": sweep.method, "vote": rule} | cells("accuracy", intervals.mean(scores))
        if rule == "majority":
            yield (
                row | cells("difference", Estimate(None)) | {"verdict": None} | cells("relative_gain", Estimate(None))
            )
        else:
            gain = intervals.relative_gain(scores, votes.majority)
            yield row | _compared(scores, votes.majority) | cells("relative_gain", gain)


def _tau_groups(sweep: Sweep) -> list[tuple[float, int | None, list[int]]]:
    """Each distinct τ or map: its mean, a map's first place among the variants, and the variants that have it."""
    groups: dict[tuple[float, str], list[int]] = {}
    for place, variant in enumerate(sweep.variants):
        groups.setdefault((variant["tau"], str(variant.get("tau_map", ""))), []).append(place)
    found = [(tau, places[0] if tau_map else None, places) for (tau, tau_map), places in groups.items()]
    return sorted(found, key=lambda group: group[0])


def _by_tau(sweep: Sweep, problems: list[int]) -> Iterator[Record]:
    correct, tokens, cut_off = sweep.correct[problems], sweep.tokens[problems], sweep.ended_by("length")[problems]
    for tau, tau_map, variants in _tau_groups(sweep):
        traces = np.isin([slot.variant for slot in sweep.slots], variants)
        yield (
            {"method": sweep.method, "tau": tau, "map": tau_map}
            | cells("accuracy", intervals.mean(correct[:, traces].mean(axis=1)))
            | {"tokens": float(tokens[:, traces].mean()), "cut_off": float(cut_off[:, traces].mean())}
        )


def _by_level(outcomes: Outcomes, sweep: Sweep) -> Iterator[Record]:
    levels: dict[str, list[int]] = {}
    for index, id in enumerate(outcomes.ids):
        if (level := outcomes.run.problems[id].level) is not None:
            levels.setdefault(str(level), []).append(index)
    if len(levels) <= _MAX_LEVELS:
        for level in sorted(levels, key=lambda level: re.sub(r"\d+", lambda digits: digits[0].zfill(9), level)):
            for row in _by_tau(sweep, levels[level]):
                yield {"level": level, "problems": len(levels[level])} | row


def _early_stops(sweep: Sweep, votes: Votes, rule: VoteRule) -> Iterator[Record]:
    whole = sweep.tokens.sum(axis=1).astype(float)
    replays = {"off": (votes.difficulty, whole)}
    replays |= {"exact": stopped_early(sweep, "exact", rule), "confident": stopped_early(sweep, "confident", rule)}
    for early_stop, (right, tokens) in replays.items():
        yield (
            {"method": sweep.method, "early_stop": early_stop}
            | cells("accuracy", intervals.mean(right))
            | {"tokens": float(tokens.mean()), "saving": float(whole.sum() / tokens.sum()) if tokens.any() else None}
        )


def _endings(sweep: Sweep, answers: bool) -> Record:
    unanswered = np.mean([mark.answer is None for marks in sweep.marks for mark in marks])
    return (
        {"method": sweep.method, "traces": sweep.tokens.size, "tokens": float(sweep.tokens.mean())}
        | cells("cut_off", intervals.mean(sweep.cut_off))
        | {"unanswered": float(unanswered) if answers else None, "errors": int(sweep.ended_by("error").sum())}
    )
