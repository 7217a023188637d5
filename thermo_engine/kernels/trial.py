"""Seeded inputs for checking a back end: the same numbers whichever back end and device they are for."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thermo_engine.checkpoint import ModelConfig
from thermo_engine.kernels.interface import Backend, QKNorm, Step
from thermo_engine.kernels.plan import Plan, empty_plan

Rows = list[tuple[int, int]]  # Sequence and position.

PREFIX, TRACES = 512, 18  # Enough for a shared-prefix pass at any group size.
LENGTHS = [PREFIX + 40, *(PREFIX + 1 + trace % 3 for trace in range(1, TRACES)), 1, 17]  # The last two share nothing.


class Trial:
    def __init__(self, backend: Backend[Any, Any], config: ModelConfig) -> None:
        self.backend, self.config = backend, config
        self._random = np.random.default_rng(0)
        self.decode: Rows = [(sequence, length - 1) for sequence, length in enumerate(LENGTHS)]
        self.apart: Rows = [self.decode[0], *self.decode[TRACES:]]
        self.prefill: Rows = [(0, position) for position in range(PREFIX - 30, LENGTHS[0])]

    def noise(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32)).to(self.backend.device)

    def weight(self, outputs: int, inputs: int) -> Tensor:
        return self.noise(outputs, inputs).div(inputs**0.5).to("cpu", self.backend.dtype)

    def prepare(self, rows: Rows) -> Step:
        step: Step = self.backend.prepare(self._plan(rows), self.config)
        return step

    def store(self, rows: Rows, step: Step) -> Tensor:
        return self.backend.rotate_and_store(self._qkv[self._indices(rows)], self._norm, step, self._cache)

    def attend(self, rows: Rows) -> Tensor:
        step = self.prepare(rows)
        return self.backend.attend(self.store(rows, step), step.tau[-1], step, self._cache)

    def replay(self, rows: Rows) -> Tensor:
        """As `attend`, through a graph that was captured on padding."""
        ops, config, cache, norm = self.backend, self.config, self._cache, self._norm
        size = min((size for size in ops.graph_sizes if size >= len(rows)), default=len(rows))
        qkv = self._qkv[self._indices(rows) + [0] * (size - len(rows))]
        step: Any = ops.prepare_in_place(empty_plan(config.layers, config.heads), config, size)
        run = ops.capture(lambda: ops.attend(ops.rotate_and_store(qkv, norm, step, cache), step.tau[-1], step, cache))
        ops.prepare_in_place(self._plan(rows), config, size)
        return run()[: len(rows)]

    @cached_property
    def _stored(self) -> dict[tuple[int, int], int]:
        """Every token that has keys and values of its own, numbered."""
        starts = [0, *[PREFIX] * (TRACES - 1), 0, 0]
        rows = [(s, p) for s, (start, end) in enumerate(zip(starts, LENGTHS, strict=True)) for p in range(start, end)]
        return {row: index for index, row in enumerate(rows)}

    def _indices(self, rows: Rows) -> list[int]:
        return [self._stored[row] for row in rows]

    @cached_property
    def _qkv(self) -> Tensor:
        config = self.config
        shape = len(self._stored), (config.heads + 2 * config.kv_heads) * config.head_dim
        return torch.from_numpy(1.5 * np.random.default_rng(1).standard_normal(shape, np.float32)).to(
            self.backend.device
        )

    @cached_property
    def _norm(self) -> QKNorm | None:
        weights = torch.from_numpy(np.random.default_rng(2).uniform(1, 2, (2, self.config.head_dim)))
        q, k = map(self.backend.vector, weights)
        kind = self.config.qk_norm
        return None if kind == "none" else QKNorm(q, k, self.config.norm_eps, before_rope=kind == "before_rope")

    @cached_property
    def _tables(self) -> np.ndarray:
        size, pages = self.backend.page_size, 0
        tables = np.zeros((len(LENGTHS), -(-max(LENGTHS) // size)), np.int32)
        for sequence, position in reversed(self._stored):
            if position % size == 0:
                tables[sequence, position // size] = pages = pages + 1
        tables[1:TRACES, : PREFIX // size] = tables[0, : PREFIX // size]
        return tables

    @cached_property
    def _cache(self) -> Tensor:
        cache = self.backend.new_cache(1, int(self._tables.max()) + 1, self.config.kv_heads, self.config.head_dim)[0]
        cache.view(torch.int16).fill_(-1)  # NaN, in every format.
        self.backend.rotate_and_store(self._qkv, self._norm, self.prepare(list(self._stored)), cache)
        return cache

    def _plan(self, rows: Rows) -> Plan:
        config, (sequences, positions) = self.config, np.array(rows, np.int32).T.copy()
        tau = np.ones((config.layers, len(rows), config.heads), np.float32)
        tau[-1] = np.random.default_rng(3).uniform(0.6, 1.4, (len(self._stored), config.heads))[self._indices(rows)]
        nothing = empty_plan(config.layers, config.heads)
        return replace(
            nothing, tokens=positions, positions=positions, sequences=sequences, tables=self._tables, tau=tau
        )
