"""How the votes over a method's traces come out: under each rule, each θ and β, and each early stop."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from thermo_engine.answers import Equivalence
from thermo_engine.evaluation.grades import Grade
from thermo_engine.evaluation.intervals import Scores
from thermo_engine.evaluation.report.outcomes import MethodGrades, Outcomes
from thermo_engine.voting import RULES, EarlyStop, VoteRule, VoteTracker
from thermo_engine.voting.rules import Difficulty, Majority, Weighted
from thermo_engine.voting.tally import Tally, Voter, make_voters

THETAS = tuple(step / 10 for step in range(11))
BETAS = (0.0, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 5.0, 10.0)
DEFAULT = THETAS.index(VoteRule.theta), BETAS.index(VoteRule.beta)
FOLDS = 10


@dataclass(frozen=True)
class Votes:
    """Whether each problem's vote is right."""

    by_rule: dict[str, Scores]  # Under each rule that the method's traces have the facts for.
    grid: Scores | None  # Difficulty-induced, if τ varies: [problems, θ, β].

    @property
    def majority(self) -> Scores:
        return self.by_rule[Majority.name]

    @property
    def default(self) -> Scores:
        return self.by_rule.get(Difficulty.name, self.majority)


def votes_of(outcomes: Outcomes) -> dict[str, Votes]:
    """Each method's votes. If any has weights of its own, all have a weighted vote, in which the default is 1."""
    if not outcomes.run.votes:
        return {}
    is_weighted = any(grade.weight is not None for grade in outcomes.run.grades)
    return {name: _count(sweep, is_weighted) for name, sweep in outcomes.sweeps.items()}


def _count(sweep: MethodGrades, is_weighted: bool) -> Votes:
    has_logprobs = any(grade.mean_logprob is not None for grades in sweep.grades for grade in grades)
    known = {"tau": sweep.varies_tau, "n_tokens": True, "mean_logprob": has_logprobs}
    rules = [rule() for rule in RULES.values() if all(known[fact] for fact in rule.needs)]
    by_rule = {
        rule.name: np.array([_is_right_under(rule, sweep, grades) for grades in sweep.grades], float)
        for rule in [*rules, *([Weighted()] if is_weighted else [])]
    }
    grid = np.array([_grid(sweep, grades) for grades in sweep.grades], float) if sweep.varies_tau else None
    return Votes(by_rule, grid)


def _voters_of(sweep: MethodGrades, grades: list[Grade], rule: VoteRule) -> list[Voter]:
    return _voters(tuple(sweep.taus(grades)), tuple(grade.sample for grade in grades), rule)


_voters = lru_cache(maxsize=64)(make_voters)  # In a run, every problem has the same.


def _is_right_under(rule: VoteRule, sweep: MethodGrades, grades: list[Grade]) -> bool:
    voters = _voters_of(sweep, grades, rule)
    if isinstance(rule, Weighted):
        weights = [grade.weight for grade in grades]
    else:
        weights = [*map(rule.weigh, map(Grade.facts, grades, sweep.taus(grades)))]
    return _is_right(grades, _tally(_pools(grades, voters), [*map(Voter.weighing, voters, weights)], rule).winner)


def _grid(sweep: MethodGrades, grades: list[Grade]) -> list[list[bool]]:
    rule = Difficulty()
    pools = _pools(grades, _voters_of(sweep, grades, rule))
    tallies = [_tally(pools, _voters_of(sweep, grades, Difficulty(beta=beta)), rule) for beta in BETAS]
    return [[_is_right(grades, tally.ranking_under(theta).leader) for tally in tallies] for theta in THETAS]


def _finished(grades: list[Grade]) -> dict[int, Grade]:
    """By their places. A cancelled trace has no part in a vote, not even as one that gave no answer."""
    return {index: grade for index, grade in enumerate(grades) if grade.finish_reason != "cancelled"}


def _pools(grades: list[Grade], voters: Sequence[Voter]) -> dict[int | None, list[int]]:
    """The traces with each answer, by rank. A pool goes by its first trace to launch, whose answer the vote shows."""
    members = defaultdict(list)
    for index in sorted(_finished(grades), key=lambda index: voters[index].rank):
        members[grades[index].pool].append(index)
    return {
        None if pool is None else min(traces, key=lambda index: voters[index].position): traces
        for pool, traces in members.items()
    }


def _tally(pools: dict[int | None, list[int]], voters: Sequence[Voter], rule: VoteRule) -> Tally:
    tally = Tally(rule)
    for pool, traces in pools.items():
        tally.add(pool, [voters[index] for index in traces])
    return tally


def _is_right(grades: list[Grade], winner: int | None) -> bool:
    return winner is not None and grades[winner].correct


def best_pair(grid: Scores) -> tuple[int, int]:
    """The places of the θ and β that get most problems right. Of equals, the nearest to the default."""
    totals = grid.sum(axis=0)
    theta, beta = min(np.argwhere(totals == totals.max()), key=lambda pair: np.abs(pair - DEFAULT).sum())
    return int(theta), int(beta)


def cross_validated(grid: Scores) -> Scores:
    """Each problem's outcome under the θ and β that are best on the folds that do not hold it."""
    folds = np.random.default_rng(0).permutation(len(grid)) % FOLDS
    scores = np.zeros(len(grid))
    for fold in range(FOLDS):
        theta, beta = best_pair(grid[folds != fold])
        scores[folds == fold] = grid[folds == fold, theta, beta]
    return scores


def stopped_early(sweep: MethodGrades, early_stop: EarlyStop, rule: VoteRule) -> tuple[Scores, Scores]:
    """Replays the default vote one trace at a time: whether each problem's is right, and the tokens that it took."""
    right, tokens = np.zeros(len(sweep.grades)), np.zeros(len(sweep.grades))
    with Equivalence("text") as equivalence:  # The answers are pooled already, so a pool's number can stand for them.
        for problem, grades in enumerate(sweep.grades):
            ballots = {
                index: None if each.pool is None else str(each.pool) for index, each in _finished(grades).items()
            }
            tracker = VoteTracker(sweep.taus(grades), [grade.sample for grade in grades], rule, equivalence, early_stop)
            tokens[problem] = sum(grades[index].n_tokens for index in tracker.replay(ballots))
            right[problem] = _is_right(grades, tracker.winning_trace())
    return right, tokens
