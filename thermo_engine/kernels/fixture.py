"""Seeded inputs for checking a back end: the same numbers whichever back end and device they are for."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thermo_engine.checkpoint import ModelConfig
from thermo_engine.kernels.interface import Backend, QKNorm, Step
from thermo_engine.kernels.state import DeviceState
from thermo_engine.kernels.step import Rows, SlotArrays

Places = list[tuple[int, int]]  # The slot and position of each row.

PREFIX, TRACES = 512, 18  # Enough for a shared-prefix pass at any group size.
LENGTHS = [PREFIX + 40, *(PREFIX + 1 + trace % 3 for trace in range(1, TRACES)), 1, 17]  # The last two share nothing.


class KernelFixture:
    """One layer's cache, filled for traces that share a prefix and for two that do not."""

    def __init__(self, backend: Backend[Any, Any], config: ModelConfig) -> None:
        self.backend, self.config = backend, config
        self._random = np.random.default_rng(0)
        self.decode: Places = [(sequence, length - 1) for sequence, length in enumerate(LENGTHS)]
        self.apart: Places = [self.decode[0], *self.decode[TRACES:]]
        self.prefill: Places = [(0, position) for position in range(PREFIX - 30, LENGTHS[0])]

    def noise(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32)).to(self.backend.device)

    def weight(self, outputs: int, inputs: int) -> Tensor:
        return self.noise(outputs, inputs).div(inputs**0.5).to("cpu", self.backend.dtype)

    def prepare(self, rows: Places, attention_top: int = 0) -> Step:
        step: Step = self.backend.prepare(self._rows(rows)._replace(attention_top=attention_top), self.state)
        return step

    def store(self, rows: Places, step: Step, float32_q: bool = False) -> Tensor:
        return self.backend.rotate_and_store(self._qkv[self._indices(rows)], self._norm, step, self._cache, float32_q)

    def attend(self, rows: Places, key_bias: Tensor | None = None) -> Tensor:
        step = self.prepare(rows)
        q = self.store(rows, step, key_bias is not None)
        return self.backend.attend(q, self.state.taus[-1], step, self._cache, None, key_bias)

    def entropy(self, rows: Places, top: int) -> Tensor:
        step, out = self.prepare(rows, top), self.noise(len(rows), self.config.heads)
        self.backend.attend(self.store(rows, step), self.state.taus[-1], step, self._cache, out)
        return out

    @cached_property
    def _stored(self) -> dict[tuple[int, int], int]:
        """Every token that has keys and values of its own, numbered."""
        starts = [0, *[PREFIX] * (TRACES - 1), 0, 0]
        rows = [(s, p) for s, (start, end) in enumerate(zip(starts, LENGTHS, strict=True)) for p in range(start, end)]
        return {row: index for index, row in enumerate(rows)}

    def _indices(self, rows: Places) -> list[int]:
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
    def state(self) -> DeviceState:
        config, size, pages = self.config, self.backend.page_size, 0
        slots = SlotArrays(len(LENGTHS), -(-max(LENGTHS) // size), config.layers, config.heads)
        for slot, position in reversed(self._stored):
            if position % size == 0:
                slots.tables[slot, position // size] = pages = pages + 1
        slots.tables[1:TRACES, : PREFIX // size] = slots.tables[0, : PREFIX // size]
        slots.taus[-1] = np.random.default_rng(3).uniform(0.6, 1.4, slots.taus[-1].shape)
        slots.integers[:] = [((slot - 5) << 40, slot % 4 * 5, 20) for slot in range(len(LENGTHS))]
        slots.reals[:, :3] = [(slot % 5 / 3, 1 - slot % 3 / 5, slot % 2 / 20) for slot in range(len(LENGTHS))]
        slots.reals[:12, 3:6], slots.biases[:12, 0] = (1.05, 0.5, 0.1), (1, 21, 50)  # The first 12 have penalties.
        state = self.backend.new_state(slots, config, pages + 1)
        state.cached_tokens.copy_(torch.arange(size) * 997 % config.vocab)
        return state

    @cached_property
    def _cache(self) -> Tensor:
        config = self.config
        cache = self.backend.new_cache(1, len(self.state.cached_tokens), config.kv_heads, config.head_dim)[0]
        cache.view(torch.int16).fill_(-1)  # NaN, in every format.
        self.backend.rotate_and_store(self._qkv, self._norm, self.prepare(list(self._stored)), cache)
        return cache

    def _rows(self, places: Places) -> Rows:
        slots, positions = np.array(places).T
        rows = Rows(positions, positions, slots, np.array([1, 1, 0.5, 0], np.float32)[(positions + 1) % 4])
        self.state.update(rows)
        return rows
