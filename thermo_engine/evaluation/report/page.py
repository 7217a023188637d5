"""The report as one HTML page."""

import base64
import hashlib
from importlib.resources import files

from thermo_engine.evaluation.analyses import TITLES, Analysis
from thermo_engine.evaluation.html import render
from thermo_engine.evaluation.report.charts import draw
from thermo_engine.evaluation.report.outcomes import Outcomes
from thermo_engine.evaluation.report.reading import packed, question
from thermo_engine.evaluation.report.summary import describe
from thermo_engine.evaluation.report.tables import TABLES, Record, shown

MOST_CHARACTERS = 32_000_000  # Of traces' texts, shared evenly among the problems.
_PREVIEW = 120


def render_page(
    runs: list[Outcomes],
    summaries: list[Record],
    finding: str | None,
    tables: dict[str, list[Record]],
    analyses: dict[str, list[Analysis]],
) -> str:
    script = files(__package__).joinpath("page.js").read_text("utf-8")
    return render(
        __package__,
        runs=[summary | {"description": describe(summary)} for summary in summaries],
        finding=finding,
        sections=[_section(name, rows, summaries) for name, rows in tables.items() if rows],
        analyses=[_analysis(run, each) for run, found in analyses.items() for each in found],
        problems=_problems(runs),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _section(name: str, rows: list[Record], summaries: list[Record]) -> Record:
    images = draw(name, rows, [run["run"] for run in summaries], "svg")
    return {
        "name": name,
        "table": TABLES[name],
        "columns": TABLES[name].shown_columns(rows, len(summaries) > 1),
        "rows": rows,
        "charts": {run: _base64(image) for run, image in images.items()},
    }


def _analysis(run: str, analysis: Analysis) -> Record:
    return {
        "title": f"{TITLES[analysis.kind]} ({run})",
        "summary": analysis.summary,
        "tables": [shown(rows) for rows in analysis.tables.values() if rows],
        "figure": _base64(analysis.figure),
        "page": analysis.page,
    }


def _problems(runs: list[Outcomes]) -> list[Record]:
    found = [(outcomes, id, marks) for outcomes in runs for id, marks in outcomes.run.by_problem().items()]
    problems = []
    for outcomes, id, marks in found:
        run, problem = outcomes.run, outcomes.run.problems[id]
        scores = {method: [m.correct for m in marks.values() if m.method == method] for method in run.manifest.methods}
        problems.append(
            {
                "run": outcomes.name,
                "id": id,
                "preview": question(problem)[:_PREVIEW],
                "gold": problem.gold or "",
                "right": ", ".join(f"{method} {sum(right)}/{len(right)}" for method, right in scores.items() if right),
                "packed": packed(run, problem, marks.values(), MOST_CHARACTERS // len(found)),
            }
        )
    return problems


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
