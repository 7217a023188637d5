"""How another process, perhaps on another machine, opens the same engine."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from thermo_engine.api.checks import one_of
from thermo_engine.api.config import EngineConfig
from thermo_engine.checkpoint import Checkpoint
from thermo_engine.errors import option

if TYPE_CHECKING:
    from thermo_engine.api.engine import EngineClient


@dataclass(frozen=True)
class WorkerResources:
    """What each worker is given."""

    gpu: bool
    cores: int
    share: float  # Of its machine's memory, on the CPU.


@dataclass(frozen=True, kw_only=True)
class WorkerConfig(EngineConfig):
    """`model` is what a worker opens, and `name` is what results call it."""

    name: str
    model: str

    @classmethod
    def of(cls, checkpoint: Checkpoint, setup: EngineConfig) -> Self:
        name = checkpoint.name
        device = one_of(setup.device, f"with {option('workers')}, {option('device')}", ("auto", "cpu", "cuda"))
        changes: dict[str, Any] = {
            "revision": checkpoint.revision,  # The driver's commit, so that a branch that moves cannot mix two models.
            "device": "cpu" if device == "auto" and setup.backend.startswith("cpu") else device,
        }
        if setup.adapter is not None and os.path.isdir(setup.adapter):
            changes["adapter"] = os.path.abspath(setup.adapter)
        model = os.path.abspath(name) if os.path.isdir(name) else name
        return cls(name=name, model=model, **setup.as_keywords() | changes)

    def open(self, place: WorkerResources) -> "EngineClient":
        from thermo_engine.api.engine import EngineClient
        from thermo_engine.kernels.machine import usable_memory

        checkpoint, kv_cache = replace(self.open_checkpoint(self.model), name=self.name), self.kv_cache
        if kv_cache is None and not place.gpu:  # Left alone, each engine of a machine would claim the same half.
            kv_cache = int(usable_memory() / 2 * place.share)
        device = "cuda" if place.gpu else "cpu"
        return EngineClient(checkpoint, replace(self, device=device, kv_cache=kv_cache, threads=place.cores))
