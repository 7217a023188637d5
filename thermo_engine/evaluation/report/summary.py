"""What a reader should know about a run before its tables: what it is, what it found, and what limits that."""

from dataclasses import asdict

from thermo_engine.evaluation.report.intervals import FEWEST_PROBLEMS, NO_DIFFERENCE
from thermo_engine.evaluation.report.outcomes import Outcomes
from thermo_engine.evaluation.report.tables import Record

_MUCH_CUT_OFF = 0.1


def summarise(outcomes: Outcomes, tables: dict[str, list[Record]]) -> Record:
    manifest = asdict(outcomes.run.manifest)
    kept = ("benchmark", "task", "model", "revision", "backend", "dtype", "data_source", "data_sha256", "settings")
    return {
        "run": outcomes.name,
        **{key: manifest[key] for key in kept},
        "methods": list(outcomes.sweeps),
        "problems": len(outcomes.ids),
        "traces_per_method": outcomes.budget,
        "isolation": sorted({mark.isolation for mark in outcomes.run.marks if mark.isolation}),
        "finding": _finding([*tables["differences"], *tables["maps"]]),
        "notes": _notes(outcomes, tables),
    }


def describe(summary: Record) -> str:
    settings = summary["settings"]
    return (
        f"{summary['model']} on {summary['benchmark']}: {summary['problems']:,} problems, "
        f"{summary['traces_per_method']:,} traces a problem for each method. "
        f"Seed {settings['seed']}, τ from {settings['tau_from']}, at most {settings['max_tokens']:,} tokens, "
        f"{summary['backend']}, {summary['dtype']}."
        + (f" Code isolation: {' and '.join(summary['isolation'])}." if summary["isolation"] else "")
    )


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
    return f"{count}: {'; '.join(found)}."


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
    if left_out := len(run.marks) - len(outcomes.ids) * outcomes.budget * len(outcomes.sweeps):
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
