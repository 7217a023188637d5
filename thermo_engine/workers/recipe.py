"""How another process, perhaps on another machine, opens the same engine."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from thermo_engine.api.options import one_of, parse_size, whole_number
from thermo_engine.checkpoint import Checkpoint, open_checkpoint

if TYPE_CHECKING:
    from thermo_engine.api.engine import Engine


@dataclass(frozen=True)
class Place:
    """What each worker is given."""

    gpu: bool
    cores: int
    share: float  # Of its machine's memory, on the CPU.


@dataclass(frozen=True)
class Recipe:
    name: str
    model: str
    revision: str | None  # The driver's commit, so that a branch that moves cannot mix two models.
    random_weights: bool
    device: str
    backend: str
    dtype: str
    kv_cache: int | None
    threads: int | None

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, random_weights: bool, *, device: str, backend: str, dtype: str, **sizes: Any
    ) -> Self:
        name, kv_cache, threads = checkpoint.name, sizes["kv_cache"], sizes["threads"]
        one_of(device, "with --workers, --device", ("auto", "cpu", "cuda"))
        return cls(
            name=name,
            model=os.path.abspath(name) if os.path.isdir(name) else name,
            revision=checkpoint.revision,
            random_weights=random_weights,
            device="cpu" if device == "auto" and backend.startswith("cpu") else device,
            backend=backend,
            dtype=dtype,
            kv_cache=None if kv_cache is None else parse_size(kv_cache, "--kv-cache"),
            threads=None if threads is None else whole_number(threads, "--threads", 1, 1024),
        )

    def open(self, place: Place) -> "Engine":
        from thermo_engine.api.engine import Engine  # The driver never imports torch.
        from thermo_engine.kernels.machine import usable_memory

        checkpoint = open_checkpoint(self.model, revision=self.revision, random_weights=self.random_weights)
        kv_cache = self.kv_cache
        if kv_cache is None and not place.gpu:  # Left alone, each engine of a machine would claim the same half.
            kv_cache = int(usable_memory() / 2 * place.share)
        return Engine(
            replace(checkpoint, name=self.name),
            device="cuda" if place.gpu else "cpu",
            backend=self.backend,
            dtype=self.dtype,
            kv_cache=kv_cache,
            threads=place.cores,
        )
