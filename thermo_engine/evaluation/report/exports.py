"""A table as CSV or Markdown, in which users' text can become no formula, no markup and no terminal code."""

import csv
import io
import re

from thermo_engine.evaluation.report.tables import Record, Table

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$!#:]|(?<=www)\.")


def to_csv(rows: list[Record]) -> str:
    """Unrounded, with shares as fractions. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in row.values())
    return text.getvalue()


def to_markdown(table: Table, rows: list[Record], *, several_runs: bool) -> str:
    columns = table.shown_columns(rows, several_runs)
    cells, numeric = [[c.show(row) for c in columns] for row in rows], [c.header for c in columns if c.kind != "text"]
    return f"**{table.title}.** {table.note}\n\n" + cells_to_markdown([c.header for c in columns], cells, numeric)


def cells_to_markdown(headers: list[str], rows: list[list[str]], numeric: list[str]) -> str:
    lines = [headers, ["---:" if header in numeric else "---" for header in headers]]
    lines += [[cell if h in numeric else _escaped(cell) for h, cell in zip(headers, row, strict=True)] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _inert(cell: str) -> str:
    cell = _CONTROL.sub(lambda control: ascii(control[0])[1:-1], cell)
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _escaped(text: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in text)
    return _MARKUP.sub(r"\\\g<0>", printable)
