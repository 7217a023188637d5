"""A table as CSV or Markdown, in which users' text can become neither a formula nor markup."""

import csv
import io
import re

from thermo_engine.evaluation.report.tables import Record, Table

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$!#:]|(?<=www)\.")


def to_csv(rows: list[Record]) -> str:
    """Unrounded, with shares as fractions. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row.values())
    return text.getvalue()


def to_markdown(table: Table, rows: list[Record], *, several_runs: bool) -> str:
    columns = table.shown_columns(rows, several_runs)
    lines = [[column.header for column in columns], ["---" if c.kind == "text" else "---:" for c in columns]]
    lines += [[_escaped(c.show(row)) if c.kind == "text" else c.show(row) for c in columns] for row in rows]
    return f"**{table.title}.** {table.note}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _escaped(text: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in text)
    return _MARKUP.sub(r"\\\g<0>", printable)
