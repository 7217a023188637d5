"""Reads gold answers: as written, from the box of a worked solution, or as one of a question's options."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from thermo_engine.errors import InputError, doubt
from thermo_engine.tables.choices import LETTERS
from thermo_engine.tables.columns import column_key
from thermo_engine.tables.row import Row, parse_number
from thermo_engine.voting.extraction import boxed_answer

# These are never a trace's own answer, as `answer` may be.
REFERENCE_COLUMNS = ("reward_model.ground_truth", "ground_truth")
GOLD_COLUMNS = ("gold", "answer", "final_answer", *REFERENCE_COLUMNS, "answer_key", "answer_index", "solution")

_NO_VALUE = ("NA", "<NA>", "N/A", "n/a", "NaN", "nan", "NULL", "\\N")


@dataclass(frozen=True)
class Gold:
    """A row's gold answer, which only the whole file can show to be a letter, an index or an option's text."""

    text: str
    options: Sequence[str]
    where: str
    is_number: bool  # Whether the file stores it as a number.

    @classmethod
    def of(cls, row: Row, options: Sequence[str] = ()) -> "Gold":
        if (text := gold_text(row)) is None:
            raise row.missing("gold")
        return cls(text, options, f"{row.where}: `{row.column('gold')}`", isinstance(row.value("gold"), int))

    @property
    def index(self) -> int | None:
        number = parse_number(self.text)
        return int(number) if number is not None and number in range(len(self.options)) else None


def gold_text(row: Row) -> str | None:
    """A list is the parts of one answer."""
    cell = row.value("gold")
    if isinstance(cell, str) and re.match(r"""\[\s*["']""", cell):
        cell = row.structure("gold")
    if isinstance(cell, list) and all(isinstance(item, str | int | float) for item in cell):
        text = ", ".join(map(str, cell)) or None
    else:
        text = row.answer("gold")
    if text is None or column_key(row.column("gold")) != "solution":
        return text
    if final := boxed_answer(text) or ("####" in text and text.rpartition("####")[2].strip()):
        return final
    if row.is_named("gold"):
        return text
    raise row.error(
        "`solution` has no \\boxed{} answer; name the gold answer's column with --column gold=NAME, "
        "or take all of it with --column gold=solution"
    )


def resolve_golds(golds: Sequence[Gold], *, keep_texts: bool = False) -> list[str]:
    """Each as it is graded: a letter, if its row has options. `keep_texts` leaves an option's text as it is."""
    if blank := next((gold for gold in golds if gold.text in _NO_VALUE and not gold.options), None):
        doubt(f"{blank.where} is {blank.text}, which may mark a missing value; it is graded as it is written")
    chosen = [gold for gold in golds if gold.options]
    are_texts = all(gold.text in gold.options for gold in chosen)
    are_indices = not are_texts or all(gold.index is not None for gold in chosen)
    if are_texts and are_indices and not all(gold.is_number for gold in chosen):
        doubt(
            f"{chosen[0].where} is {chosen[0].text}, which is taken for an index from 0 but is also an option's "
            "text; to settle it, write letters, or name a column of them with --column gold=NAME"
        )
    return [_resolve(gold, are_indices, are_texts, keep_texts) if gold.options else gold.text for gold in golds]


def _resolve(gold: Gold, are_indices: bool, are_texts: bool, keep_texts: bool) -> str:
    letters = LETTERS[: len(gold.options)]
    if are_indices and gold.index is not None:
        return letters[gold.index]
    letter = re.fullmatch(r"\(?([A-Za-z])[.)]?", gold.text)
    if letter and letter[1].upper() in letters and (letter[1].isupper() or not are_texts):
        return letter[1].upper()
    if gold.text in gold.options and (are_texts or not gold.text.isdecimal()):
        return gold.text if keep_texts else letters[gold.options.index(gold.text)]
    raise InputError(
        f"{gold.where} is {gold.text[:40]!r}, but with {len(letters)} options it must be a letter up to {letters[-1]}, "
        f"an index from 0 to {len(letters) - 1}, or in every row an option's text; "
        "name another column with --column gold=NAME, or ignore the options with --column options="
    )
