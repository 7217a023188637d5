"""The traces under study, as they are read from a run or from a file."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from thermo_engine.api.arrays import as_array
from thermo_engine.api.results import Result
from thermo_engine.api.sweeps import MAX_TAU, MIN_TAU
from thermo_engine.evaluation.folder import RunFolder
from thermo_engine.tables import PROMPT_COLUMNS, Row, nested_traces, prompt_of, read_rows, settings_of

_COLUMNS = ["text", *PROMPT_COLUMNS, "id", "tau", "temperature", "traces"]
_USUAL = {"tau": 1.0, "temperature": 0.8}


@dataclass(frozen=True, kw_only=True)
class Specimen:
    id: str  # Its prompt's.
    prompt: str | list[Any] | None
    text: str
    tau: float = 1.0  # A map's mean.
    tau_map: list[list[float]] | None = None
    temperature: float | None = None
    sample: int = 0
    token_ids: list[int] | None = None
    prompt_ids: list[int] | None = None
    tau_from: str | int | None = None  # If its source says.

    def label(self) -> dict[str, Any]:
        return {"id": self.id, "tau": self.tau, "temperature": self.temperature, "sample": self.sample}


def from_run(run: RunFolder, limit: int, n: int, only: str | None) -> list[Specimen]:
    """The first `n` samples of each variant, for the first `limit` problems or for `only` one."""
    manifest, problems = run.manifest(), run.problems()
    place = {id: index for index, id in enumerate(list(problems)[:limit] if only is None else [only])}
    found: dict[tuple[Any, ...], Specimen] = {}
    for row in (trace.row for trace in run.traces()):
        if row["id"] in place and row["sample"] < n and row["n_tokens"]:
            variant = manifest.methods[row["method"]][row["variant"]]
            # Methods share the traces of the variants that they have in common.
            key = place[row["id"]], variant["tau"], str(variant.get("tau_map")), variant["temperature"], row["sample"]
            found[key] = Specimen(
                id=row["id"],
                prompt=problems[row["id"]].prompt,
                text=row["text"],
                tau=variant["tau"],
                tau_map=variant.get("tau_map"),
                temperature=variant["temperature"],
                sample=row["sample"],
                token_ids=row["token_ids"],
                tau_from=manifest.settings["tau_from"],
            )
    return [found[key] for key in sorted(found)]


def open_file(file: Path) -> tuple[bool, Iterator[Row]]:
    """Whether it holds traces rather than prompts, and its rows. A `.txt` is always prompts, one a line."""
    rows = read_rows(file, _COLUMNS, lines_are="prompt")
    first = next(rows)
    return first.has("text", "traces"), chain([first], rows)


def from_rows(rows: Iterable[Row]) -> Iterator[Specimen]:
    """`generate`'s output, or a row for each trace."""
    samples: Counter[tuple[Any, ...]] = Counter()
    for number, row in enumerate(rows):
        id = (row.text("id", "problem_id") or str(number)).strip()
        if row.has("traces"):
            yield from _from_result(row, id)
            continue
        if (text := row.text("text")) is None:
            if row.has("text"):
                continue
            raise row.missing("text")
        tau, temperature = _tau(row), row.number("temperature")
        sample = samples[id, tau, temperature]
        samples[id, tau, temperature] += 1
        yield Specimen(id=id, prompt=prompt_of(row), text=text, tau=tau, temperature=temperature, sample=sample)


def from_result(result: Result) -> Iterator[Specimen]:
    return _from_result(Row(f"prompt {result.id}", result.to_dict().items()), result.id)


def _from_result(row: Row, id: str) -> Iterator[Specimen]:
    prompt, prompt_ids = prompt_of(row), row.token_ids("prompt_token_ids")
    for trace in nested_traces(row):
        if (token_ids := trace.token_ids("token_ids")) is None:
            raise trace.error("not a result of `generate --json`: it has no `token_ids`")
        if token_ids:
            yield Specimen(
                id=id,
                prompt=prompt,
                prompt_ids=prompt_ids,
                text=trace.verbatim("text"),
                token_ids=token_ids,
                sample=trace.count("sample") or 0,
                tau=_tau(trace),
                tau_map=_tau_map(trace),
                temperature=trace.number("temperature"),
                tau_from=_tau_from(settings_of(row)),
            )


def _tau(row: Row) -> float:
    tau = row.number("tau")
    if tau is None and row.has("tau"):
        raise row.missing("tau")
    if tau is not None and not MIN_TAU <= tau <= MAX_TAU:
        raise row.error(f"`tau` must be positive, from {MIN_TAU:g} to {MAX_TAU:g}, not {tau:g}")
    return tau or 1.0


def _tau_map(row: Row) -> list[list[float]] | None:
    if (given := row.value("tau_map")) is None:
        return None
    tau_map: list[list[float]] = (values := as_array(given, f"{row.where}: `tau_map`", "a map")).tolist()
    if values.ndim != 2:
        raise row.error("`tau_map` must be a [layers, heads] map")
    return tau_map


def _tau_from(settings: Row) -> str | int | None:
    return name if (name := settings.text("tau_from")) in (None, "decode", "prompt") else settings.count("tau_from")


def varying(specimens: list[Specimen], field: str, held: str) -> dict[float, list[int]]:
    """Their indices by `field`, among those with the value of `held` under which `field` varies most. No maps.

    A tie goes to the value nearest the usual one.
    """
    groups: dict[Any, dict[float, list[int]]] = {}
    for index, specimen in enumerate(specimens):
        if specimen.tau_map is None and (value := getattr(specimen, field)) is not None:
            groups.setdefault(getattr(specimen, held), {}).setdefault(value, []).append(index)
    best = max(groups, key=lambda own: (len(groups[own]), 0 if own is None else -abs(own - _USUAL[held])), default=None)
    return dict(sorted(groups.get(best, {}).items()))
