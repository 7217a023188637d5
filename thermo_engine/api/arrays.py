"""Turns numbers in lists, arrays, tensors or files into one float64 array. Its size is checked before it is made."""

import math
import sys
import tokenize
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thermo_engine.api.checks import brief
from thermo_engine.errors import InputError
from thermo_engine.tables import parse_number, read_json

Values = NDArray[np.float64]

MAX_NUMBERS = 1 << 25  # 4,096 maps of 80 layers and 64 heads have 21 million.
MAX_FILE_BYTES = 64 << 20
MAX_DIMENSIONS = 3


class _Unfit(Exception):
    """What is wrong, and the indices of where."""


def as_array(given: Any, source: str, forms: str) -> Values:
    """`source` and `forms` are for messages: where the numbers come from, and what is expected."""
    try:
        return _floats(given, (), MAX_NUMBERS)
    except _Unfit as unfit:
        cause, place = unfit.args
        raise InputError(f"{source}{at(place)} {cause}; give {forms}") from None


def read_array(path: Path, source: str, forms: str) -> Values:
    """From JSON, or from a NumPy file, which is never unpickled."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{source} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        with warnings.catch_warnings(action="ignore"):  # NumPy evaluates the header as a Python literal.
            given = np.lib.format.open_memmap(path, mode="r") if path.suffix.lower() == ".npy" else read_json(path)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error.strerror or error}") from None
    except (ValueError, EOFError, TypeError, OverflowError, SyntaxError, tokenize.TokenError, RecursionError) as error:
        raise InputError(f"{source} is not a NumPy array of numbers: {str(error)[:200]}") from None
    return as_array(given, source, forms)


def at(place: tuple[int, ...]) -> str:
    return " at " + "".join(f"[{index}]" for index in place) if place else ""


def _floats(given: Any, place: tuple[int, ...], room: int) -> Values:
    if "bfloat16" in str(getattr(given, "dtype", "")):
        raise _Unfit("is in bfloat16, which turns 1.02 into 1.0234, and not in float32", place)
    if isinstance(given, str):
        # A whole sweep in one text, such as "1,2", must not be taken for a decimal.
        if (number := parse_number(given) if place or "," not in given else None) is None:
            raise _Unfit(f"is {brief(given)}, not a number", place)
        return np.array(number)
    if isinstance(given, list | tuple | range):
        return _stacked(given, place, room)
    shape = getattr(given, "shape", ())
    _check_size(math.prod(max(size, 1) for size in shape), len(shape), place, room)
    try:
        values = np.asarray(given.detach().cpu().numpy() if hasattr(given, "detach") else given)
    except (ValueError, TypeError):
        values = np.array(None)
    if values.dtype.kind == "U" and values.itemsize:
        # NumPy takes any four bytes of a file for a character, and Python does not.
        if (
            np.frombuffer(values.astype(values.dtype.newbyteorder("=")).tobytes(), np.uint32).max(initial=0)
            > sys.maxunicode
        ):
            raise _Unfit("holds damaged text", place)
        return _floats(values.tolist(), place, room)
    if values.dtype.kind not in "fiu":
        raise _Unfit(
            f"holds {values.dtype} values, not numbers" if shape else f"is {brief(given)}, not a number", place
        )
    if values.dtype.kind != "f" or values.itemsize != 4:
        return np.array(values, np.float64)
    # Through its shortest decimal form, a float32 0.9 becomes 0.9 rather than 0.89999998. That is slow, and wide.
    distinct, indices = np.unique(values, return_inverse=True)
    parts = np.array_split(distinct, distinct.size // 65536 + 1)
    decimals: Values = np.concatenate([part.astype(str).astype(np.float64) for part in parts])[indices.ravel()]
    return decimals.reshape(values.shape)


def _stacked(items: list[Any] | tuple[Any, ...] | range, place: tuple[int, ...], room: int) -> Values:
    _check_size(len(items[: room + 1] if isinstance(items, range) else items), 1, place, room)
    if all(type(item) is float for item in items):
        return np.array(items, np.float64)
    first = _floats(items[0], (*place, 0), room // len(items))
    values = np.empty((len(items), *first.shape))
    for index, item in enumerate(items):
        row = _floats(item, (*place, index), room // len(items)) if index else first
        if row.shape != first.shape:
            raise _Unfit(f"has the shape {list(row.shape)}, but the first row has {list(first.shape)}", (*place, index))
        values[index] = row
    return values


def _check_size(numbers: int, dimensions: int, place: tuple[int, ...], room: int) -> None:
    if len(place) + dimensions > MAX_DIMENSIONS:
        raise _Unfit(f"has more than {MAX_DIMENSIONS} dimensions", ())
    if numbers > room:
        raise _Unfit(f"has more than the limit of {MAX_NUMBERS:,} numbers", ())
