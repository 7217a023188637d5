"""The options of a multiple-choice question: reads them from a row, and letters them into its prompt."""

import re
from collections.abc import Sequence

from thermo_engine.tables.row import Row

OPTION_COLUMNS = ("options", "choices")
LETTERS = "ABCDEFGHIJ"


def options_of(row: Row) -> list[str]:
    """From a list, a mapping by letter, or columns named A, B, C, D and so on. Empty if the row has none."""
    cell = row.structure("options")
    if cell is None and not row.is_named("options") and set("ABCD") <= set(row.headers):
        cell = [row.value(letter) for letter in LETTERS if letter in row.headers]
    if isinstance(cell, dict):
        by_letter = sorted(map(str, cell)) == list(LETTERS[: len(cell)])
        cell = [cell[letter] for letter in sorted(cell)] if by_letter else cell.get("text")  # The second is ARC's.
    if not isinstance(cell, list) or not all(isinstance(option, str | int | float | None) for option in cell):
        return []
    options = ["" if option is None else str(option).strip() for option in cell]
    while options and not options[-1]:  # A table pads the questions that have fewer options than others.
        options.pop()
    if len(options) > len(LETTERS):
        raise row.error(
            f"`{row.column('options')}` has {len(options)} options, and letters are read only up to {LETTERS[-1]}; "
            "write them into the prompt, and add --column options= to ignore that column"
        )
    labels = [re.match(rf"\(?{letter}[.):．、]\s*", option) for letter, option in zip(LETTERS, options, strict=False)]
    if all(labels):
        return [option[label.end() :] for option, label in zip(options, labels, strict=True) if label]
    return options


def lettered(options: Sequence[str]) -> str:
    return "\n".join(f"{letter}) {option}" for letter, option in zip(LETTERS, options, strict=False))


def are_listed(options: Sequence[str], text: str) -> bool:
    """Whether the text already has every option after its letter."""
    return all(
        re.search(rf"(?<![A-Za-z]){letter}[.):：．、\]}}*\s]{{1,6}}{re.escape(option)}", text)
        for letter, option in zip(LETTERS, options, strict=False)
    )
