"""The running count of one vote, and whether the traces still out can overturn it. Adding a trace is O(1)."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from thermo_engine.errors import InputError, option
from thermo_engine.voting.rules import VoteRule

UNIT_WEIGHT = 1 << 1074  # Every float is a whole multiple of 2⁻¹⁰⁷⁴, so on this scale weights add up exactly.


class Voter(NamedTuple):
    """A trace, as a vote sees it."""

    position: int  # Its place in launch order.
    rank: int  # Its place by τ and sample. The lowest wins a tie.
    low: bool
    weight: int


class Ballot(NamedTuple):
    """What a finished trace brings to the vote."""

    pool: int | None  # None if it has no answer.
    answer: str
    weight: float | None  # In place of the voter's, where the rule takes weights.


def enrol(taus: Sequence[float], samples: Sequence[int], rule: VoteRule) -> list[Voter]:
    """A voter for each trace. Except under `difficulty`, every trace is low and weighs 1 until it says otherwise."""
    if len(taus) != len(samples):
        raise InputError(f"a vote needs a sample number for each τ, but got {len(samples)} for {len(taus)}")
    if not all(map(math.isfinite, taus)):
        raise InputError("a vote needs a finite τ for every trace")
    # The means of two maps with the same entries can differ in their last bits.
    taus = [float(f"{tau:.12g}") for tau in taus]
    levels = sorted(set(taus))
    by_difficulty = rule.method == "difficulty"
    n_low = rule.low or max(1, len(levels) // 2) if by_difficulty else len(levels)
    if levels and n_low > len(levels):
        raise InputError(f"{option('low')} is {n_low}, but the traces have only {len(levels)} distinct τ")
    low = set(levels[:n_low])
    weights = _weights(levels, rule.beta) if by_difficulty else dict.fromkeys(levels, UNIT_WEIGHT)

    seen: Counter[float] = Counter()
    launch = []
    for rank, index in enumerate(sorted(range(len(taus)), key=lambda i: (taus[i], samples[i]))):
        launch.append((taus[index] not in low, seen[taus[index]], rank, index))
        seen[taus[index]] += 1
    voters = {
        index: Voter(position, rank, not high, weights[taus[index]])
        for position, (high, _, rank, index) in enumerate(sorted(launch))
    }
    return [voters[index] for index in range(len(taus))]


def _weights(levels: list[float], beta: float) -> dict[float, int]:
    """Integers in proportion to exp(β·τ): their sums cannot overflow, nor depend on the order of adding."""
    lightest_first = levels if beta >= 0 else levels[::-1]
    weights = dict.fromkeys(lightest_first[:1], 1 << 52)
    bits = 0.0
    for lighter, tau in pairwise(lightest_first):
        # At a ratio of 2⁶⁴ one trace already outweighs all lighter ones, so a wider gap changes no vote.
        bits += min(64.0, beta * (tau - lighter) / math.log(2))
        weights[tau] = round(2 ** (52 + bits % 1)) << int(bits)
    return weights


def _exact(weight: float) -> int:
    numerator, denominator = weight.as_integer_ratio()
    return numerator * (UNIT_WEIGHT // denominator)


def _is_easy(votes: int, low_traces: int, theta: float) -> bool:
    # Division rounds 20/50 to the very float that 0.4 is; θ × 50 need not give 20.
    return votes / max(1, low_traces) > theta


@dataclass
class VoteTotals:
    """The voting power of some traces."""

    size: int = 0
    low: int = 0
    weight: int = 0

    def add(self, voter: Voter, sign: int = 1) -> None:
        self.size += sign
        self.low += sign * voter.low
        self.weight += sign * voter.weight


class Standing(NamedTuple):
    """A pool's score, and what settles a tie. The greater standing wins."""

    score: int = 0
    priority: float = -math.inf  # Minus the lowest rank in the pool.


class TopTwo:
    """Scores by pool. They only grow, so the first two places can be kept up to date without sorting."""

    def __init__(self) -> None:
        self.standings: dict[int, Standing] = {}
        self._top: list[int] = []

    def add(self, pool: int, score: int, rank: int) -> None:
        before = self.standing(pool)
        self.standings[pool] = Standing(before.score + score, max(before.priority, -rank))
        self._top = sorted({*self._top, pool}, key=self.standing, reverse=True)[:2]

    @property
    def leader(self) -> int | None:
        return self._top[0] if self._top else None

    def standing(self, pool: int | None) -> Standing:
        return Standing() if pool is None else self.standings.get(pool, Standing())

    def rival(self, pool: int | None) -> Standing:
        """The best standing of any other pool."""
        return self.standing(next((other for other in self._top if other != pool), None))


class Tally:
    """The answers read so far, in the three ways that the rules compare them."""

    def __init__(self, voters: Sequence[Voter], rule: VoteRule) -> None:
        self.low, self.weighted, self.plain = TopTwo(), TopTwo(), TopTwo()
        self.read, self.unread = VoteTotals(), VoteTotals()
        for voter in voters:
            self.unread.add(voter)
        # By pool: the launch position of its first trace, and that trace's answer, which is shown for the pool.
        self.spellings: dict[int, tuple[int, str]] = {}
        # A majority vote always takes the easy route, and one with the traces' own weights never does.
        self._theta = {"difficulty": rule.theta, "majority": -math.inf}.get(rule.method, math.inf)
        self._n_low = self.unread.low
        self._unread_by_rank = sorted(voters, key=lambda voter: -voter.rank)
        self._read_ranks: set[int] = set()

    def add(self, voter: Voter, ballot: Ballot) -> None:
        pool, answer, weight = ballot
        self.unread.add(voter, -1)
        if weight is not None:
            voter = voter._replace(weight=_exact(weight))
        self.read.add(voter)
        self._read_ranks.add(voter.rank)
        while self._unread_by_rank and self._unread_by_rank[-1].rank in self._read_ranks:
            self._unread_by_rank.pop()
        if pool is None:
            return
        self.spellings[pool] = min(self.spellings.get(pool, (voter.position, answer)), (voter.position, answer))
        self.plain.add(pool, 1, voter.rank)
        self.weighted.add(pool, voter.weight, voter.rank)
        if voter.low:
            self.low.add(pool, 1, voter.rank)

    @property
    def confidence(self) -> float:
        return self.low.standing(self.low.leader).score / max(1, self.read.low)

    @property
    def easy(self) -> bool:
        """The route, going by the traces read."""
        return _is_easy(self.low.standing(self.low.leader).score, self.read.low, self._theta)

    @property
    def surely_easy(self) -> bool:
        return self._clears_theta(self.low.standing(self.low.leader).score)

    @property
    def ranking(self) -> TopTwo:
        """The scores that decide the vote, going by the traces read."""
        return self.low if self.easy else self.weighted

    @property
    def winner(self) -> int | None:
        return self.ranking.leader

    def locks(self, pool: int | None, allies: VoteTotals, launched: int) -> bool:
        """Whether `pool` wins whatever the other unread traces say, if `allies` join it.

        The allies are the unread traces among the first `launched`. The worst case is that all others join one rival.
        """
        ally_priority = rival_priority = -math.inf
        if self._unread_by_rank:
            # Among unread traces, only the side that gets the lowest rank can gain a tie from it.
            first = self._unread_by_rank[-1]
            if first.position < launched:
                ally_priority = -first.rank
            else:
                rival_priority = -first.rank

        def holds(ranking: TopTwo, gained: int, unread: int) -> bool:
            own, rival = ranking.standing(pool), ranking.rival(pool)
            worst = (rival.score + unread - gained, max(rival.priority, rival_priority))
            return (own.score + gained, max(own.priority, ally_priority)) > worst

        if self._clears_theta(self.low.standing(pool).score + allies.low):
            return holds(self.low, allies.low, self.unread.low)
        if self._clears_theta(self.low.rival(pool).score + self.unread.low - allies.low):
            return False  # A rival could still win by the easy route.
        return holds(self.weighted, allies.weight, self.unread.weight)

    def _clears_theta(self, votes: int) -> bool:
        return _is_easy(votes, self._n_low, self._theta)


class Recount:
    """Votes on many problems whose traces have the same τ and samples, have all ended, and are pooled already.

    It has the voters, the ranking and the test of θ that `Tally` has, but adds a whole pool at a time, which is
    far quicker. `pools` has each trace's pool, or None if it gave no answer. A winner is given as the index of its
    first trace to launch, whose answer is the one shown, or as None if no trace gave an answer.
    """

    def __init__(
        self, taus: Sequence[float], samples: Sequence[int], rule: VoteRule, betas: Sequence[float] = ()
    ) -> None:
        voters = enrol(taus, samples, rule)
        self._order = sorted(range(len(voters)), key=lambda index: voters[index].position)
        self._ranks, self._low = [voter.rank for voter in voters], [int(voter.low) for voter in voters]
        self._by_beta = [[voter.weight for voter in enrol(taus, samples, replace(rule, beta=beta))] for beta in betas]

    def winner(self, pools: Sequence[int | None], weights: Sequence[float] | None = None) -> int | None:
        """The winner by majority, or by each trace's own weight."""
        scores = [1] * len(pools) if weights is None else list(map(_exact, weights))
        return self._ranking(self._members(pools), scores).leader

    def winners(self, pools: Sequence[int | None], thetas: Sequence[float]) -> list[list[int | None]]:
        """The winner of the difficulty-induced vote under each θ and each β."""
        members = self._members(pools)
        low, hard = self._ranking(members, self._low), [self._ranking(members, each).leader for each in self._by_beta]
        votes, low_traces = low.standing(low.leader).score, sum(self._low)
        return [[low.leader] * len(hard) if _is_easy(votes, low_traces, theta) else hard for theta in thetas]

    def _members(self, pools: Sequence[int | None]) -> list[list[int]]:
        """Each pool's traces, in launch order."""
        members = defaultdict(list)
        for index in self._order:
            members[pools[index]].append(index)
        return [traces for pool, traces in members.items() if pool is not None]

    def _ranking(self, members: list[list[int]], scores: list[int]) -> TopTwo:
        """A pool goes by the index of its first trace here."""
        ranking = TopTwo()
        for traces in members:
            ranking.add(traces[0], sum(scores[index] for index in traces), min(self._ranks[index] for index in traces))
        return ranking
