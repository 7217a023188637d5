"""What `eval` is asked for, and the variants of the methods that it compares. Each field mirrors a flag."""

import os
import random
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from thermo_engine.api.checks import brief
from thermo_engine.api.config import EngineConfig, Speculate
from thermo_engine.api.options import Options
from thermo_engine.api.sweeps import parse_taus, parse_temperatures
from thermo_engine.checkpoint import Checkpoint
from thermo_engine.errors import InputError, option
from thermo_engine.evaluation.benchmarks import Problems
from thermo_engine.evaluation.manifest import SETTINGS, GradedTask
from thermo_engine.readers import ColumnFlags, read_text
from thermo_engine.voting import VoteRule
from thermo_engine.voting.rules import DEFAULT_METHOD, NamedMethod

if TYPE_CHECKING:
    from thermo_engine.api.client import EngineClient
    from thermo_engine.api.engine import Engine

# The paper's methods, each with what its name stands for.
METHODS = {
    "rs": "random sampling, with τ = 1",
    "dts": "decoding temperature sampling, a sweep of the sampling temperature",
    "ats": "attention temperature sampling, a sweep of τ",
    "layerwise": "a random τ for each layer",
    "headwise": "a random τ for each head",
}

DTS_TEMPERATURES = "0.2:1.2:0.1"  # As many as the τ of the default sweep.
_MAP_VALUES = (0.9, 0.95, 1.0, 1.05, 1.1)

Methods = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | Mapping[str, Mapping[str, Any] | None]

_OPTIONS = ("tau", "temperature", "n", "vote", *SETTINGS)
_MAX_METHODS, _MAX_NAME = 64, 64
_EXAMPLE = "a table for each method, such as [hot] and then tau = 1.1"


@dataclass(frozen=True)
class Grid:
    """The sweeps of the paper's methods.

    `taus` is what `ats` sweeps, and `temperatures` what `dts` sweeps. They are equally long.
    """

    taus: list[Any]
    temperatures: list[float]
    temperature: float  # Of every method but `dts`.

    @classmethod
    def parse(cls, tau: Any, temperature: Any) -> "Grid":
        """A sweep that is not given covers the paper's range in as many steps as the other has."""
        taus = None if tau is None else parse_taus(tau).tolist()
        temperatures = parse_temperatures(Options.temperature if temperature is None else temperature).tolist()
        swept = temperatures if len(temperatures) > 1 else None
        usual_taus, usual_temperatures = parse_taus(Options.tau), parse_temperatures(DTS_TEMPERATURES)
        width = len(taus or swept or usual_taus)
        if swept and len(swept) != width:
            raise InputError(
                f"{option('tau')} has {width} values and {option('temperature')} has {len(swept)}; "
                "equal budgets need as many of each"
            )
        for flag, values in ((option("tau"), taus), (option("temperature"), swept)):
            _check_distinct(flag, values or [])
        fixed = Options.temperature if swept else temperatures[0]
        return cls(
            taus or _spread(usual_taus, width),
            swept or (_spread(usual_temperatures, width) if width > 1 else [fixed]),
            fixed,
        )

    def variants(self, method: str, seed: int, layers: int, heads: int) -> list[dict[str, Any]]:
        """The method's variants, as the manifest stores them."""
        if method == "dts":
            return [_variant(1.0, temperature) for temperature in self.temperatures]
        if method in ("rs", "ats"):
            return [_variant(tau, self.temperature) for tau in ([1.0] if method == "rs" else self.taus)]
        maps = _drawn_maps(method, seed, len(self.taus), layers, heads if method == "headwise" else 1)
        return [_variant(tau, self.temperature) for tau in maps]


def variants_of(options: Options) -> list[dict[str, Any]]:
    """The variants of a user's own method: each τ at each temperature."""
    _check_distinct(option("tau"), options.taus)
    _check_distinct(option("temperature"), options.temperatures)
    return [
        _variant(tau, temperature) for tau in options.taus.tolist() for temperature in options.temperatures.tolist()
    ]


def _check_distinct(flag: str, values: Any) -> None:
    if len(np.unique(np.float32(values), axis=0)) < len(values):
        raise InputError(f"{flag} has a value twice; for more samples, raise {option('n')}")


def _variant(tau: Any, temperature: float) -> dict[str, Any]:
    variant = {"tau": round(float(np.mean(tau)), 12), "temperature": temperature}
    return variant | {"tau_map": tau} if isinstance(tau, list) else variant


def _spread(sweep: Any, count: int) -> list[float]:
    """The range of `sweep` in `count` even steps."""
    return [round(float(value), 6) for value in np.linspace(float(sweep[0]), float(sweep[-1]), count)]


def _drawn_maps(method: str, seed: int, count: int, layers: int, heads: int) -> list[list[list[float]]]:
    """Draws random τ maps. They all differ, since two equal maps would give the same traces."""
    if len(_MAP_VALUES) ** (layers * heads) < count:
        raise InputError(f"this model is too small to have {count} different {method} maps")
    generator = random.Random(f"{method} {seed}")
    maps: list[list[list[float]]] = []
    while len(maps) < count:
        if (drawn := [generator.choices(_MAP_VALUES, k=heads) for _ in range(layers)]) not in maps:
            maps.append(drawn)
    return maps


def spelled_out(methods: Iterable[str]) -> str:
    """A sentence that says what those of the paper's methods stand for. It is empty if there are none."""
    meanings = "; ".join(f"{name} is {METHODS[name]}" for name in dict.fromkeys(methods) if name in METHODS)
    return f"Methods: {meanings}." if meanings else ""


def parse_methods(given: Methods) -> dict[str, dict[str, Any]]:
    """Each method's options by its name. The paper's methods have none, and come first."""
    tables = list(given.items()) if isinstance(given, Mapping) else [*_listed(given)]
    methods: dict[str, dict[str, Any]] = {}
    for name, table in tables:
        options = _checked(name, {} if table is None else table)
        if methods.setdefault(name, options) is not options and name not in METHODS:
            raise InputError(f"{option('methods')} has two methods named {name!r}; rename one")
    if not 1 <= len(methods) <= _MAX_METHODS:
        raise InputError(f"{option('methods')} must have 1 to {_MAX_METHODS} methods, not {len(methods):,}")
    return {name: {} for name in METHODS if name in methods} | methods


def _listed(given: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(given, str) and not os.path.isfile(os.path.expanduser(given)):  # A file's name may have a comma.
        given = given.split(",")
    for item in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        text = str(item).strip()
        if text.lower() in METHODS:
            yield text.lower(), {}
        elif text.lower().endswith(".toml"):
            yield from _from_file(Path(text).expanduser())
        else:
            raise InputError(
                f"{option('methods')} must be a list from {','.join(METHODS)}, or a .toml file, not {brief(item)}"
            )


def _from_file(file: Path) -> Iterable[tuple[str, Any]]:
    try:
        tables = tomllib.loads(read_text(file))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{option('methods', file)} is not valid TOML: {error}") from None
    if tables.keys() == {"methods"} and isinstance(inner := tables["methods"], dict):
        tables = inner if all(isinstance(table, dict) for table in inner.values()) else tables
    if not tables:
        raise InputError(f"{option('methods', file)} has no methods; give {_EXAMPLE}")
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise InputError(f"{option('methods', file)}: `{name}` is outside any method; give {_EXAMPLE}")
        for key in ("tau", "tau_gain"):  # A file of numbers is looked for beside the methods first.
            if isinstance(value := table.get(key), str) and os.path.isfile(file.parent / value):
                table[key] = str(file.parent / value)
        yield name, table


def _checked(name: object, table: object) -> dict[str, Any]:
    if not isinstance(name, str) or not name.strip() or len(name) > _MAX_NAME or not name.isprintable():
        raise InputError(f"a method's name must be printable text of 1 to {_MAX_NAME} characters, not {brief(name)}")
    if not isinstance(table, Mapping):
        raise InputError(f"method {name!r} must be a mapping of options, such as {{'tau': 1.1}}, not {brief(table)}")
    if name in METHODS and table:
        raise InputError(f"method {name!r} is one of the paper's, and takes no options; give yours another name")
    options = {str(key).replace("-", "_"): value for key, value in table.items()}
    for key, value in options.items():
        if key in _OPTIONS:
            continue
        if isinstance(value, Mapping):  # TOML reads the heading [tau1.1] as a table within a table.
            raise InputError(f'method {name!r} holds a table {key!r}; quote a name with a dot: ["{name}.{key}"]')
        close = get_close_matches(key, _OPTIONS, 1)
        way_out = f"did you mean {close[0]!r}?" if close else f"a method may set {', '.join(_OPTIONS)}"
        raise InputError(f"method {name!r} has no option {key!r}; {way_out}")
    return options


@dataclass(frozen=True, kw_only=True)
class Experiment(EngineConfig):
    """A model, problems, the methods to compare on them, and the folder that keeps the run."""

    benchmark: Problems
    model: "str | os.PathLike[str] | Engine"
    out: str | os.PathLike[str] | None
    methods: Methods = "rs,dts,ats"
    n: int = 10
    offset: int = 0
    limit: int | None = None
    data: str | os.PathLike[str] | None = None
    column: ColumnFlags = None
    task: GradedTask | None = None
    instruction: str | None = None
    allow_code_execution: bool = False

    workers: int | None = None
    ray_address: str | None = None

    tau: Any = None
    temperature: Any = None
    tau_from: str | int = "prompt"
    tau_until: int | Literal["think"] | None = None
    tau_gain: Any = None
    tau_gate: float | None = None
    seed: int | None = None
    paired: bool = False
    top_p: float = Options.top_p
    top_k: int = Options.top_k
    min_p: float = Options.min_p
    repetition_penalty: float = Options.repetition_penalty
    presence_penalty: float = Options.presence_penalty
    frequency_penalty: float = Options.frequency_penalty
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = None
    min_tokens: int = Options.min_tokens
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] = ()
    speculate: Speculate = Options.speculate
    raw: bool = False
    system: str | None = None
    think: bool | None = None
    thinking_budget: int | None = None

    logprobs: bool = False
    entropy: bool = False
    decoding_entropy: bool = False
    vote: NamedMethod = DEFAULT_METHOD
    early_stop_confidence: float = VoteRule.stop_confidence

    @classmethod
    def from_keywords(cls, given: dict[str, Any]) -> Self:
        names = [field.name for field in fields(cls)]
        for name in given.keys() - names:
            close = get_close_matches(name, names, 1)
            raise InputError(f"evaluate has no option {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        if isinstance(given["benchmark"], Iterator):  # The rows may be read twice.
            given = given | {"benchmark": list(given["benchmark"])}
        experiment = cls(**given)
        for name in (*(field.name for field in fields(EngineConfig)), "workers", "ray_address"):
            if experiment.client and getattr(experiment, name) != getattr(cls, name):
                raise InputError(f"{name} says how to load a model, and this Engine is loaded already; leave it out")
        return experiment

    @property
    def client(self) -> "EngineClient | None":
        """The client of the model, if that is a loaded `Engine`."""
        if isinstance(self.model, str | os.PathLike):
            return None
        from thermo_engine.api.engine import Engine, client_of  # Imports torch, which takes seconds.

        if not isinstance(self.model, Engine):
            raise InputError(f"the model is a {type(self.model).__name__}; give a Hub id, a folder or an Engine")
        return client_of(self.model)

    def checkpoint(self) -> Checkpoint:
        if isinstance(self.model, str | os.PathLike):
            return self.open_checkpoint(self.model)
        assert self.client
        return self.client.checkpoint
