"""The part of a run on which its methods can be compared: the same problems, and as many traces of each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from thermo_engine.evaluation.grades import GradedRun, Mark
from thermo_engine.evaluation.manifest import Slot
from thermo_engine.evaluation.methods import METHODS
from thermo_engine.evaluation.report.intervals import Scores
from thermo_engine.voting import pass_at_k


@dataclass(frozen=True)
class Sweep:
    """One method's marks. Its arrays are [problems, traces]."""

    method: str
    slots: list[Slot]
    taus: list[float]  # Of each slot, like the temperatures.
    temperatures: list[float]
    marks: list[list[Mark]]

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
    name: str
    run: GradedRun
    ids: list[str]
    sweeps: dict[str, Sweep]  # Empty until some problem is complete.

    @property
    def budget(self) -> int:
        """Traces for each problem and method."""
        return max((len(sweep.slots) for sweep in self.sweeps.values()), default=0)


def comparable(name: str, run: GradedRun) -> Outcomes:
    """A run that is under way, or grew unevenly, is cut to the n and the problems that keep the most traces."""
    manifest, marks = run.manifest, run.by_problem()
    depths = {method: np.array([_depth(run, method, found) for found in marks.values()]) for method in manifest.methods}
    methods = [method for method in METHODS if method in depths and depths[method].any()]
    common = np.min([depths[method] for method in methods], axis=0) if methods else np.zeros(0, int)
    if not common.any():
        return Outcomes(name, run, [], {})
    n = max(map(int, set(common)), key=lambda n: (n * (common >= n).sum(), n))
    ids = [id for id, depth in zip(marks, common, strict=True) if depth >= n]
    sweeps = {}
    for method in methods:
        slots, variants = manifest.slots(method, n), manifest.methods[method]
        taus, temperatures = ([variants[slot.variant][key] for slot in slots] for key in ("tau", "temperature"))
        sweeps[method] = Sweep(method, slots, taus, temperatures, [[marks[id][slot] for slot in slots] for id in ids])
    return Outcomes(name, run, ids, sweeps)


def _depth(run: GradedRun, method: str, found: dict[Slot, Mark]) -> int:
    """The largest n for which a problem has all of this method's traces."""
    variants = len(run.manifest.methods[method])
    samples = 0
    while all((method, variant, samples) in found for variant in range(variants)):
        samples += 1
    return samples * variants // run.manifest.width
