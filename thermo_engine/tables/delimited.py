"""Reads CSV and its relatives as spreadsheets save them: any usual separator, and titles above the header."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO

from thermo_engine.errors import InputError, doubt
from thermo_engine.tables import decoding
from thermo_engine.tables.columns import column_key
from thermo_engine.tables.row import Commas, Row

HEADER_SEARCH_LINES = 50

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class Header:
    """A file's line of column names, and the separator found in it."""

    line: int
    separator: str
    names: list[str]
    padded: bool  # written with spaces around the separator, so the cells will be too


def find_header(text: IO[str], columns: Collection[str]) -> Header | None:
    """The first of the opening lines that names the most of `columns`."""
    known = set(map(column_key, columns))
    best, most = None, 0
    text.seek(0)
    for number, line in enumerate(islice(text, HEADER_SEARCH_LINES), 1):
        line = line[:50_000].rstrip("\n")
        for separator in _SEPARATORS:
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            matches = len(known.intersection(column_key(name) for name in names if len(name) < 40))
            # `prompt;` names a column with either separator, but only one leaves it clean.
            if matches > most or (
                matches == most and best and best.line == number and len(best.names) == 1 < len(names)
            ):
                # In a file of one column, a comma can only be part of the text.
                alone = not any(mark in line for mark in _SEPARATORS)
                best, most = (
                    Header(number, _NO_SEPARATOR if alone else separator, names, f"{separator} " in line),
                    matches,
                )
    return best


def delimited_rows(text: IO[str], name: str, header: Header) -> Iterator[Row]:
    commas, width = _commas(text, name, header), max(place for place, each in enumerate(header.names, 1) if each)
    has_doubted = False
    for line, cells in _records(text, name, header):
        if cells[0].strip() == "```":  # Its opening was taken for a title.
            continue
        # Rows may leave off their last, empty cells, but one cell alone is more likely a footer or a broken line.
        if any(cell.strip() for cell in cells[len(header.names) :]) or len(cells) == 1 < sum(map(bool, header.names)):
            raise InputError(
                f"{name}, line {line}: the header on line {header.line} has {len(header.names)} cells, "
                f"but this row has {len(cells)}; put text that holds a separator or a line break in double quotes"
            )
        if re.fullmatch(r"(?:grand |sub)?totals?:?", cells[0].strip(), re.I) and not all(map(str.strip, cells)):
            raise InputError(f"{name}, line {line}: this looks like a spreadsheet's row of totals; remove it")
        if line == header.line + 1 and _are_units(cells):
            raise InputError(f"{name}, line {line}: this looks like a row of units under the header; remove it")
        if len(cells) < width and not has_doubted:
            has_doubted = True
            doubt(f"{name}, line {line}: this row has {len(cells)} of {width} cells; the last are taken as empty")
        cells += [""] * (len(header.names) - len(cells))
        yield Row(f"{name}, line {line}", zip(header.names, map(_unwrapped, cells), strict=False), commas)


def _unwrapped(cell: str) -> str:
    """`="025"` is how exports keep a spreadsheet from dropping the zero."""
    return cell[2:-1] if re.fullmatch(r'="[^"]*"', cell) else cell


def _are_units(cells: list[str]) -> bool:
    """Such as `,(ms),-,[tokens]`. One alone could be a choice, such as `(a)`, so it must be a word or a dash."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    enough = len(filled) > 1 or (len(cells) > 2 and re.search(r"-|[^\W\d]{2}", filled[0]) is not None)
    return enough and len(filled) < len(cells) and all(re.fullmatch(r"-|[(\[][^()\[\]]{1,12}[)\]]", c) for c in filled)


def _records(text: IO[str], name: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each record under the header with the line on which it starts, but for empty ones and repeats of the header."""
    csv.field_size_limit(max(csv.field_size_limit(), decoding.MAX_ROW_BYTES))
    text.seek(0)
    line, size, last = header.line + 1, 0, "\n"

    def lines() -> Iterator[str]:
        """A record may run over any number of lines, as it does after a quote that never closes."""
        nonlocal size, last
        for each in islice(text, header.line, None):
            if (size := size + len(each)) > decoding.MAX_ROW_BYTES:
                raise decoding.too_large(f"{name}, line {line}", "the row, which may have an open quote,")
            if (last := each).endswith("\ufffd"):
                raise csv.Error("the file ends in the middle of a character")
            yield each

    reader = csv.reader(lines(), delimiter=header.separator, skipinitialspace=header.padded, strict=True)
    try:
        for cells in reader:
            if (
                any(cell.strip(" \t\n\x1a") for cell in cells)
                and [cells[0].lstrip("\ufeff"), *cells[1:]] != header.names
            ):
                yield line, [cell.strip(" ") for cell in cells] if header.padded else cells
            line, size = header.line + reader.line_num + 1, 0
    except csv.Error as error:
        cause = "there is text after a closing quote" if "expected after" in str(error) else error
        message = (
            f"{name}, line {line}: {cause}; a cell that opens with a double quote must end with one, "
            'and a quote inside it is written ""'
        )
        # A quote that opens on an earlier line may have swallowed whole rows, so that is never taken for a torn line.
        if not last.endswith("\n") and cause is error and header.line + reader.line_num <= line:
            raise decoding.CutShort(message, f"{name}, line {line}") from None
        raise InputError(message) from None


def _commas(text: IO[str], name: str, header: Header) -> Commas:
    """Whether the file has decimal commas, going by the numbers that can be read in only one way."""
    if header.separator in (",", _NO_SEPARATOR):
        return "plain"
    point = comma = False
    with suppress(decoding.CutShort):  # It is raised again once the rows before it have been read.
        for _, cells in _records(text, name, header):
            for column, cell in zip(header.names, cells, strict=False):
                match = re.fullmatch(r"-?(\d+)([.,])(\d+)", cell.strip())
                if not match:
                    continue
                if match[1] == "0" or column_key(column) == "tau" or (match[2] == "." and len(match[3]) != 3):
                    point, comma = point or match[2] == ".", comma or match[2] == ","
    if comma:
        return "unclear" if point else "decimal"
    return "unclear" if header.separator == ";" and not point else "plain"
