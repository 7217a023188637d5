"""Checks of one argument each. A refusal names the flag, the expected form and the value."""

import re
import reprlib
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from thermo_engine.errors import InputError

_MAX_INT = 2**31 - 1


def whole_number(value: object, flag: str, least: int, most: int = _MAX_INT) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{flag} must be a whole number from {least} to {most:,}, not {brief(value)}")
    return int(value)


def real_number(value: Any, flag: str, least: float, most: float, *, open_below: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most or (open_below and value == least):
        span = f"above {least:g} and at most {most:g}" if open_below else f"from {least:g} to {most:g}"
        raise InputError(f"{flag} must be a number {span}, not {brief(value)}")
    return float(value)


def one_of(value: Any, flag: str, choices: Sequence[object]) -> Any:
    if getattr(value, "ndim", 0) or value not in choices:
        raise InputError(f"{flag} must be {', '.join(map(str, choices[:-1]))} or {choices[-1]}, not {brief(value)}")
    return value


def parse_size(size: str | int, flag: str) -> int:
    """Bytes. GB and its kin are powers of 1,000; GiB and a bare G are powers of 1,024."""
    text = size if isinstance(size, str) else brief(size.item() if hasattr(size, "item") else size)
    match = re.fullmatch(r"(\d{1,28}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?b?)|b?)", text.strip().lower())
    if not match:
        raise InputError(f"{flag} must be a size such as 2GiB or 512MB, not {brief(size)}")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)


def brief(value: object) -> str:
    """A value of any size, made fit for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python will not print an integer of thousands of digits.
        return "a number of that size"
