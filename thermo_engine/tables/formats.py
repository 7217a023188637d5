"""Chooses a file's format, by its name where that settles it and otherwise by its content, and yields its rows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from thermo_engine.errors import InputError
from thermo_engine.extras import needs_extra
from thermo_engine.tables import decoding
from thermo_engine.tables.decoding import Source, as_text, name_of, open_bytes
from thermo_engine.tables.delimited import delimited_rows, find_header
from thermo_engine.tables.doubts import doubting
from thermo_engine.tables.json_rows import json_values
from thermo_engine.tables.row import Row, column_key, is_blank


def read_rows(path: Source, columns: Sequence[str], *, lines_are: str | None = None) -> Iterator[Row]:
    """The rows of a JSON Lines, JSON, CSV, TSV or Parquet file, or of standard input for `-`. There is at least one.

    `columns` are the names that the caller knows, by which a header is told from a title. If plain text is welcome,
    `lines_are` is the column under which each of its lines, or each bare JSON string, is given.
    """
    name, empty = name_of(path), True
    with open_bytes(path) as file:
        place = f"{name}, at its start"
        try:
            for row in doubting(_rows(file, name, Path(path).suffix.lower(), columns, lines_are), columns):
                empty, place = False, f"after {row.where}"
                yield row
        except MemoryError:
            raise InputError(f"{place}: a row is too large for the memory that is free") from None
    if empty:
        raise InputError(f"{name} has no rows")


def _rows(file: IO[bytes], name: str, suffix: str, columns: Sequence[str], lines_are: str | None) -> Iterator[Row]:
    is_parquet = file.read(4) == b"PAR1" or suffix == ".parquet"
    file.seek(0)
    if is_parquet:
        yield from _parquet_rows(file, name)
    else:
        with as_text(file, name) as text:
            yield from _text_rows(text, name, suffix, columns, lines_are)


def _text_rows(text: IO[str], name: str, suffix: str, columns: Sequence[str], lines_are: str | None) -> Iterator[Row]:
    start = "".join(text.read(4096).split())
    text.seek(0)
    if not start:
        return
    plain = suffix == ".txt" and lines_are is not None
    if (
        start.startswith(('{"', "[{"))
        or suffix in (".json", ".jsonl", ".ndjson")
        or (not plain and start.startswith('["'))
    ):
        for where, value in json_values(text, name):
            yield from _json_rows(where, value, columns, lines_are)
        return
    header = find_header(text, columns)
    # A spreadsheet's "Unicode text" is a table with tabs, under a .txt name.
    if header and (not plain or header.separator == "\t"):
        yield from delimited_rows(text, name, header)
    elif lines_are and (plain or not suffix):
        text.seek(0)
        for number, line in enumerate(text, 1):
            if content := line.strip().strip("\ufeff\x1a"):
                yield Row(f"{name}, line {number}", [(lines_are, content)])
    else:
        text.seek(0)
        raise InputError(
            f"{name}, line 1: expected a header with columns such as {', '.join(columns[:4])}, "
            f"but found {text.readline(80).strip()!r}"
        )


def _json_rows(where: str, value: object, columns: Sequence[str], lines_are: str | None) -> Iterator[Row]:
    if isinstance(value, dict) and not set(map(column_key, value)) & set(map(column_key, columns)):
        # A wrapper such as {"data": [...]}.
        lists = [rows for rows in value.values() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
        if len(lists) == 1:
            for number, row in enumerate(lists[0], 1):
                yield from _json_rows(f"{where}, row {number}", row, columns, lines_are)
            return
    if isinstance(value, dict) and (labels := _pandas_labels(value)):
        for label in labels:
            cells = {name: column[label] for name, column in value.items()}
            yield from _json_rows(f"{where}, row {label}", cells, columns, lines_are)
    elif isinstance(value, dict):
        if not all(map(is_blank, value.values())):
            yield Row(where, value.items())
    elif lines_are and isinstance(value, str):
        yield Row(where, [(lines_are, value)])
    elif value is not None:
        raise InputError(f'{where}: a row must be a JSON object, such as {{"{columns[0]}": ...}}')


def _pandas_labels(value: dict[str, Any]) -> list[str]:
    """The rows' labels, if this is what `DataFrame.to_json` writes by default: {"prompt": {"0": ...}, ...}."""
    first = next(iter(value.values()), None)
    alike = isinstance(first, dict) and all(isinstance(c, dict) and c.keys() == first.keys() for c in value.values())
    return list(first) if isinstance(first, dict) and alike and all(map(str.isdecimal, first)) else []


def _parquet_rows(file: IO[bytes], name: str) -> Iterator[Row]:
    with needs_extra("parquet", f"reading {name}"):
        import pyarrow
        import pyarrow.parquet
    try:
        parquet = pyarrow.parquet.ParquetFile(file)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        if row_bytes > decoding.MAX_ROW_BYTES:  # Before it is unpacked: a small file can hold gigabytes.
            raise decoding.too_large(name, "a row")
        batches = parquet.iter_batches(batch_size=min(256, decoding.MAX_ROW_BYTES // max(row_bytes, 1)))
        for number, record in enumerate((record for batch in batches for record in _records(batch)), 1):
            if not all(map(is_blank, record.values())):
                yield Row(f"{name}, row {number}", record.items())
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{name} is not a readable Parquet file: {error}") from None


def _records(batch: Any) -> list[dict[str, Any]]:
    """Through its shortest decimal form, a float32 0.1 stays 0.1 and does not become 0.10000000149."""
    for place, field in enumerate(batch.schema):
        if str(field.type) == "float":
            batch = batch.set_column(place, field.name, batch.column(place).cast("string").cast("float64"))
    records: list[dict[str, Any]] = batch.to_pylist()
    return records
