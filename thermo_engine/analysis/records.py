"""The traces under study, as they are read from a run or from a file."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from thermo_engine.api.options import OPTIONS, SCHEDULE_OPTIONS
from thermo_engine.api.results import Result
from thermo_engine.api.sweeps import MAX_TAU, MIN_TAU, as_array
from thermo_engine.errors import warn
from thermo_engine.evaluation.folder import RunFolder
from thermo_engine.evaluation.manifest import Manifest
from thermo_engine.readers import (
    TRACE_ROLES,
    ColumnFlags,
    Columns,
    PromptRow,
    Row,
    TraceGroup,
    prompt_of,
    prompts_in,
    read_rows,
    settings_of,
    traces_in,
    traces_once,
)
from thermo_engine.readers.samples import REPLY_COLUMNS

_USUAL = {"tau": 1.0, "temperature": OPTIONS["temperature"].default}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TraceRecord:
    """One trace, with as much of its prompt and settings as its source gives."""

    id: str  # The id of its prompt.
    prompt: str | list[Any] | None
    text: str
    tau: float = 1.0  # A map's mean.
    tau_map: list[list[float]] | None = None
    temperature: float | None = None
    sample: int = 0
    token_ids: list[int] | None = None
    prompt_ids: list[int] | None = None
    tau_from: str | int | None = None  # If its source says.
    schedule: dict[str, Any] = dataclasses.field(default_factory=dict)  # The options that made its τ change.
    weights: str | None = None  # The fingerprint of those that made it.

    def label(self) -> dict[str, Any]:
        return {"id": self.id, "tau": self.tau, "temperature": self.temperature, "sample": self.sample}


def studied_methods(manifest: Manifest) -> list[str]:
    """Traces are pooled by τ and temperature, so only the methods whose other settings are the first one's count."""
    settings = {method: manifest.settings_of(method) for method in manifest.methods}
    return [method for method, own in settings.items() if own == next(iter(settings.values()))]


def from_run(run: RunFolder, limit: int, n: int, only: str | None) -> list[TraceRecord]:
    """The first `n` samples of each variant, for the first `limit` problems or for `only` one."""
    manifest, problems = run.manifest(), run.problems()
    ids = list(problems)[manifest.offset :][:limit] if only is None else [only]
    place, methods = {id: index for index, id in enumerate(ids)}, studied_methods(manifest)
    if others := [method for method in manifest.methods if method not in methods]:
        warn(f"the traces of {', '.join(others)} are left out, since they have other settings than {methods[0]}")
    settings = manifest.settings_of(methods[0])
    found: dict[tuple[Any, ...], TraceRecord] = {}
    for row in (trace.row for trace in run.traces()):
        if row["id"] in place and row["method"] in methods and row["sample"] < n and row["n_tokens"]:
            variant = manifest.methods[row["method"]][row["variant"]]
            # Methods share the traces of the variants that they have in common.
            key = place[row["id"]], variant["tau"], str(variant.get("tau_map")), variant["temperature"], row["sample"]
            found[key] = TraceRecord(
                id=row["id"],
                prompt=problems[row["id"]].prompt,
                text=row["text"],
                tau=variant["tau"],
                tau_map=variant.get("tau_map"),
                temperature=variant["temperature"],
                sample=row["sample"],
                token_ids=row["token_ids"],
                tau_from=settings["tau_from"],
                schedule={name: settings[name] for name in SCHEDULE_OPTIONS if settings[name] is not None},
                weights=manifest.weights,
            )
    return [found[key] for key in sorted(found)]


def from_file(
    file: Path, column: ColumnFlags = None, encoding: str | None = None
) -> tuple[list[TraceRecord] | None, list[PromptRow]]:
    """Returns the file's traces, or else None and its prompts. A `.txt` is always prompts, one a line."""
    columns = Columns(TRACE_ROLES, column)
    rows = read_rows(file, columns, encoding, lines_are="prompt", may_be_torn=True)
    first = next(rows)
    rows = chain([first], rows)
    # A data set of prompts often has a reference reply under a name such as `output`.
    has_texts = first.has("text") and (first.is_named("text") or first.column("text") not in REPLY_COLUMNS)
    if has_texts or first.has("traces"):
        traces, prompts = list(_from_groups(traces_once(rows, lambda group: group))), []
    else:
        columns.roles["id"] = [*filter(None, [columns.named.get("id", "id")])]  # As for any file of prompts.
        traces, prompts = None, prompts_in(rows)
    columns.log(file)
    return traces, prompts


def from_result(result: Result) -> Iterator[TraceRecord]:
    return _from_groups(traces_in([Row(f"prompt {result.id}", result.to_dict().items())]))


def _from_groups(groups: Iterable[TraceGroup]) -> Iterator[TraceRecord]:
    samples: Counter[tuple[Any, ...]] = Counter()
    for group in groups:
        id, prompt = group.id or str(group.place), prompt_of(group.row)
        if group.layout == "result":
            yield from _from_result(group, id, prompt)
            continue
        for trace in group.traces:
            if not trace.row.has("text"):
                raise trace.row.missing("text")
            if trace.text:
                tau, temperature = _tau(trace.row), trace.row.number("temperature")
                sample = samples[id, tau, temperature]
                samples[id, tau, temperature] += 1
                yield TraceRecord(
                    id=id, prompt=prompt, text=trace.text, tau=tau, temperature=temperature, sample=sample
                )


def _from_result(group: TraceGroup, id: str, prompt: str | list[Any] | None) -> Iterator[TraceRecord]:
    prompt_ids, settings = group.row.token_ids("prompt_token_ids"), settings_of(group.row)
    for row in (trace.row for trace in group.traces):
        if (token_ids := row.token_ids("token_ids")) is None:
            raise row.error("not a result of `generate --json`: it has no `token_ids`")
        if token_ids:
            yield TraceRecord(
                id=id,
                prompt=prompt,
                prompt_ids=prompt_ids,
                text=row.verbatim("text"),
                token_ids=token_ids,
                sample=row.count("sample") or 0,
                tau=_tau(row),
                tau_map=_tau_map(row),
                temperature=row.number("temperature"),
                tau_from=_tau_from(settings),
                schedule={name: value for name in SCHEDULE_OPTIONS if (value := settings.value(name)) is not None},
                weights=settings.text("weights"),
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


def varying(records: list[TraceRecord], field: str, held: str) -> dict[float, list[int]]:
    """The indices of the records, grouped by `field`, at the one value of `held` under which `field` varies most.

    Records with a τ map are left out. A tie goes to the value nearest the usual one.
    """
    groups: dict[Any, dict[float, list[int]]] = {}
    for index, record in enumerate(records):
        if record.tau_map is None and (value := getattr(record, field)) is not None:
            groups.setdefault(getattr(record, held), {}).setdefault(value, []).append(index)
    best = max(groups, key=lambda own: (len(groups[own]), 0 if own is None else -abs(own - _USUAL[held])), default=None)
    return dict(sorted(groups.get(best, {}).items()))
