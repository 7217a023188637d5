"""Takes checked values from a checkpoint's JSON, which anyone may have written. A null counts as absent."""

from collections.abc import Mapping
from typing import Any

from thermo_engine.errors import InputError


def count(table: Mapping[str, Any], key: str, default: int | None = None, *, limit: int = 2**24) -> int:
    value = default if table.get(key) is None else table[key]
    if type(value) is not int or not 0 < value <= limit:
        raise _wrong(key, value, f"a whole number from 1 to {limit}")
    return value


def positive(table: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if table.get(key) is None else table[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 < value < 1e30:
        raise _wrong(key, value, "a positive number")
    return float(value)


def flag(table: Mapping[str, Any], key: str, default: bool = False) -> bool:
    value = default if table.get(key) is None else table[key]
    if value not in (True, False):
        raise _wrong(key, value, "true or false")
    return bool(value)


def section(table: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = table.get(key) or {}
    if not isinstance(value, dict):
        raise _wrong(key, value, "an object")
    return value


def one_line(value: object) -> str:
    """Foreign text made fit for a message: short, and free of line breaks and terminal controls."""
    return " ".join("".join(char if char.isprintable() else " " for char in str(value)[:200]).split()).rstrip(".")


def _wrong(key: str, value: object, expected: str) -> InputError:
    found = "missing" if value is None else one_line(repr(value))
    return InputError(f"`{key}` is {found}; set it to {expected}.")
