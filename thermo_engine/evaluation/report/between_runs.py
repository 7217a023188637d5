"""Compares runs with one another, paired by problem, and corrected for the number of comparisons."""

from collections.abc import Iterator
from itertools import combinations, product

import numpy as np

from thermo_engine.evaluation import intervals
from thermo_engine.evaluation.benchmarks import BENCHMARKS
from thermo_engine.evaluation.intervals import FEWEST_PROBLEMS, NO_DIFFERENCE, cells
from thermo_engine.evaluation.manifest import Problem
from thermo_engine.evaluation.report.findings import listed, shared_measures, unequal_cut_offs
from thermo_engine.evaluation.report.outcomes import Outcomes, Votes
from thermo_engine.evaluation.report.tables import Record

_LEVEL = 0.05


def compare_runs(runs: list[Outcomes], votes: dict[str, dict[str, Votes]]) -> tuple[list[Record], str | None]:
    """The rows of `between_runs`, and what they come to in words. Each run is set against every earlier one.

    `votes` is by run and method.
    """
    runs = [run for run in runs if run.sweeps]
    if len(runs) < 2:
        return [], None
    rows: list[Record] = []
    warnings: list[str] = []
    for baseline_run, run in combinations(runs, 2):
        if not (places := _shared_problems(run, baseline_run)):
            continue
        ours, theirs = map(list, zip(*places, strict=True))
        for method, baseline in _method_pairs(run, baseline_run):
            sweep, other = run.sweeps[method], baseline_run.sweeps[baseline]
            names = {"method": method, "baseline_run": baseline_run.name, "baseline": baseline}
            measures = shared_measures(
                sweep, votes[run.name].get(method), other, votes[baseline_run.name].get(baseline)
            )
            if len(sweep.slots) != len(other.slots):  # More traces would win a vote by themselves.
                measures = (each for each in measures if each[0]["rule"] is None)
            for measure, scores, baseline_scores in measures:
                pair = scores[ours], baseline_scores[theirs]
                row = {"run": run.name} | measure | names | {"problems": len(places)}
                rows.append(row | cells("difference", intervals.difference(*pair)) | {"p": intervals.p_value(*pair)})
            cut_off = {f"{method} of {run.name}": sweep.cut_off[ours]}
            warnings += unequal_cut_offs(cut_off | {f"{baseline} of {baseline_run.name}": other.cut_off[theirs]})
    if not rows:
        return [], "The runs have no problem in common, so they are not compared."
    for row, corrected in zip(rows, intervals.holm(np.array([row["p"] for row in rows])).tolist(), strict=True):
        is_found = corrected < _LEVEL and row["problems"] >= FEWEST_PROBLEMS
        verdict = ("better" if row["difference"] > 0 else "worse") if is_found else NO_DIFFERENCE
        row |= {"p_corrected": corrected, "verdict": verdict}
    return rows, " ".join([_finding(rows), *warnings[:3]])


def _finding(rows: list[Record]) -> str:
    found = [
        "{method} of {run} is {verdict} than {baseline} of {baseline_run} on {metric}".format(**row)
        for row in rows
        if row["verdict"] != NO_DIFFERENCE
    ]
    if not found:
        return f"There is no detectable difference between the runs, with Holm's correction for {len(rows)} tests."
    return f"Between runs, {len(found)} of {len(rows)} comparisons differ after Holm's correction: {listed(found)}."


def _method_pairs(run: Outcomes, baseline: Outcomes) -> Iterator[tuple[str, str]]:
    """Methods of the same name. If there are none, every method against every other."""
    same = [(method, method) for method in run.sweeps if method in baseline.sweeps]
    return iter(same or product(run.sweeps, baseline.sweeps))


def _shared_problems(run: Outcomes, other: Outcomes) -> list[tuple[int, int]]:
    """Their places in each. An id alone is not enough, since unrelated files number their rows alike."""
    ours, theirs = run.run.manifest, other.run.manifest
    same_data = ours.benchmark == theirs.benchmark and ours.data_source == theirs.data_source
    same_set = same_data and ours.benchmark in BENCHMARKS
    unpaired = {id: (place, other.run.problems[id]) for place, id in enumerate(other.ids)}
    by_text = {(problem.question, problem.gold): id for id, (_, problem) in unpaired.items()}
    places = []
    for place, id in enumerate(run.ids):
        problem = run.run.problems[id]
        is_same = id in unpaired and (same_set or _is_reworded(problem, unpaired[id][1]))
        match = id if is_same else by_text.get((problem.question, problem.gold))
        if match in unpaired:
            places.append((place, unpaired.pop(match)[0]))
    return places


def _is_reworded(problem: Problem, other: Problem) -> bool:
    """Whether they differ at most in their last paragraph, where an instruction goes."""
    ours, theirs = ({text, text.rpartition("\n\n")[0] or text} for text in (problem.question, other.question))
    return problem.gold == other.gold and bool(ours & theirs)
