"""`Report`: from runs and tables of traces to tables and figures, with intervals. It never imports torch."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any, Unpack

from thermo_engine.api.checks import one_of
from thermo_engine.api.declaration import Checked, lists_options
from thermo_engine.errors import InputError, option, warn
from thermo_engine.evaluation.analyses import TITLES, read_analyses
from thermo_engine.evaluation.folder import MANIFEST, PROBLEMS, TRACES, RunFolder
from thermo_engine.evaluation.grades import GradedTraces, grade_run
from thermo_engine.evaluation.judge import REPORT_OPTIONS, Judge, ReportKeywords
from thermo_engine.evaluation.report.between_runs import compare_runs
from thermo_engine.evaluation.report.findings import MAX_ALL_PAIRS, findings
from thermo_engine.evaluation.report.outcomes import Outcomes, comparable
from thermo_engine.evaluation.report.summary import describe, summarise, tokens_lead
from thermo_engine.evaluation.report.tables import TABLES, brief_tables, shown, to_csv, to_latex, to_markdown
from thermo_engine.evaluation.report.votes import votes_of
from thermo_engine.evaluation.trace_table import grade_table
from thermo_engine.outputs import write_files
from thermo_engine.readers import refuse_column_flags

FORMAT_VERSION = 1

Traces = str | os.PathLike[str] | Iterable[Mapping[str, Any]]  # A run's folder, a table's file, or rows.


class ReportOptions(Checked):
    """The options of a report, which say how it reads and grades each of its sources."""

    declared = REPORT_OPTIONS

    def graded(self, source: Traces) -> GradedTraces:
        judge = Judge.among(self.given)
        if (folder := _folder(source)) is None:
            return grade_table(source, judge, self.task, self.column, self.encoding)
        return grade_run(folder, judge=judge)

    def check(self, sources: Iterable[Traces]) -> None:
        """So that a misspelt last run is refused before the first is graded."""
        folders = [*map(_folder, sources)]
        for folder in filter(None, folders):
            task = folder.manifest().task
            if all(folders):
                refuse_column_flags(self.column, folder.path)
                if self.task not in (None, task):
                    raise InputError(f"{folder.path} is graded as {task}; leave out {option('task')}")


def _folder(source: Traces) -> RunFolder | None:
    """None for a table. A name that is not there is taken for a folder's, unless it has a suffix."""
    if not isinstance(source, str | os.PathLike) or os.fspath(source) == "-":
        return None
    path = (folder := RunFolder(source)).path
    return folder if os.path.isdir(path) or not (os.path.exists(path) or path.suffix) else None


class Report:
    """Compares the methods of runs, or of tables of traces from anywhere. It needs no model and runs no generated code.

    `runs` describes each run or table. `tables` holds each table's rows by name, ready for `pandas.DataFrame`.
    `analyses` holds, by run, what `analyze` has stored there.
    """

    @lists_options(REPORT_OPTIONS)
    def __init__(self, *runs: Traces, **given: Unpack[ReportKeywords]) -> None:
        options = ReportOptions(**given)
        if not runs:
            raise InputError("give at least one run folder, or a table of traces")
        sources = {_name(run, place if runs[1:] else None): run for place, run in enumerate(runs, 1)}
        folders = {name: folder for name, source in sources.items() if (folder := _folder(source))}
        self.analyses = {name: found for name, folder in folders.items() if (found := read_analyses(folder.path))}
        sources = {name: each for name, each in sources.items() if name not in self.analyses or folders[name].exists()}
        options.check(sources.values())
        self._outcomes = [comparable(name, options.graded(source)) for name, source in sources.items()]
        if options.baseline is not None:
            methods = dict.fromkeys(method for outcomes in self._outcomes for method in outcomes.run.variants)
            one_of(options.baseline, option("baseline"), tuple(methods))
        self.runs: list[dict[str, Any]] = []
        self.tables: dict[str, list[dict[str, Any]]] = {name: [] for name in TABLES}
        votes = {outcomes.name: votes_of(outcomes) for outcomes in self._outcomes}
        leading: list[str] = []
        for outcomes in self._outcomes:
            baseline = _baseline(outcomes, options.baseline)
            tables = findings(outcomes, votes[outcomes.name], baseline)
            self.runs.append(summarise(outcomes, tables, baseline))
            leading += ["by_tokens"] if tokens_lead(outcomes, tables) else []
            for name, rows in tables.items():
                self.tables[name] += [{"run": outcomes.name} | row for row in rows]
        self.tables["between_runs"], self._finding = compare_runs(self._outcomes, votes, options.baseline)
        self.tables = {name: self.tables[name] for name in [*leading, *TABLES]}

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
        for name, rows, title, as_shown, for_print in self._exports():
            texts = {"csv": to_csv(rows), "md": to_markdown(title, *as_shown), "tex": to_latex(name, title, *for_print)}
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
                    files[f"{each.kind}{endings[run]}.{suffix}"] = charts.draw_analysis(each, suffix)
                except (LookupError, TypeError, ValueError) as error:
                    raise InputError(f"the {each.kind} analysis of {run} is damaged ({error}); run it again") from None
        return files

    def _exports(self) -> Iterator[tuple[str, list[dict[str, Any]], str, Any, Any]]:
        """Each table's name, rows and title, and then its note and what is shown of it, on a screen and in print."""
        for name, rows in self.tables.items():
            if rows:
                table, several = TABLES[name], len(self.runs) > 1
                yield name, rows, table.title, (table.note, *table.shown(rows, several)), table.for_print(rows, several)
        analysed: dict[str, list[dict[str, Any]]] = {}
        for each in self.to_dict()["analyses"]:
            for name, rows in each["tables"].items():
                analysed.setdefault(f"{each['kind']}_{name}", []).extend({"run": each["run"]} | row for row in rows)
        for name, rows in analysed.items():
            if rows and name.isidentifier():
                columns = dict.fromkeys(column for row in rows for column in row)
                rows = [columns | row for row in rows]
                yield name, rows, TITLES[name.partition("_")[0]], ("", *shown(rows)), ("", *shown(rows))

    def _repr_html_(self) -> str:
        """For a notebook: the findings, and the tables that the terminal shows."""
        lines = [f"{run['run']}: {describe(run)}" for run in self.runs]
        lines += [text for run in self.runs for text in (run["finding"], *run["notes"])] + [self._finding]
        lines += [sentence for found in self.analyses.values() for each in found for sentence in each.summary]
        parts = [f"<p>{escape(line)}</p>" for line in lines if line]
        for name in brief_tables(self.tables):
            headers, cells, _ = TABLES[name].shown(self.tables[name], len(self.runs) > 1)
            body = _html_row("th", headers) + "".join(_html_row("td", row) for row in cells)
            parts.append(f"<h4>{escape(TABLES[name].title)}</h4><table>{body}</table>")
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def __repr__(self) -> str:
        return f"Report({', '.join(repr(run['run']) for run in self.runs)})"


def _name(source: Traces, place: int | None) -> str:
    return str(Path(source)) if isinstance(source, str | os.PathLike) else f"table {place}" if place else "table"


def _baseline(outcomes: Outcomes, named: str | None) -> str | None:
    """The pairs of many methods are too many to read, and their correction would hide every difference."""
    if named in outcomes.sweeps:
        return named
    return next(iter(outcomes.sweeps)) if len(outcomes.sweeps) > MAX_ALL_PAIRS else None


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
