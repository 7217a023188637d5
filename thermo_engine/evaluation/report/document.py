"""`Report`: the tables of one or more runs, and the files that they can be saved as."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thermo_engine.errors import InputError
from thermo_engine.evaluation.analyses import read_analyses
from thermo_engine.evaluation.folder import MANIFEST, PROBLEMS, TRACES, RunFolder
from thermo_engine.evaluation.grades import grade_run
from thermo_engine.evaluation.report.cells import shown
from thermo_engine.evaluation.report.exports import cells_to_markdown, to_csv, to_markdown
from thermo_engine.evaluation.report.findings import findings
from thermo_engine.evaluation.report.outcomes import comparable
from thermo_engine.evaluation.report.summary import summarise
from thermo_engine.evaluation.report.tables import TABLES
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
        for outcomes in self._outcomes:
            tables = findings(outcomes)
            self.runs.append(summarise(outcomes, tables))
            for name, rows in tables.items():
                self.tables[name] += [{"run": outcomes.name} | row for row in rows]

    def to_dict(self) -> dict[str, Any]:
        """What `report --json` prints."""
        analyses = [{"run": run} | each.to_dict() for run, found in self.analyses.items() for each in found]
        return {"format_version": FORMAT_VERSION, "runs": self.runs, "tables": self.tables, "analyses": analyses}

    def save_html(self, file: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """One page with the tables, charts and traces, which needs no other file and no network."""
        from thermo_engine.evaluation.report.page import render_page  # Needs matplotlib.

        path = Path(file).expanduser()
        if path.name in (MANIFEST, PROBLEMS, TRACES) and RunFolder(path.parent).exists():
            raise InputError(f"{path} is part of a run; give the page another name")
        page = render_page(self._outcomes, self.runs, self.tables, self.analyses)
        write_files({path: _encoded(page)}, _is_a_report, overwrite=overwrite)

    def export(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Each table that has rows, as NAME.csv and NAME.md. An analysis's tables are named KIND_NAME."""
        files: dict[str, str] = {}
        for name, rows, markdown in self._exports():
            files |= {f"{name}.csv": to_csv(rows), f"{name}.md": markdown}
        if (path := Path(folder).expanduser()).is_file():
            raise InputError(f"{path} is a file; --export writes several tables, so name a folder")
        write_files(
            {path / name: _encoded(text) for name, text in files.items()}, _is_the_same_table, overwrite=overwrite
        )

    def _exports(self) -> Iterator[tuple[str, list[dict[str, Any]], str]]:
        for name, rows in self.tables.items():
            if rows:
                yield name, rows, to_markdown(TABLES[name], rows, several_runs=len(self.runs) > 1)
        analysed: dict[str, list[dict[str, Any]]] = {}
        for each in self.to_dict()["analyses"]:
            for name, rows in each["tables"].items():
                analysed.setdefault(f"{each['kind']}_{name}", []).extend({"run": each["run"]} | row for row in rows)
        for name, rows in analysed.items():
            if rows and name.isidentifier():
                columns = dict.fromkeys(column for row in rows for column in row)
                rows = [columns | row for row in rows]
                yield name, rows, cells_to_markdown(*shown(rows))

    def __repr__(self) -> str:
        return f"Report({', '.join(repr(run['run']) for run in self.runs)})"


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _is_a_report(old: bytes, _: bytes) -> bool:
    return b" thermo-engine report</title>" in old


def _is_the_same_table(old: bytes, new: bytes) -> bool:
    """By its title, or its header."""
    return old.splitlines()[0] == new.splitlines()[0]
