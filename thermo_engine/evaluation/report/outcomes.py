"""The part of a run on which its methods can be compared, and how votes over those traces come out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thermo_engine.answers import Equivalence, pass_at_k
from thermo_engine.evaluation.experiment import METHODS
from thermo_engine.evaluation.grades import Grade, GradedRun
from thermo_engine.evaluation.intervals import Scores
from thermo_engine.evaluation.manifest import Slot
from thermo_engine.voting import EarlyStop, VoteRule, VoteTracker
from thermo_engine.voting.tally import enrol


@dataclass(frozen=True)
class Sweep:
    """One method's marks. Its arrays are [problems, traces]."""

    method: str
    slots: list[Slot]
    variants: list[dict[str, Any]]  # As the manifest has them.
    marks: list[list[Grade]]

    @cached_property
    def taus(self) -> list[float]:
        """Of each slot. A map's is its mean."""
        return [self.variants[slot.variant]["tau"] for slot in self.slots]

    @property
    def varies_tau(self) -> bool:
        """Whether the difficulty-induced vote differs from the majority."""
        return len(set(self.taus)) > 1

    @cached_property
    def cut_off(self) -> Scores:
        """The share of each problem's traces that met the length limit."""
        shares: Scores = self.ended_by("length").mean(axis=1)
        return shares

    @cached_property
    def correct(self) -> NDArray[np.bool_]:
        return np.array([[mark.correct for mark in row] for row in self.marks], bool)

    @cached_property
    def tokens(self) -> NDArray[np.int64]:
        return np.array([[mark.n_tokens for mark in row] for row in self.marks], np.int64)

    def ended_by(self, reason: str) -> NDArray[np.bool_]:
        return np.array([[mark.finish_reason == reason for mark in row] for row in self.marks], bool)

    def pass_at(self, k: int) -> Scores:
        n = len(self.slots)
        counts, places = np.unique(self.correct.sum(axis=1), return_inverse=True)
        return np.array([pass_at_k(n, int(count), k) for count in counts])[places]


@dataclass(frozen=True)
class Outcomes:
    """A run's complete problems, and each method's marks on them."""

    name: str
    run: GradedRun
    ids: list[str]
    sweeps: dict[str, Sweep]  # Empty until some problem is complete.

    @property
    def budget(self) -> int:
        """Traces for each problem and method: the most, if methods differ."""
        return max((len(sweep.slots) for sweep in self.sweeps.values()), default=0)


def comparable(name: str, run: GradedRun) -> Outcomes:
    """A run that is under way, or grew unevenly, is cut to the n and the problems that keep the most traces."""
    manifest, marks = run.manifest, run.by_problem()
    depths = {method: np.array([_depth(run, method, found) for found in marks.values()]) for method in manifest.methods}
    methods = [method for method in dict.fromkeys([*METHODS, *depths]) if method in depths and depths[method].any()]
    common = np.min([depths[method] for method in methods], axis=0) if methods else np.zeros(0, int)
    if not common.any():
        return Outcomes(name, run, [], {})
    n = max(map(int, set(common)), key=lambda n: (n * (common >= n).sum(), n))
    ids = [id for id, depth in zip(marks, common, strict=True) if depth >= n]
    sweeps = {}
    for method in methods:
        slots = manifest.slots(method, n)
        rows = [[marks[id][slot] for slot in slots] for id in ids]
        sweeps[method] = Sweep(method, slots, manifest.methods[method], rows)
    return Outcomes(name, run, ids, sweeps)


def _depth(run: GradedRun, method: str, found: dict[Slot, Grade]) -> int:
    """The largest n for which a problem has all of this method's traces."""
    manifest, traces = run.manifest, 0
    variants = len(manifest.methods[method])
    while (method, traces % variants, traces // variants) in found:
        traces += 1
    depth = traces // manifest.width(method)
    if own_n := manifest.own_n(method):  # It has all that it will ever get, or it is not complete.
        return manifest.n if depth >= own_n else 0
    return depth


THETAS = tuple(step / 10 for step in range(11))
BETAS = (0.0, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 5.0, 10.0)
DEFAULT = THETAS.index(VoteRule.theta), BETAS.index(VoteRule.beta)
FOLDS = 10


@dataclass(frozen=True)
class Votes:
    """Whether each problem's vote is right."""

    majority: Scores
    grid: Scores  # Difficulty-induced: [problems, θ, β].
    confidence: Scores | None  # None unless the run stores log-probabilities.

    @property
    def difficulty(self) -> Scores:
        return self.grid[:, DEFAULT[0], DEFAULT[1]]


def count_votes(sweep: Sweep) -> Votes:
    """The same outcomes as an `VoteTracker` for each problem, θ and β, which would take minutes."""
    voters = enrol(sweep.taus, [slot.sample for slot in sweep.slots], VoteRule())
    by_rank, by_launch = np.argsort([v.rank for v in voters]), np.argsort([v.position for v in voters])
    low = np.array([voter.low for voter in voters])
    taus, levels = np.unique(sweep.taus, return_inverse=True)
    weights = np.exp(np.outer(BETAS, taus - taus.max()))  # [β, τ]

    logprobs = np.array([[mark.mean_logprob for mark in marks] for marks in sweep.marks], float)  # NaN for none.
    majority, confidence = np.zeros((2, len(sweep.marks)))
    grid = np.zeros((len(sweep.marks), len(THETAS), len(BETAS)))
    everyone = enrol(sweep.taus, [slot.sample for slot in sweep.slots], VoteRule("majority"))
    by_plain_launch = np.argsort([voter.position for voter in everyone])
    for problem, marks in enumerate(sweep.marks):
        pools = np.array([-1 if mark.pool is None else mark.pool for mark in marks])
        standing = [pool for pool in dict.fromkeys(pools[by_rank].tolist()) if pool >= 0]
        if not standing:
            continue
        members = pools == np.array(standing)[:, None]  # [pools, traces]. By rank, so that argmax settles a tie.
        counts = members @ (levels[:, None] == np.arange(len(taus))).astype(float)  # [pools, τ]
        right = _spelt_right(members, sweep.correct[problem], by_launch)
        plainly_right = _spelt_right(members, sweep.correct[problem], by_plain_launch)
        majority[problem] = plainly_right[counts.sum(1).argmax()]
        confidence[problem] = plainly_right[(members @ np.nan_to_num(np.exp(logprobs[problem]))).argmax()]
        hard = right[(counts * weights[:, None]).sum(axis=2).argmax(axis=1)]
        low_counts = (members & low).sum(axis=1)
        easy = low_counts.max() / low.sum() > np.array(THETAS)
        grid[problem] = np.where(easy[:, None], right[low_counts.argmax()], hard)
    return Votes(majority, grid, None if np.isnan(logprobs).all() else confidence)


def _spelt_right(members: NDArray[np.bool_], correct: NDArray[np.bool_], order: NDArray[np.intp]) -> NDArray[np.bool_]:
    """A pool's answer is that of its first trace to launch."""
    right: NDArray[np.bool_] = correct[order[members[:, order].argmax(axis=1)]]
    return right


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


def stopped_early(sweep: Sweep, early_stop: EarlyStop, rule: VoteRule) -> tuple[Scores, Scores]:
    """Replays the default vote one trace at a time: whether each problem's is right, and the tokens that it took."""
    samples = [slot.sample for slot in sweep.slots]
    right, tokens = np.zeros(len(sweep.marks)), np.zeros(len(sweep.marks))
    with Equivalence("text") as equivalence:  # The answers are pooled already, so a pool's number can stand for them.
        for problem, marks in enumerate(sweep.marks):
            ballots = {index: None if mark.pool is None else str(mark.pool) for index, mark in enumerate(marks)}
            tracker = VoteTracker(sweep.taus, samples, rule, equivalence, early_stop)
            used = tracker.replay(ballots)
            winner = tracker.vote().answer
            right[problem] = winner is not None and next(marks[i].correct for i in used if ballots[i] == winner)
            tokens[problem] = sweep.tokens[problem, used].sum()
    return right, tokens
