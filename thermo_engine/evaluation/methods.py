"""The sweeps that a run compares. Each spends the same number of traces on a problem."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thermo_engine.api.sweeps import parse_taus, parse_temperatures
from thermo_engine.errors import InputError

METHODS = ("rs", "dts", "ats", "layerwise", "headwise")

_WIDTH = 11
_TEMPERATURE = 0.8
_MAP_VALUES = (0.9, 0.95, 1.0, 1.05, 1.1)


@dataclass(frozen=True)
class Grid:
    """`taus` is what `ats` sweeps, and `temperatures` what `dts` sweeps. They are equally long."""

    taus: list[Any]
    temperatures: list[float]
    temperature: float  # Of every method but `dts`.

    @classmethod
    def parse(cls, tau: Any, temperature: Any) -> "Grid":
        """A sweep that is not given covers the paper's range in as many steps as the other has."""
        taus = None if tau is None else parse_taus(tau).tolist()
        temperatures = parse_temperatures(_TEMPERATURE if temperature is None else temperature).tolist()
        swept = temperatures if len(temperatures) > 1 else None
        width = len(taus or swept or range(_WIDTH))
        if swept and len(swept) != width:
            raise InputError(
                f"--tau has {width} values and --temperature has {len(swept)}; equal budgets need as many of each"
            )
        for flag, values in (("--tau", taus), ("--temperature", swept)):
            if values and len(np.unique(np.float32(values), axis=0)) < width:
                raise InputError(f"{flag} has a value twice; for more samples, raise -n")
        fixed = _TEMPERATURE if swept else temperatures[0]
        return cls(
            taus or _spread(0.9, 1.1, width), swept or (_spread(0.2, 1.2, width) if width > 1 else [fixed]), fixed
        )

    def variants(self, method: str, seed: int, layers: int, heads: int) -> list[dict[str, Any]]:
        """As the manifest stores them."""
        if method == "dts":
            return [_variant(1.0, temperature) for temperature in self.temperatures]
        if method in ("rs", "ats"):
            return [_variant(tau, self.temperature) for tau in ([1.0] if method == "rs" else self.taus)]
        maps = _drawn_maps(method, seed, len(self.taus), layers, heads if method == "headwise" else 1)
        return [_variant(tau, self.temperature) for tau in maps]


def parse_methods(given: str | Sequence[str]) -> list[str]:
    names = [str(name).strip().lower() for name in (given.split(",") if isinstance(given, str) else given)]
    if not names or not set(names) <= set(METHODS):
        raise InputError(f"--methods must be a list from {','.join(METHODS)}, not {given!r}")
    return [method for method in METHODS if method in names]


def _variant(tau: Any, temperature: float) -> dict[str, Any]:
    variant = {"tau": round(float(np.mean(tau)), 12), "temperature": temperature}
    return variant | {"tau_map": tau} if isinstance(tau, list) else variant


def _spread(first: float, last: float, count: int) -> list[float]:
    return [round(float(value), 6) for value in np.linspace(first, last, count)]


def _drawn_maps(method: str, seed: int, count: int, layers: int, heads: int) -> list[list[list[float]]]:
    """They all differ, since two equal maps would give the same traces."""
    if len(_MAP_VALUES) ** (layers * heads) < count:
        raise InputError(f"this model is too small to have {count} different {method} maps")
    generator = random.Random(f"{method} {seed}")
    maps: list[list[list[float]]] = []
    while len(maps) < count:
        if (drawn := [generator.choices(_MAP_VALUES, k=heads) for _ in range(layers)]) not in maps:
            maps.append(drawn)
    return maps
