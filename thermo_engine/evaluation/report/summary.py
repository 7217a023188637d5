"""What a reader should know about a run before its tables: what it is, what it found, and what limits that."""

from dataclasses import asdict

from thermo_engine.api.checks import brief
from thermo_engine.evaluation.manifest import SCHEDULE
from thermo_engine.evaluation.report.intervals import FEWEST_PROBLEMS, NO_DIFFERENCE, Scores, difference
from thermo_engine.evaluation.report.outcomes import Outcomes
from thermo_engine.evaluation.report.tables import Record

_MUCH_CUT_OFF = 0.1
_UNEQUAL_CUT_OFF = 0.05  # A gap this wide is worth a warning, even if it may be chance.
_MAX_LISTED = 12


def summarise(outcomes: Outcomes, tables: dict[str, list[Record]]) -> Record:
    manifest = asdict(outcomes.run.manifest)
    kept: tuple[str, ...] = (
        "benchmark",
        "task",
        "model",
        "revision",
        "backend",
        "dtype",
        "data_source",
        "data_sha256",
        "settings",
    )
    kept += ("adapter", "offset", "own_methods")
    finding = _finding([*tables["differences"], *tables["maps"]])
    warnings = unequal_cut_offs({method: sweep.cut_off for method, sweep in outcomes.sweeps.items()})
    return {
        "run": outcomes.name,
        **{key: manifest[key] for key in kept},
        "methods": list(outcomes.sweeps),
        "problems": len(outcomes.ids),
        "traces_per_method": outcomes.budget,
        "isolation": sorted({mark.isolation for mark in outcomes.run.marks if mark.isolation}),
        "finding": finding and " ".join([finding, *warnings]),
        "notes": _notes(outcomes, tables),
    }


def describe(summary: Record) -> str:
    settings = summary["settings"]
    model = summary["model"] + (f" with the adapter {summary['adapter']}" if summary["adapter"] else "")
    skipped = f" after the first {summary['offset']:,}" if summary["offset"] else ""
    schedule = "".join(f", {name} {brief(settings[name])}" for name in SCHEDULE if name in settings)
    return (
        f"{model} on {summary['benchmark']}: {summary['problems']:,} problems{skipped}, "
        f"{summary['traces_per_method']:,} traces a problem for each method. "
        f"Seed {settings['seed']}, τ from {settings['tau_from']}{schedule}, at most {settings['max_tokens']:,} tokens, "
        f"{summary['backend']}, {summary['dtype']}."
        + (f" Code isolation: {' and '.join(summary['isolation'])}." if summary["isolation"] else "")
    )


def unequal_cut_offs(shares: dict[str, Scores]) -> list[str]:
    """A warning, if the methods that lose most and fewest traces to the length limit differ in that."""
    if len(shares) < 2:
        return []
    least, *_, most = sorted(shares, key=lambda method: shares[method].mean())
    gap = difference(shares[most], shares[least])
    if (gap.value or 0) < _UNEQUAL_CUT_OFF and gap.verdict == NO_DIFFERENCE:
        return []
    return [
        f"Warning: {most} had {shares[most].mean():.1%} of its traces cut off and {least} had "
        f"{shares[least].mean():.1%}, so the length limit may cause or hide a difference; "
        "repeat eval with a larger --max-tokens to continue them."
    ]


def listed(findings: list[str]) -> str:
    more = [f"and {len(findings) - _MAX_LISTED} more"] if findings[_MAX_LISTED:] else []
    return "; ".join([*findings[:_MAX_LISTED], *more])


def _finding(differences: list[Record]) -> str | None:
    if not differences:
        return None
    found = [
        f"{row['method']} is {row['verdict']} than {row['baseline']} on {row['metric']}"
        for row in differences
        if row["verdict"] != NO_DIFFERENCE
    ]
    if not found:
        return "There is no detectable difference between the methods."
    count = f"{len(found)} of {len(differences)} comparisons found a difference (1 in 20 would by chance)"
    return f"{count}: {listed(found)}."


def _notes(outcomes: Outcomes, tables: dict[str, list[Record]]) -> list[str]:
    run, notes = outcomes.run, []
    if run.not_run:
        command = f"thermo-engine grade {outcomes.name} --allow-code-execution"
        notes.append(f"{run.not_run:,} programs are not graded; run `{command}`.")
    if ungraded := sum(mark.ungraded for mark in run.marks):
        notes.append(
            f"{ungraded:,} traces could not be graded, and count as wrong; "
            f"`thermo-engine grade {outcomes.name}` tries again."
        )
    if not outcomes.sweeps:
        return [*notes, "No problem has all its traces graded yet."]
    budgets = {method: len(sweep.slots) for method, sweep in outcomes.sweeps.items()}
    if len(set(budgets.values())) > 1:
        each = ", ".join(f"{method} {budget:,}" for method, budget in budgets.items())
        notes.append(f"The methods have unequal numbers of traces ({each}), which favours the larger in a vote.")
    if left_out := len(run.marks) - len(outcomes.ids) * sum(budgets.values()):
        notes.append(
            f"{left_out:,} traces are left out, so that every method has the same problems and budget. "
            "Problems with short traces finish first, so complete the run before quoting it."
        )
    elif len(outcomes.ids) < run.manifest.limit:
        notes.append(f"Only {len(outcomes.ids):,} of the {run.manifest.limit:,} problems asked for are complete.")
    if len(outcomes.ids) < FEWEST_PROBLEMS:
        notes.append(f"With fewer than {FEWEST_PROBLEMS} problems there are no intervals, so no difference can show.")
    if (cut_off := max(row["cut_off"] for row in tables["traces"])) > _MUCH_CUT_OFF:
        notes.append(f"Up to {cut_off:.0%} of a method's traces were cut off, so --max-tokens limits these scores.")
    if run.manifest.random_weights:
        notes.append("The weights were random, so the scores say nothing about the model.")
    return notes
