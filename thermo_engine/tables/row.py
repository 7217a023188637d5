"""One row of any format, and how its cells become text and numbers."""

import math
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Literal

from thermo_engine.errors import InputError

# What a comma between digits means in a file: nothing special, a decimal mark, or either.
Commas = Literal["plain", "decimal", "unclear"]

_CONFLICT = object()


@lru_cache(maxsize=1024)
def column_key(header: str) -> str:
    """`N Tokens`, `nTokens` and `n_tokens` are one column, as are `τ` and `tau`."""
    return re.sub(r"[\W_]", "", header.casefold()).replace("τ", "tau")


class Row:
    """Cells by column name. Where a method takes several names, it reads the first whose cell is not blank."""

    def __init__(self, where: str, cells: Iterable[tuple[str, object]], commas: Commas | None = None) -> None:
        """Only a table of text, such as CSV, gives `commas`."""
        self.where = where
        self.commas = commas or "plain"
        self._is_all_text = commas is not None
        self._headers: list[str] = []
        self._cells: dict[str, object] = {}
        for header, cell in cells:
            self._headers.append(header)
            if self._cells.setdefault(column_key(header), cell) not in (cell,):
                self._cells[column_key(header)] = _CONFLICT

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")

    def missing(self, *names: str) -> InputError:
        """The error for a row with no value in any of these columns."""
        if blank := [name for name in names if self.has(name)]:
            return self.error(f"`{blank[0]}` is empty")
        found = ", ".join(map(_shown, self._headers[:12]))
        return self.error(f"expected a column named {' or '.join(f'`{name}`' for name in names)}, but found {found}")

    def has(self, *names: str) -> bool:
        return any(column_key(name) in self._cells for name in names)

    def value(self, *names: str) -> object:
        return self._first(names)[1]

    def text(self, *names: str) -> str | None:
        """Text exactly as written, so that `025` stays `025`. A stored number 18.0 is `18`."""
        name, cell = self._first(names)
        if cell is None or isinstance(cell, str):
            return cell
        if isinstance(cell, float):
            return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else repr(cell)
        if isinstance(cell, int | Decimal):
            return str(cell)
        if isinstance(cell, bytes):  # Some writers of Parquet do not mark text as such.
            with suppress(UnicodeDecodeError):
                return cell.decode()
        raise self.error(f"`{name}` must be text or a number, not {_shown(cell)}")

    def texts(self, *names: str) -> Iterator[tuple[str, str]]:
        """Those of these columns that hold text, with it."""
        return ((name, cell) for name in names if isinstance(cell := self._cells.get(column_key(name)), str) and cell)

    def says_missing(self, name: str) -> bool:
        """Whether the cell is what R, pandas or a database writes in a table of text for no value."""
        return self._is_all_text and self.verbatim(name).strip() in ("NA", "<NA>", "NaN", "nan", "NULL", "null", "\\N")

    def verbatim(self, name: str) -> str:
        """Like `text`, but a cell of nothing but spaces is kept, and a missing one is empty."""
        cell = self._cells.get(column_key(name))
        return cell if isinstance(cell, str) else self.text(name) or ""

    def answer(self, *names: str) -> str | None:
        """Text that may be a number with a decimal comma, which is then given a point."""
        name, text = self._first(names)[0], (self.text(*names) or "").strip()
        if re.fullmatch(r"#(?:N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)", text):
            raise self.error(f"`{name}` is {text}, a spreadsheet's error; correct the cell, or empty it")
        if re.fullmatch(r"'[-−]?\d[\d.,/]*", text):  # How a spreadsheet is told that 025 or 1/2 is text.
            text = text[1:]
        if self.commas == "decimal" and re.fullmatch(r"[-−]?[1-9]\d{0,2}(?:\.\d{3})+", text):
            raise self.error(
                f"`{name}` is {text}, in a file with decimal commas; "
                f"write {text.replace('.', '')} for a whole number, or ${text}$ to keep it as it is"
            )
        if self.commas == "plain" or not re.fullmatch(r"[-−]?\d+,\d+ ?%?", text):
            return text or None
        if re.match(r"[-−]?0,", text) or (self.commas == "decimal" and not re.fullmatch(r"\D?\d{1,3},\d{3}", text)):
            return text.replace(",", ".")
        raise self.error(
            f"`{name}` is {text}, which may or may not have a decimal comma; "
            f"write {text.replace(',', '.')} for a decimal, or ${text}$ to keep it as it is"
        )

    def number(self, name: str) -> float | None:
        """A small real number such as τ, in which a comma can only be a decimal mark."""
        if (text := self.text(name)) is None:
            return None
        if (number := parse_number(text)) is None:
            raise self.error(f"`{name}` must be a number, not {_shown(text)}")
        return number

    def count(self, name: str) -> int | None:
        """A whole number, in which any mark before three digits groups thousands."""
        if (text := self.text(name)) is None:
            return None
        digits = text.strip().lstrip("'+")
        if self.commas != "decimal" and re.fullmatch(r"[1-9]\d{0,2}\.000", digits):
            raise self.error(f"`{name}` is {digits}; write {digits[:-4]} or {digits.replace('.', '')}")
        if match := re.fullmatch(r"([1-9]\d{0,2}(?:[\s,.'’_]\d{3}){1,5}|\d{1,18})(?:[.,]0+)?", digits):
            return int(re.sub(r"\D", "", match[1]))
        if (
            re.fullmatch(r"\d(?:[.,]\d+)?[eE]\+?\d\d?", digits)
            and (number := float(digits.replace(",", "."))).is_integer()
        ):
            return int(number)
        raise self.error(f"`{name}` must be a whole number, 0 or more, not {_shown(text)}")

    def token_ids(self, name: str) -> list[int] | None:
        """A list, whose whole numbers may be stored as `5.0` or as text."""
        if (ids := self.value(name)) is None or (isinstance(ids, list) and all(type(i) is int and i >= 0 for i in ids)):
            return ids
        if isinstance(ids, list) and all(re.fullmatch(r"\d{1,9}(?:\.0)?", str(token)) for token in ids):
            return [int(float(token)) for token in ids]
        raise self.error(f"`{name}` must be a list of token ids, not {_shown(ids)}")

    def flag(self, name: str) -> bool | None:
        if (text := self.text(name)) is None:
            return None
        word = text.strip().casefold()
        if word not in ("true", "yes", "y", "1", "false", "no", "n", "0"):
            raise self.error(f"`{name}` must be true or false, not {_shown(text)}")
        return word in ("true", "yes", "y", "1")

    def _first(self, names: tuple[str, ...]) -> tuple[str, object]:
        for name in names:
            cell = self._cells.get(column_key(name))
            if cell is _CONFLICT:
                raise self.error(f"two columns are named `{name}`, and they differ; remove or rename one")
            if not is_blank(cell):
                return name, cell
        return names[0], None


def parse_number(text: str) -> float | None:
    """A finite number as people type it. A comma is a decimal mark."""
    digits = unicodedata.normalize("NFKC", text).strip().lstrip("'").replace("−", "-").replace(",", ".")
    is_number = re.fullmatch(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", digits)
    return float(digits) if is_number and math.isfinite(float(digits)) else None


def is_blank(cell: object) -> bool:
    """NaN is how pandas writes an empty cell."""
    return (
        cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and math.isnan(cell))
    )


def _shown(cell: object) -> str:
    text = repr(cell[:40]) if isinstance(cell, str) else reprlib.repr(cell)
    return text if len(text) <= 40 else text[:39] + "…"
