"""The traces under study, as they are read from a run or from a file."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thermo_engine.evaluation.folder import RunFolder
from thermo_engine.tables import read_rows

_COLUMNS = ["text", "prompt", "problem", "question", "messages", "id", "tau", "temperature", "traces"]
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


def holds_traces(file: Path) -> bool:
    """Rather than prompts. A `.txt` is always prompts, one a line."""
    row = next(read_rows(file, _COLUMNS, lines_are="prompt"), None)
    return row is not None and row.has("text", "traces")


def from_file(file: Path) -> Iterator[Specimen]:
    """`generate`'s output, or a row for each trace."""
    samples: Counter[tuple[Any, ...]] = Counter()
    for number, row in enumerate(read_rows(file, _COLUMNS)):
        id = (row.text("id", "problem_id") or str(number)).strip()
        if row.has("traces"):
            try:
                yield from from_result({name: row.value(name) for name in _RESULT} | {"id": id})
            except (TypeError, ValueError, LookupError, AttributeError) as error:
                raise row.error(f"not a result of `generate --json` ({error!r})") from None
            continue
        if (text := row.text("text")) is None:
            if row.has("text"):
                continue
            raise row.missing("text")
        tau, temperature = row.number("tau"), row.number("temperature")
        if tau is None and row.has("tau"):
            raise row.missing("tau")
        if tau is not None and tau <= 0:
            raise row.error(f"`tau` must be positive, not {tau:g}")
        chat, sample = row.value("prompt", "messages"), samples[id, tau, temperature]
        prompt = chat if isinstance(chat, list) else row.text("prompt", "problem", "question")
        samples[id, tau, temperature] += 1
        yield Specimen(id=id, prompt=prompt, text=text, tau=tau or 1.0, temperature=temperature, sample=sample)


_RESULT = ("prompt", "prompt_token_ids", "settings", "traces")


def from_result(result: dict[str, Any]) -> list[Specimen]:
    shared = {"id": result["id"], "prompt": result["prompt"], "prompt_ids": result["prompt_token_ids"]}
    return [
        Specimen(
            **shared,
            **{name: trace[name] for name in ("text", "sample", "token_ids")},
            tau=float(trace["tau"]),
            temperature=float(trace["temperature"]),
            tau_map=trace.get("tau_map"),
            tau_from=result["settings"]["tau_from"],
        )
        for trace in result["traces"]
        if trace["token_ids"]
    ]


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
