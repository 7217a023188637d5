"""How a model is opened: the keywords of `Engine`, which are every command's model flags, and what it then holds."""

import os
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict, get_args

from thermo_engine.api.checks import one_of, parse_size
from thermo_engine.api.declaration import Checked, Option, declared
from thermo_engine.checkpoint import Checkpoint, open_checkpoint
from thermo_engine.errors import InputError, option
from thermo_engine.kernels.layout import PAGE_SIZE, CacheLayout, Precision

if TYPE_CHECKING:
    import torch

MODEL = "Model"

Dtype = Literal["auto", "float32", "bfloat16"]


def _dtype(value: Any, name: str) -> Any:
    return one_of(str(value).removeprefix("torch."), name, get_args(Dtype))


class ModelKeywords(TypedDict, total=False):
    """The options that open a model."""

    revision: Annotated[str | None, Option(MODEL, None, "A branch, tag or commit on the Hub.")]
    adapter: Annotated[
        str | os.PathLike[str] | None,
        Option(
            MODEL,
            None,
            "A PEFT LoRA adapter to merge into the weights, or none to ignore an adapter in the model's folder.",
            metavar="DIR|none",
        ),
    ]
    random_weights: Annotated[bool, Option(MODEL, False, "Runs the model's shape, with no download.")]
    device: Annotated[
        "str | torch.device",
        Option(
            MODEL, "auto", "cpu, cuda or cuda:N. auto takes a GPU if there is one.", check=lambda name, _: str(name)
        ),
    ]
    backend: Annotated[
        str,
        Option(
            MODEL,
            "auto",
            "cpu, cpu:INSTRUCTION_SET, triton, flash, or the slow reference. One that cannot run is refused.",
        ),
    ]
    dtype: Annotated["str | torch.dtype", Option(MODEL, "auto", "The precision.", check=_dtype, flag=Dtype)]
    kv_cache_dtype: Annotated[
        Literal["auto", "int8"],
        Option(MODEL, "auto", "int8 halves the KV cache. At worst, its noise is as large as changing τ by 0.02."),
    ]
    kv_cache: Annotated[
        str | int | None,
        Option(
            MODEL,
            None,
            "The KV cache's limit, such as 2GiB. A CPU takes the memory only as it is used.",
            check=parse_size,
            unset="half of free memory, or most of a GPU's",
            metavar="SIZE",
        ),
    ]
    threads: Annotated[int | None, Option(MODEL, None, "CPU threads.", least=1, most=1024, unset="all usable cores")]


MODEL_OPTIONS = declared(ModelKeywords)


class EngineConfig(Checked):
    """How to open a model. It is checked without torch, so that a bad value is refused at once."""

    declared = MODEL_OPTIONS

    @property
    def cache_bytes(self) -> int | None:
        return None if self.kv_cache is None else int(self.kv_cache)

    def precision(self, stored_in_float32: bool) -> Precision:
        """`auto` keeps float32 weights as they are. The 16-bit mode holds bfloat16 and float16 weights well."""
        stored: Any = "float32" if stored_in_float32 else "bfloat16"
        return Precision(stored if self.dtype == "auto" else self.dtype, self.kv_cache_dtype)

    def open_checkpoint(self, model: str | os.PathLike[str]) -> Checkpoint:
        return open_checkpoint(model, revision=self.revision, random_weights=self.random_weights, adapter=self.adapter)


class Capacity(NamedTuple):
    """How much an engine can hold."""

    pages: int
    layout: CacheLayout
    max_traces: int  # In one batch.

    @property
    def tokens(self) -> int:
        """Of one trace that runs alone."""
        return (self.pages - self.layout.state_pages) * PAGE_SIZE

    def size_for(self, tokens: int) -> str:
        """The size of KV cache that would hold this many tokens, as a user would write it."""
        pages = -(-tokens // PAGE_SIZE) + self.layout.state_pages
        return f"{-(-pages * self.layout.page_bytes // 2**20)}MiB"

    def check_fits(self, prompt_tokens: int) -> None:
        if prompt_tokens > self.tokens:
            raise InputError(
                f"a prompt has {prompt_tokens:,} tokens, and the KV cache holds {self.tokens:,}; "
                f"it needs {option('kv_cache', self.size_for(prompt_tokens))}, and more for the reply"
            )
