"""Means, differences and correlations with 95% intervals, by bootstrap.

What is resampled is problems or prompts, since the traces and tokens of one are not independent.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]  # One for each problem.

FEWEST_PROBLEMS = 10  # Below this a bootstrap covers far less than it claims.
RESAMPLES = 10_000
NO_DIFFERENCE = "no detectable difference"

_TAIL = 0.025
_SWAPS = 20_000  # The least p is about its inverse, which can pass a correction for 1,000 comparisons.
_FEWEST_DIFFERING = 6  # Five problems all go the same way by chance once in 16.


class Estimate(NamedTuple):
    """A value, and the ends of its 95% interval if there are enough problems for one."""

    value: float | None
    low: float | None = None
    high: float | None = None

    @property
    def verdict(self) -> str:
        """Says in words whether a difference is above zero, below it, or neither."""
        if self.low is None or self.high is None or self.low <= 0 <= self.high:
            return NO_DIFFERENCE
        return "better" if self.low > 0 else "worse"


def mean(scores: Scores, least: float = 0.0) -> Estimate:
    """The mean and its interval, for scores that lie between `least` and 1."""
    value, count = float(scores.mean()), len(scores)
    if count < FEWEST_PROBLEMS:
        return Estimate(value)
    if np.ptp(scores) < 1e-12:
        unseen = _unseen(count)  # Every resample would be the same.
        return Estimate(value, value - unseen * (value - least), value + unseen * (1 - value))
    return Estimate(value, *ends(_resampled_means(scores[:, None])[:, 0], count))


def difference(scores: Scores, baseline: Scores) -> Estimate:
    """Paired: both are scores on the same problems."""
    estimate = value, low, high = mean(scores - baseline, least=-1.0)
    if value is None or low is None or high is None or (scores != baseline).sum() >= _FEWEST_DIFFERING:
        return estimate
    # Resampling the few problems that differ cannot show the others that might, in either direction.
    unseen = _unseen(len(scores))
    return Estimate(value, min(low, value - unseen, 0.0), max(high, value + unseen, 0.0))


def relative_gain(scores: Scores, baseline: Scores) -> Estimate:
    """The difference as a share of the baseline. It has no interval if few problems differ or few are right."""
    if not baseline.any():
        return Estimate(None)
    value = float(scores.sum() / baseline.sum() - 1)
    means = _resampled_means(np.stack([scores, baseline], axis=1))
    too_few = len(scores) < FEWEST_PROBLEMS or (scores != baseline).sum() < _FEWEST_DIFFERING
    if too_few or (means[:, 1] == 0).mean() > _TAIL / 10:
        return Estimate(value)
    means = means[means[:, 1] > 0]
    return Estimate(value, *ends(means[:, 0] / means[:, 1] - 1, len(scores)))


def p_value(scores: Scores, baseline: Scores) -> float:
    """Two-sided, by swapping each problem's two scores at random: the chance of a mean difference this large."""
    differences = (scores - baseline).round(10)
    sizes, counts = np.unique(np.abs(differences[differences != 0]), return_counts=True)
    signs = 2 * np.random.default_rng(0).binomial(counts, 0.5, (_SWAPS, len(counts))) - counts
    as_large = np.abs(signs @ sizes) >= abs(differences.sum()) - 1e-7
    return float((1 + as_large.sum()) / (1 + _SWAPS))


def holm(p_values: Scores) -> Scores:
    """Corrected so that the chance of any false finding among them all is at most the level that they are held to."""
    order, corrected = np.argsort(p_values), np.empty_like(p_values)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)


def _unseen(count: int) -> float:
    """The largest share of problems that a sample of this size could plausibly miss altogether."""
    return 1 - math.pow(_TAIL, 1 / count)


def _resampled_means(columns: Scores) -> Scores:
    """Drawing problems with replacement is drawing how often each distinct row turns up, and those are few."""
    rows, counts = np.unique(columns.round(12), axis=0, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(columns), counts / len(columns), RESAMPLES)
    return np.round(draws @ rows / len(columns), 10)  # So that rounding error cannot move an end off 0.


def ends(resampled: Scores, count: int) -> tuple[float, float]:
    """Plain percentiles are too narrow for a few dozen problems, by the ratio of z to Student's t and by √((n−1)/n)."""
    z, freedom = NormalDist().inv_cdf(1 - _TAIL), count - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    tail = NormalDist().cdf(-t * math.sqrt(count / freedom))
    return float(np.quantile(resampled, tail, method="lower")), float(np.quantile(resampled, 1 - tail, method="higher"))


def cells(name: str, estimate: Estimate) -> dict[str, Any]:
    """An estimate as the three cells of a table's row."""
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


Floats = NDArray[np.float64]


def mean_over_prompts(
    ids: Sequence[str], values: Sequence[float | None], least: float = 0, greatest: float = 1
) -> Estimate:
    """The mean and its interval, for values between `least` and `greatest`. Missing values are left out."""
    by_prompt: dict[str, list[float]] = {}
    for id, value in zip(ids, values, strict=True):
        if value is not None:
            by_prompt.setdefault(id, []).append((value - least) / (greatest - least))
    if not by_prompt:
        return Estimate(None)
    estimate = mean(np.array([np.mean(own) for own in by_prompt.values()]))
    return Estimate(*(None if share is None else least + share * (greatest - least) for share in estimate))


def moments(x: Floats, y: Floats) -> Floats:
    """What a correlation needs of x [n] and y [n, ...], in a form that adds up: [6, ...]."""
    x = x.reshape(-1, *[1] * (y.ndim - 1))
    return np.stack([np.broadcast_to(term, y.shape).sum(0) for term in (np.ones(1), x, y, x * x, y * y, x * y)])


def correlation(sums: Floats) -> Floats:
    """Pearson's, from `moments`. NaN where either side is constant."""
    n, x, y, xx, yy, xy = sums
    spread_x, spread_y = n * xx - x * x, n * yy - y * y
    varies = (spread_x > 1e-12 * n * xx) & (spread_y > 1e-12 * n * yy)
    return np.where(varies, (n * xy - x * y) / np.sqrt(np.where(varies, spread_x * spread_y, 1)), np.nan)


def correlation_over_units(units: Floats) -> Estimate:
    """The correlation from each unit's `moments`, [units, 6], with an interval from resampling whole units."""
    value, count = float(correlation(units.sum(0))), len(units)
    if np.isnan(value) or count < FEWEST_PROBLEMS:
        return Estimate(None if np.isnan(value) else value)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), 2000)
    return Estimate(value, *ends(np.nan_to_num(correlation((draws @ units).T)), count))
