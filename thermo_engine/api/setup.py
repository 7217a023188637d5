"""How a model is opened: the arguments of `Engine`, and so the model flags of every command."""

import os
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from thermo_engine.api.checks import one_of, parse_size, whole_number

if TYPE_CHECKING:
    from thermo_engine.api.host import Host
    from thermo_engine.checkpoint import Checkpoint

_MOST_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class Setup:
    revision: str | None = None
    device: str = "auto"
    backend: str = "auto"
    dtype: str = "auto"
    kv_cache: str | int | None = None
    threads: int | None = None
    random_weights: bool = False

    def __post_init__(self) -> None:
        checked = {
            "device": str(self.device),
            "dtype": one_of(str(self.dtype).removeprefix("torch."), "--dtype", ("auto", "float32", "bfloat16")),
            "threads": None if self.threads is None else whole_number(self.threads, "--threads", 1, _MOST_THREADS),
            "kv_cache": self.cache_bytes,
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def cache_bytes(self) -> int | None:
        return None if self.kv_cache is None else parse_size(self.kv_cache, "--kv-cache")

    def as_keywords(self) -> dict[str, Any]:
        """Without whatever a subclass adds."""
        return {field.name: getattr(self, field.name) for field in fields(Setup)}

    def open_checkpoint(self, model: str | os.PathLike[str]) -> "Checkpoint":
        from thermo_engine.checkpoint import open_checkpoint

        return open_checkpoint(model, revision=self.revision, random_weights=self.random_weights)

    def open_engine(self, checkpoint: "Checkpoint", **changes: Any) -> "Host":
        from thermo_engine.api.host import Host  # Imports torch, which takes seconds.

        return Host(checkpoint, **self.as_keywords() | changes)
