"""The part of a run on which its methods can be compared: the same problems, and as many traces of each."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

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
    variants: list[dict[str, Any]]  # As the manifest has them.
    marks: list[list[Mark]]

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


def _depth(run: GradedRun, method: str, found: dict[Slot, Mark]) -> int:
    """The largest n for which a problem has all of this method's traces."""
    manifest, traces = run.manifest, 0
    variants = len(manifest.methods[method])
    while (method, traces % variants, traces // variants) in found:
        traces += 1
    depth = traces // manifest.width(method)
    if own_n := manifest.own_n(method):  # It has all that it will ever get, or it is not complete.
        return manifest.n if depth >= own_n else 0
    return depth
