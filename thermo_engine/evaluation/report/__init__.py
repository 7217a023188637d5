"""`Report`: from run folders to the paper's tables and figures, with intervals. It never imports torch."""

import os
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from thermo_engine.errors import InputError, warn
from thermo_engine.evaluation.analyses import TITLES, read_analyses
from thermo_engine.evaluation.folder import MANIFEST, PROBLEMS, TRACES, RunFolder
from thermo_engine.evaluation.grades import grade_run
from thermo_engine.evaluation.report.between_runs import compare_runs
from thermo_engine.evaluation.report.findings import describe, findings, summarise, votes_of
from thermo_engine.evaluation.report.outcomes import comparable
from thermo_engine.evaluation.report.tables import TABLES, shown, to_csv, to_latex, to_markdown
from thermo_engine.outputs import write_files

FORMAT_VERSION = 1


class Report:
    """Reads run folders, and grades whatever answers are not graded yet. It needs no model and runs no generated code.

    `runs` describes each run. `tables` holds each table's rows by name, ready for `pandas.DataFrame`.
    `analyses` holds, by run, what `analyze` has stored there.
    """

    def __init__(self, *runs: str | os.PathLike[str]) -> None:
        if not runs:
            raise InputError("give at least one run folder")
        folders = {str(Path(run)): RunFolder(run) for run in runs}
        self.analyses = {name: found for name, folder in folders.items() if (found := read_analyses(folder.path))}
        folders = {name: folder for name, folder in folders.items() if folder.exists() or name not in self.analyses}
        for folder in folders.values():
            folder.manifest()  # So that a misspelt last run is refused before the first is graded.
        self._outcomes = [comparable(name, grade_run(folder)) for name, folder in folders.items()]
        self.runs: list[dict[str, Any]] = []
        self.tables: dict[str, list[dict[str, Any]]] = {name: [] for name in TABLES}
        votes = {outcomes.name: votes_of(outcomes) for outcomes in self._outcomes}
        for outcomes in self._outcomes:
            tables = findings(outcomes, votes[outcomes.name])
            self.runs.append(summarise(outcomes, tables))
            for name, rows in tables.items():
                self.tables[name] += [{"run": outcomes.name} | row for row in rows]
        self.tables["between_runs"], self._finding = compare_runs(self._outcomes, votes)

    def to_dict(self) -> dict[str, Any]:
        """What `report --json` prints."""
        analyses = [{"run": run} | each.to_dict() for run, found in self.analyses.items() for each in found]
        return {
            "format_version": FORMAT_VERSION,
            "runs": self.runs,
            "finding": self._finding,
            "tables": self.tables,
            "analyses": analyses,
        }

    def save_html(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """One page with the tables, charts and traces, which needs no other file and no network."""
        from thermo_engine.evaluation.report.page import render_page  # Needs matplotlib.

        path = Path(file).expanduser()
        if path.name in (MANIFEST, PROBLEMS, TRACES) and RunFolder(path.parent).exists():
            raise InputError(f"{path} is part of a run; give the page another name")
        page = render_page(self._outcomes, self.runs, self._finding, self.tables, self.analyses)
        write_files({path: _encoded(page)}, _is_a_report, overwrite=overwrite)

    def export(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Each table that has rows as NAME.csv, NAME.md and NAME.tex, and each figure as NAME.pdf and NAME.svg."""
        if (path := Path(folder).expanduser()).is_file():
            raise InputError(f"{path} is a file; an export has several files, so name a folder")
        files: dict[str, bytes] = {}
        for name, rows, as_shown in self._exports():
            texts = {"csv": to_csv(rows), "md": to_markdown(*as_shown), "tex": to_latex(*as_shown)}
            files |= {f"{name}.{suffix}": _encoded(text) for suffix, text in texts.items()}
        files |= self._figures()
        write_files({path / name: content for name, content in files.items()}, _is_the_same_export, overwrite=overwrite)

    def _figures(self) -> dict[str, bytes]:
        """The figures by file name. With several runs, a name ends in its run's number, counted from 1."""
        try:
            from thermo_engine.evaluation.report import charts  # Needs matplotlib.
        except InputError as error:
            warn(f"only the tables are exported, since {error.template}")
            return {}
        from thermo_engine.evaluation.report.charts import draw_analysis

        runs = [run["run"] for run in self.runs]
        folders = [*dict.fromkeys([*runs, *self.analyses])]
        endings = {run: f"_{number}" if folders[1:] else "" for number, run in enumerate(folders, 1)}
        if undrawn := [method for run in self.runs for method in run["methods"] if not charts.can_draw(method)]:
            warn(f"the figures' font lacks letters of the name {undrawn[0]!r}, and its table needs XeLaTeX or LuaLaTeX")
        files = {}
        for suffix in ("pdf", "svg"):
            for name, rows in self.tables.items():
                for run, image in charts.draw(name, rows, self.runs, suffix).items():
                    files[f"{name}{endings[run]}.{suffix}"] = image
            for run, each in ((run, each) for run, found in self.analyses.items() for each in found):
                try:
                    files[f"{each.kind}{endings[run]}.{suffix}"] = draw_analysis(each, suffix)
                except (LookupError, TypeError, ValueError) as error:
                    raise InputError(f"the {each.kind} analysis of {run} is damaged ({error}); run it again") from None
        return files

    def _exports(self) -> Iterator[tuple[str, list[dict[str, Any]], Any]]:
        """Each table's name and rows, and its title, note, headers, cells and numeric headers."""
        for name, rows in self.tables.items():
            if rows:
                table = TABLES[name]
                yield name, rows, (table.title, table.note, *table.shown(rows, len(self.runs) > 1))
        analysed: dict[str, list[dict[str, Any]]] = {}
        for each in self.to_dict()["analyses"]:
            for name, rows in each["tables"].items():
                analysed.setdefault(f"{each['kind']}_{name}", []).extend({"run": each["run"]} | row for row in rows)
        for name, rows in analysed.items():
            if rows and name.isidentifier():
                columns = dict.fromkeys(column for row in rows for column in row)
                rows = [columns | row for row in rows]
                yield name, rows, (TITLES[name.partition("_")[0]], "", *shown(rows))

    def _repr_html_(self) -> str:
        """For a notebook: the findings, and the tables that the terminal shows."""
        lines = [f"{run['run']}: {describe(run)}" for run in self.runs]
        lines += [text for run in self.runs for text in (run["finding"], *run["notes"])] + [self._finding]
        lines += [sentence for found in self.analyses.values() for each in found for sentence in each.summary]
        parts = [f"<p>{escape(line)}</p>" for line in lines if line]
        for name, rows in self.tables.items():
            if rows and (table := TABLES[name]).brief:
                headers, cells, _ = table.shown(rows, len(self.runs) > 1)
                body = _html_row("th", headers) + "".join(_html_row("td", row) for row in cells)
                parts.append(f"<h4>{escape(table.title)}</h4><table>{body}</table>")
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def __repr__(self) -> str:
        return f"Report({', '.join(repr(run['run']) for run in self.runs)})"


def _html_row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _is_a_report(old: bytes, _: bytes) -> bool:
    return b" thermo-engine report</title>" in old


def _is_the_same_export(old: bytes, new: bytes) -> bool:
    """A figure by its maker, and a table by its title or its header, to which a later version may have added."""
    if new.startswith((b"%PDF", b"<?xml")):
        return old[:4] == new[:4] and b"thermo-engine" in old
    old, new = (re.sub(rb"(?<=\.\*\*) .*", b"", text.splitlines()[0]) for text in (old, new))
    return old == new or (old.startswith(b"run,") and old.count(b",") > 2 and {*old.split(b",")} <= {*new.split(b",")})
