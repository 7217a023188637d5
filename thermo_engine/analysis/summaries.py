"""Means and correlations with 95% intervals. The unit is the prompt, whose traces and tokens are not independent."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from thermo_engine.evaluation.report import intervals
from thermo_engine.evaluation.report.intervals import FEWEST_PROBLEMS, Estimate

Floats = NDArray[np.float64]


def mean_over_prompts(
    ids: Sequence[str], values: Sequence[float | None], least: float = 0, most: float = 1
) -> Estimate:
    """Of values that lie between `least` and `most`. Missing ones are left out."""
    by_prompt: dict[str, list[float]] = {}
    for id, value in zip(ids, values, strict=True):
        if value is not None:
            by_prompt.setdefault(id, []).append((value - least) / (most - least))
    if not by_prompt:
        return Estimate(None)
    estimate = intervals.mean(np.array([np.mean(own) for own in by_prompt.values()]))
    return Estimate(*(None if share is None else least + share * (most - least) for share in estimate))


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
    """From each unit's `moments`, [units, 6], by resampling whole units."""
    value, count = float(correlation(units.sum(0))), len(units)
    if np.isnan(value) or count < FEWEST_PROBLEMS:
        return Estimate(None if np.isnan(value) else value)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), 2000)
    return Estimate(value, *intervals.ends(np.nan_to_num(correlation((draws @ units).T)), count))


def columns(name: str, estimate: Estimate) -> dict[str, float | None]:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
