"""A table as CSV, Markdown or LaTeX, in which users' text can become no formula, no markup and no terminal code."""

import csv
import io
import re

from thermo_engine.evaluation.report.tables import Record

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$!#:]|(?<=www)\.")

_ROWS_ON_A_PAGE = 40
_FIT_WIDTH = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_LATEX = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # After the \\ that ends a row, these would be its arguments.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "τ": r"$\tau$",
    "θ": r"$\theta$",
    "β": r"$\beta$",
    "×": r"$\times$",
    "−": "$-$",
}


def to_csv(rows: list[Record]) -> str:
    """Unrounded, with shares as fractions. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in row.values())
    return text.getvalue()


def to_markdown(title: str, note: str, headers: list[str], rows: list[list[str]], numeric: list[str]) -> str:
    lines = [headers, ["---:" if header in numeric else "---" for header in headers]]
    lines += [
        [cell if h in numeric else _as_markdown(cell) for h, cell in zip(headers, row, strict=True)] for row in rows
    ]
    caption = f"**{title}.** {note}\n\n" if note else ""
    return caption + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _inert(cell: str) -> str:
    cell = _CONTROL.sub(lambda control: ascii(control[0])[1:-1], cell)
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _as_markdown(text: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in text)
    return _MARKUP.sub(r"\\\g<0>", printable)


def to_latex(title: str, note: str, headers: list[str], rows: list[list[str]], numeric: list[str]) -> str:
    """For `\\input`: a float that shrinks to the width of the text, or a `longtable` if it would not fit a page."""

    def line(cells: list[str]) -> str:
        signed = (cell.replace("-", "−") if h in numeric else cell for h, cell in zip(headers, cells, strict=True))
        return " & ".join(map(_as_latex, signed)) + r" \\"

    caption = rf"\caption{{{_as_latex(f'{title}. {note}'.strip())}}}"
    columns = "{" + "".join("r" if header in numeric else "l" for header in headers) + "}"
    head = [r"\toprule", " & ".join(map(_as_latex, headers)) + r" \\", r"\midrule"]
    body = [*map(line, rows), r"\bottomrule"]
    if len(rows) > _ROWS_ON_A_PAGE:
        package = "longtable"
        lines = [rf"{{\footnotesize\begin{{longtable}}{columns}", caption + r" \\", *head, r"\endfirsthead"]
        lines += [*head, r"\endhead", *body, r"\end{longtable}}"]
    else:
        package = "graphicx"
        lines = [
            r"\begin{table}",
            r"\centering\small",
            caption + r"\smallskip",
            _FIT_WIDTH,
            rf"\begin{{tabular}}{columns}",
        ]
        lines += [*head, *body, r"\end{tabular}}", r"\end{table}"]
    comment = f"% {_as_latex(title)}, from thermo-engine."
    return "\n".join([comment, f"% It needs the packages booktabs and {package}.", *lines]) + "\n"


def _as_latex(text: str) -> str:
    return "".join(_LATEX.get(char, char) if char.isprintable() else " " for char in text)
