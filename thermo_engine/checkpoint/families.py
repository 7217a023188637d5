"""Reads `models/*.toml`: each family's switches, and the checkpoints known by name."""

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any, Literal

Thinking = Literal["never", "optional", "always"]


@dataclass(frozen=True)
class QKNormLayout:
    """Where a family normalises its queries and keys, its names for those tensors, and the config key for it."""

    order: Literal["before_rope", "after_rope"]
    tensors: Sequence[str]
    switch: str | None = None


@dataclass(frozen=True)
class KnownCheckpoint:
    """A published model that has an alias. Its config is stored here, so random weights need no download."""

    id: str
    aliases: Sequence[str]
    thinking: Thinking
    config: Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    """One file of `models/`. The fields are its keys, and `name` is its stem."""

    name: str
    model_type: str
    defaults: Mapping[str, Any]
    checkpoints: Sequence[KnownCheckpoint]
    qk_norm: QKNormLayout | None
    biases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    head_dim_keys: Sequence[str] = ("head_dim",)
    rope_alpha: bool = False
    empty_thinking: str | None = None
    wraps_answer: bool = False


def parse_family(name: str, text: str) -> Family:
    table = tomllib.loads(text)
    qk_norm = QKNormLayout(**table.pop("qk_norm")) if "qk_norm" in table else None
    checkpoints = [
        KnownCheckpoint(**entry | {"config": entry["config"] | {"model_type": table["model_type"]}})
        for entry in table.pop("checkpoints", [])
    ]
    return Family(name=name, qk_norm=qk_norm, checkpoints=checkpoints, **table)


@cache
def families() -> tuple[Family, ...]:
    files = sorted(resources.files("thermo_engine.models").iterdir(), key=lambda file: file.name)
    return tuple(
        parse_family(file.name.removesuffix(".toml"), file.read_text(encoding="utf-8"))
        for file in files
        if file.name.endswith(".toml")
    )


def family_named(name: str) -> Family:
    return next(family for family in families() if family.name == name)


def known_checkpoints() -> list[KnownCheckpoint]:
    return [known for family in families() for known in family.checkpoints]


def find_known(name: str) -> KnownCheckpoint | None:
    """The checkpoint with this Hub id or alias, in any letter case."""
    return _by_name().get(name.lower())


def suggest_known(name: str) -> str:
    """The end of a message about a name that was not found: a guess at what was meant, if there is a good one."""
    close = difflib.get_close_matches(name.lower(), _by_name(), n=1, cutoff=0.8)
    return f" Did you mean {_by_name()[close[0]].id}?" if close and not find_known(name) else ""


def _by_name() -> dict[str, KnownCheckpoint]:
    return {name.lower(): known for known in known_checkpoints() for name in (known.id, *known.aliases)}
