"""Reads the forms in which τ and the sampling temperature are given: a number, a list, a range, or maps."""

import json
import os
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thermo_engine.errors import InputError
from thermo_engine.tables import read_text

Values = NDArray[np.float64]

MOST_VALUES = 4096  # In one sweep.
MOST_MAP_BYTES = 64 << 20
LEAST_TAU, MOST_TAU = 1e-4, 1e4
MOST_TEMPERATURE = 1e4

_FORMS = "a number (1.05), a list (0.9,1,1.1) or a range with both ends included (0.9:1.1:0.02)"
_MAP_FORMS = "a number, a list of numbers, a [layers, heads] map or a list of such maps"


def parse_taus(given: Any) -> Values:
    """[variants] for plain numbers, or [variants, layers or 1, heads or 1] for maps."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith((".json", ".npy"))):
        values = _as_array(_read_map(Path(given).expanduser()), f"--tau file {given}", _MAP_FORMS)
    elif isinstance(given, str):
        values = _parse_text(given, "--tau", f"{_FORMS}, or a .json or .npy file of maps")
    else:
        values = _as_array(given, "--tau", _MAP_FORMS)
    if values.ndim > 3:
        raise InputError(f"--tau has {values.ndim} dimensions; give {_MAP_FORMS}")
    values = values[None] if values.ndim in (0, 2) else values
    return _within(values, "--tau", LEAST_TAU, MOST_TAU, "a positive number")


def parse_temperatures(given: Any) -> Values:
    flag = "--temperature"
    values = _parse_text(given, flag, _FORMS) if isinstance(given, str) else _as_array(given, flag, _FORMS)
    if values.ndim > 1:
        raise InputError(f"{flag} must be {_FORMS}")
    return _within(np.atleast_1d(values), flag, 0, MOST_TEMPERATURE, "a number")


def _within(values: Values, flag: str, least: float, most: float, kind: str) -> Values:
    if values.size == 0 or len(values) > MOST_VALUES:
        raise InputError(f"{flag} must have 1 to {MOST_VALUES:,} values, not {len(values) if values.size else 0:,}")
    if (outside := values[~((values >= least) & (values <= most))]).size:
        raise InputError(f"{flag} must be {kind} from {least:g} to {most:g}, not {outside[0]:g}")
    return values


def _parse_text(text: str, flag: str, forms: str) -> Values:
    """In decimal arithmetic, so that a range meets its end and 0.9 + 0.02 is 0.92."""
    values: list[float] = []
    for part in text.strip().removeprefix("[").removesuffix("]").split(","):
        try:
            numbers = [Decimal(number) for number in part.split(":")]
        except InvalidOperation:
            numbers = []
        if len(numbers) not in (1, 3) or not all(n.is_finite() and abs(n.adjusted()) < 300 for n in numbers):
            raise InputError(f"{flag} must be {forms}, not {text[:80]!r}")
        first, last, step = numbers if len(numbers) == 3 else (numbers[0], numbers[0], Decimal(1))
        if step <= 0 or last < first:
            raise InputError(
                f"{flag} {part} must be FIRST:LAST:STEP with FIRST ≤ LAST and STEP > 0, as in 0.9:1.1:0.02"
            )
        count = int((last - first) / step) + 1
        if len(values) + count > MOST_VALUES:
            raise InputError(f"{flag} {text[:80]} has more than {MOST_VALUES:,} values; use a larger step")
        values += [float(first + step * index) for index in range(count)]
    return np.array(values)


def _as_array(given: Any, source: str, forms: str) -> Values:
    if isinstance(given, range) and len(given) > MOST_VALUES:
        raise InputError(f"{source} has more than {MOST_VALUES:,} values")
    if "bfloat16" in str(getattr(given, "dtype", "")):
        raise InputError(f"{source} is in bfloat16, which turns 1.02 into 1.0234; give it in float32")
    try:
        values = np.asarray(given.detach().cpu().numpy() if hasattr(given, "detach") else given)
        if values.dtype.kind in "fiuU":
            # Through its shortest decimal form, a float32 0.9 becomes 0.9 rather than 0.89999998.
            return (values.astype(str) if values.dtype == np.float32 else values).astype(np.float64)
    except (ValueError, TypeError):
        pass
    raise InputError(f"{source} must be {forms}, with rows of equal length")


def _read_map(path: Path) -> Any:
    try:
        if path.stat().st_size > MOST_MAP_BYTES:
            raise InputError(f"--tau file {path} is larger than {MOST_MAP_BYTES >> 20} MiB")
        if path.suffix.lower() == ".npy":
            return np.array(np.lib.format.open_memmap(path, mode="r"))
        return json.loads(read_text(path))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"--tau file {path} cannot be read: {error.strerror}") from error
    except (ValueError, EOFError, RecursionError) as error:
        raise InputError(f"--tau file {path} is not a JSON or NumPy array of numbers: {error}") from error
