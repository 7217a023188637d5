"""How a model is opened: the arguments of `Engine`, which are every command's model flags, and what it then holds."""

import os
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

from thermo_engine.api.checks import one_of, parse_size, whole_number
from thermo_engine.checkpoint import Checkpoint, open_checkpoint
from thermo_engine.errors import InputError, option

Speculate = Literal["auto", "off"]

_MAX_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The options that open a model. They are checked without torch, so that a bad one is refused at once."""

    revision: str | None = None
    device: str = "auto"
    backend: str = "auto"
    dtype: str = "auto"
    kv_cache: str | int | None = None
    threads: int | None = None
    random_weights: bool = False
    adapter: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        checked = {
            "device": str(self.device),
            "dtype": one_of(str(self.dtype).removeprefix("torch."), option("dtype"), ("auto", "float32", "bfloat16")),
            "threads": None if self.threads is None else whole_number(self.threads, option("threads"), 1, _MAX_THREADS),
            "kv_cache": self.cache_bytes,
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def cache_bytes(self) -> int | None:
        return None if self.kv_cache is None else parse_size(self.kv_cache, option("kv_cache"))

    def as_keywords(self) -> dict[str, Any]:
        """The arguments for `Engine`, without any fields that a subclass adds."""
        return {field.name: getattr(self, field.name) for field in fields(EngineConfig)}

    def open_checkpoint(self, model: str | os.PathLike[str]) -> Checkpoint:
        return open_checkpoint(model, revision=self.revision, random_weights=self.random_weights, adapter=self.adapter)


class Capacity(NamedTuple):
    """How much an engine can hold."""

    pages: int
    page_size: int  # Tokens.
    page_bytes: int
    max_traces: int  # In one batch.

    @property
    def tokens(self) -> int:
        return self.pages * self.page_size

    def size_for(self, tokens: int) -> str:
        """The size of KV cache that would hold this many tokens, as a user would write it."""
        pages = -(-tokens // self.page_size)
        return f"{-(-pages * self.page_bytes // 2**20)}MiB"

    def check_fits(self, prompt_tokens: int) -> None:
        if prompt_tokens > self.tokens:
            raise InputError(
                f"a prompt has {prompt_tokens:,} tokens, and the KV cache holds {self.tokens:,}; "
                f"it needs {option('kv_cache', self.size_for(prompt_tokens))}, and more for the reply"
            )
