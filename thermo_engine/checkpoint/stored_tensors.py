"""Checks safetensors files against a config, then reads them a tensor at a time."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from thermo_engine.checkpoint.config import ModelConfig
from thermo_engine.checkpoint.fields import one_line
from thermo_engine.checkpoint.source import Source
from thermo_engine.checkpoint.weights import EMBEDDING, HEAD, tensor_shapes
from thermo_engine.errors import InputError

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_COMPARED_AT_ONCE = 2**22  # Elements.


class _Entry(NamedTuple):
    shard: str
    key: str
    dtype: str
    shape: tuple[int, ...]


class StoredTensors:
    def __init__(self, source: Source, shards: Sequence[str], config: ModelConfig) -> None:
        self._source, self._config = source, config
        self._paths = {shard: source.fetch(shard) for shard in shards}
        self._entries: dict[str, _Entry] = {}
        for shard in shards:
            with self._open(shard) as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    tensor = file.get_slice(key)
                    self._entries[key] = _Entry(shard, key, tensor.get_dtype(), tuple(tensor.get_shape()))
        if config.tied and (kept := self._entries.get(EMBEDDING) or self._entries.get(HEAD)):
            # Saving drops one name of a tied pair, and not always the same one.
            self._entries = {EMBEDDING: kept, HEAD: kept} | self._entries
        self._check()
        self.dtype = _DTYPES[self._entries["model.layers.0.self_attn.q_proj.weight"].dtype]

    def read(self, name: str) -> torch.Tensor:
        entry = self._entries[name]
        with self._open(entry.shard) as file:
            tensor: torch.Tensor = file.get_tensor(entry.key)
        return tensor

    @cached_property
    def tied(self) -> bool:
        """A stored head that differs from the embedding overrules the config, as it does in transformers."""
        embedding, head = self._entries[EMBEDDING], self._entries[HEAD]
        if not self._config.tied or embedding.dtype != head.dtype:
            return False
        step = max(1, _COMPARED_AT_ONCE // self._config.hidden)
        return embedding == head or all(
            np.array_equal(self._row_bytes(embedding, start, step), self._row_bytes(head, start, step))
            for start in range(0, self._config.vocab, step)
        )

    def _row_bytes(self, entry: _Entry, start: int, rows: int) -> NDArray[np.uint8]:
        # Only a mapped file gives part of a tensor cheaply. The mapping, and its pages, go when the array does.
        with self._open(entry.shard, backend="mmap") as file:
            part: torch.Tensor = file.get_slice(entry.key)[start : min(start + rows, entry.shape[0])]
        return part.view(torch.uint8).numpy()

    @contextmanager
    def _open(self, shard: str, backend: str = "pread") -> Iterator[Any]:
        # Plain reads by default: the pages of a mapped file count towards the process's memory once touched.
        try:
            with safe_open(self._paths[shard], framework="pt", backend=backend) as file:
                yield file
        except (SafetensorError, OSError) as error:
            raise self._source.damaged(shard, error) from error

    def _check(self) -> None:
        name, shapes = self._source.name, tensor_shapes(self._config)
        mismatch = "use the config.json and the weights of one and the same checkpoint"
        for key, shape in shapes.items():
            entry = self._entries.get(key)
            if entry is None:
                raise InputError(f"{name}: the tensor {key} is missing; {mismatch}.")
            if entry.dtype not in _DTYPES:
                raise InputError(
                    f"{name}: {key} is stored as {entry.dtype}; use a checkpoint in bfloat16, float16 or float32, "
                    "not a quantised one."
                )
            if entry.shape != shape:
                raise InputError(f"{name}: {key} has shape {list(entry.shape)}, not {list(shape)}; {mismatch}.")
        # Leaving out a bias or a scale that a layer was trained with would give wrong text and no sign of it.
        harmless = {"rotary_emb", *self._config.qk_norm_tensors}
        for key in sorted(self._entries.keys() - shapes.keys()):
            layer = re.match(r"model\.layers\.(\d{1,9})\.", key)
            if layer and int(layer[1]) < self._config.layers and harmless.isdisjoint(key.split(".")):
                raise InputError(f"{name}: the config has no place for the tensor {one_line(key)}; {mismatch}.")
