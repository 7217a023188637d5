"""What `eval` is asked for. Each field mirrors the flag of the same name."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from thermo_engine.api.config import EngineConfig, Speculate
from thermo_engine.evaluation.problems import GradedTask
from thermo_engine.tables import ColumnFlags


@dataclass(frozen=True, kw_only=True)
class Experiment(EngineConfig):
    benchmark: str | os.PathLike[str]
    model: str | os.PathLike[str]
    out: str | os.PathLike[str] | None
    methods: str | Sequence[str] = "rs,dts,ats"
    n: int = 10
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
    seed: int | None = None
    paired: bool = False
    top_p: float = 0.95
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    speculate: Speculate = "auto"
    raw: bool = False
    system: str | None = None
    think: bool | None = None
    thinking_budget: int | None = None
