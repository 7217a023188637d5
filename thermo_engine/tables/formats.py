"""Chooses a file's format, by its name where that settles it and otherwise by its content, and yields its rows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from thermo_engine.errors import InputError, doubt
from thermo_engine.extras import needs_extra
from thermo_engine.tables import decoding
from thermo_engine.tables.columns import Columns, column_key
from thermo_engine.tables.decoding import CutShort, Source, as_text, name_of, open_bytes
from thermo_engine.tables.delimited import delimited_rows, find_header
from thermo_engine.tables.doubts import doubting
from thermo_engine.tables.json_rows import json_values
from thermo_engine.tables.row import Row, is_blank


def read_rows(
    path: Source, columns: Columns | Sequence[str], *, lines_are: str | None = None, may_be_torn: bool = False
) -> Iterator[Row]:
    """The rows of a JSON Lines, JSON, CSV, TSV or Parquet file, or of standard input for `-`. There is at least one.

    `columns` are the roles, or just the names, that the caller knows. If plain text is welcome, `lines_are` is the
    column under which each of its lines, or each bare JSON string, is given. With `may_be_torn`, a last line that
    was cut short is left out with a warning.
    """
    if not isinstance(columns, Columns):
        columns = Columns({column: (column,) for column in columns})
    name, empty = name_of(path), True
    with open_bytes(path) as file:
        place = f"{name}, at its start"
        try:
            rows = _rows(file, name, Path(path).suffix.lower(), columns.known, lines_are, may_be_torn)
            for row in doubting(_with_roles(rows, columns, name), of_prompts=lines_are is not None):
                empty, place = False, f"after {row.where}"
                yield row
        except MemoryError:
            raise InputError(f"{place}: a row is too large for the memory that is free") from None
    if empty:
        raise InputError(f"{name} has no rows")


def _with_roles(rows: Iterator[Row], columns: Columns, name: str) -> Iterator[Row]:
    """Refuses a named column that no row has, since its role would otherwise go unread without a word."""
    unseen, headers = [role for role, column in columns.named.items() if column], []
    for row in rows:
        row.columns, headers = columns, row.headers
        unseen = [role for role in unseen if not row.has(role)]
        yield row
    if unseen and headers:
        raise InputError(
            f"--column {unseen[0]}={columns.named[unseen[0]]}: {name} has no such column; "
            f"it has {', '.join(header[:40] for header in headers[:12])}"
        )


def _rows(
    file: IO[bytes], name: str, suffix: str, columns: Sequence[str], lines_are: str | None, may_be_torn: bool
) -> Iterator[Row]:
    is_parquet = file.read(4) == b"PAR1" or suffix == ".parquet"
    file.seek(0)
    if is_parquet:
        yield from _parquet_rows(file, name)
        return
    with as_text(file, name, may_be_torn=may_be_torn) as text:
        try:
            yield from _text_rows(text, name, suffix, columns, lines_are)
        except CutShort as error:
            if not may_be_torn:
                raise
            doubt(f"{error.where}: the last line is cut short, as by a full disk; the rows before it are used")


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
            f"but found {text.readline(80).strip()!r}; name other columns with --column ROLE=NAME"
        )


def _json_rows(where: str, value: object, columns: Sequence[str], lines_are: str | None) -> Iterator[Row]:
    if isinstance(value, dict) and (wrapped := _wrapped_rows(value, columns)):
        for number, row in enumerate(wrapped, 1):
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


def _wrapped_rows(value: dict[str, Any], columns: Sequence[str]) -> list[Any]:
    """The rows inside a wrapper such as {"data": [...]}, which has one list of objects and no column of its own."""
    lists = [key for key, rows in value.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    if len(lists) != 1:
        return []
    rows: list[Any] = value[lists[0]]
    # Under a name such as `responses`, objects are rows if they have ids, and otherwise one row's samples or messages.
    own = value.keys() - lists if "id" in rows[0] and "role" not in rows[0] else value.keys()
    return [] if set(map(column_key, own)) & set(map(column_key, columns)) else rows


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
