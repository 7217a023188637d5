"""Reads the forms in which τ, its gains and the sampling temperature are given: a number, a list, a range, or maps."""

import itertools
import os
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

import numpy as np

from thermo_engine.api.arrays import Values, as_array, at, read_array
from thermo_engine.api.checks import brief
from thermo_engine.errors import InputError, doubt

MAX_VALUES = 4096  # In one sweep.
_MAX_CHARACTERS = 64 * MAX_VALUES
MIN_TAU, MAX_TAU = 1e-4, 1e4
MAX_TEMPERATURE = 1e4
MAX_GAIN, MAX_GAINS = 1e6, 1 << 20

_FORMS = "a number (1.05), a list (0.9,1,1.1) or a range with both ends included (0.9:1.1:0.02)"
_GAIN_FORMS = "a list with a factor for each generated token (1,1,0.5,0)"
_MAP_FORMS = "a number, a list of numbers, a [layers, heads] map or a list of such maps"


def parse_taus(given: Any) -> Values:
    """[variants] for plain numbers, or [variants, layers or 1, heads or 1] for maps."""
    values, source = _read(given, "--tau", _MAP_FORMS, f"{_FORMS}, or a .json or .npy file of maps", _as_sweep)
    _check_range(values, source, MIN_TAU, MAX_TAU, "a positive number")
    return _counted(values[None] if values.ndim in (0, 2) else values, source)


def parse_gains(given: Any, taus: Values) -> list[float]:
    """One for each generated token. None may take one of `taus` out of its limits."""
    values, source = _read(given, "--tau-gain", _GAIN_FORMS, f"{_GAIN_FORMS}, or a .json or .npy file of one", as_array)
    if values.ndim > 1 or not 0 < values.size <= MAX_GAINS:
        raise InputError(f"{source} must be {_GAIN_FORMS}, with 1 to {MAX_GAINS:,} values")
    _check_range(values, source, -MAX_GAIN, MAX_GAIN, "a number")
    for gain, tau in itertools.product((values.min(), values.max()), (taus.min(), taus.max())):
        if gain != 1 and not MIN_TAU <= (reached := 1 + gain * (tau - 1)) <= MAX_TAU:
            raise InputError(
                f"{source} has {gain:g}, which takes τ = {tau:g} to {reached:g}; "
                f"τ must stay from {MIN_TAU:g} to {MAX_TAU:g}"
            )
    gains: list[float] = np.atleast_1d(values).tolist()
    return gains


def _read(
    given: Any, flag: str, forms: str, text_forms: str, convert: Callable[[Any, str, str], Values]
) -> tuple[Values, str]:
    """Numbers from a file, from a flag's text or from Python, and what to call their source in a message."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given[-5:].lower().endswith((".json", ".npy"))):
        if "\0" in (source := f"{flag} file {given}"):
            raise InputError(f"{flag} {brief(given)} is not the name of a file")
        return read_array(Path(os.path.expanduser(given)), source, forms), source
    return _parse_text(given, flag, text_forms) if isinstance(given, str) else convert(given, flag, forms), flag


def parse_temperatures(given: Any) -> Values:
    flag = "--temperature"
    values = _parse_text(given, flag, _FORMS) if isinstance(given, str) else _as_sweep(given, flag, _FORMS)
    if values.ndim > 1:
        raise InputError(f"{flag} must be {_FORMS}")
    _check_range(values, flag, 0, MAX_TEMPERATURE, "a number")
    return _counted(np.atleast_1d(values), flag)


def _as_sweep(given: Any, flag: str, forms: str) -> Values:
    if isinstance(given, list | tuple | range) and len(given[: MAX_VALUES + 1]) > MAX_VALUES:
        raise InputError(f"{flag} has more than {MAX_VALUES:,} values")
    return as_array(given, flag, forms)


def _check_range(values: Values, source: str, least: float, most: float, kind: str) -> None:
    if not (within := (values >= least) & (values <= most)).all():
        place = tuple(map(int, np.unravel_index(np.argmin(within), values.shape)))
        where = at(place) if values.ndim > 1 else ""
        raise InputError(f"{source}{where} must be {kind} from {least:g} to {most:g}, not {values[place]:g}")


def _counted(values: Values, source: str) -> Values:
    if values.size == 0 or len(values) > MAX_VALUES:
        raise InputError(f"{source} must have 1 to {MAX_VALUES:,} values, not {len(values) if values.size else 0:,}")
    return values


def _parse_text(text: str, flag: str, forms: str) -> Values:
    """In decimal arithmetic, so that a range meets its end and 0.9 + 0.02 is 0.92."""
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{flag} is longer than any list of {MAX_VALUES:,} values, which is the limit")
    if comma := re.search(r"(?<![\d.])\d{1,9},0\d{1,9}(?![\d.])", text):
        raise InputError(f"{flag} has {comma[0]}, but commas separate values; write {comma[0].replace(',', '.')}")
    if re.fullmatch(r"0,[2-9]\d*|1,(?:1|[3-9]|\d\d+)", text):  # 0,1 and 1,2 are ordinary lists.
        doubt(f"{flag} {text} is two values, since commas separate them; one is written {text.replace(',', '.')}")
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
                f"{flag} {part[:80]} must be FIRST:LAST:STEP with FIRST ≤ LAST and STEP > 0, as in 0.9:1.1:0.02"
            )
        count = int((last - first) / step) + 1
        if len(values) + count > MAX_VALUES:
            raise InputError(f"{flag} {text[:80]} has more than {MAX_VALUES:,} values; use a larger step")
        values += [float(first + step * index) for index in range(count)]
    return np.array(values)
