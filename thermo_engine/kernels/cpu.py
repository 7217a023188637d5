"""The tuned CPU back end: a thin layer over the C++ kernels, whose layouts are described in csrc/kernels.h.

No torch arithmetic runs in a step, since torch's threads would then spin on the cores that the kernels' threads need.
"""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from thermo_engine.checkpoint import ModelConfig
from thermo_engine.kernels import _cpu
from thermo_engine.kernels.interface import Backend, Projection, QKNorm, Step, rotation
from thermo_engine.kernels.plan import Draws, Floats, Plan
from thermo_engine.kernels.recording import Recording

SIDE = _cpu.SIDE
_ROOM = 1 << 25  # Weights in one mapping.


@dataclass(frozen=True)
class Packed:
    blocks: np.ndarray
    bias: Floats | None
    inputs: int
    outputs: int


@dataclass(frozen=True)
class CpuStep(Step):
    rows: _cpu.Rows


class CpuBackend(Backend[Packed, CpuStep]):
    page_size = SIDE
    captures_any_size = True
    native: _cpu.Cpu

    def __init__(self, instruction_set: str, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.name = f"cpu:{instruction_set}"
        self.native = _cpu.Cpu(instruction_set, threads)
        self._stored = torch.float32 if dtype == torch.float32 else torch.int16  # NumPy has no bfloat16.
        self._room = np.empty(0)
        self._in_place: dict[tuple[int, ModelConfig], CpuStep] = {}  # Only the latest.

    def pack(self, *parts: Projection) -> Packed:
        sizes = [len(weight) for weight, _ in parts]
        return self._pack(parts, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), sum(sizes))

    def pack_gated(self, gate: Projection, up: Projection) -> Packed:
        rows = np.arange(len(gate[0]))
        columns = rows // SIDE * 2 * SIDE + rows % SIDE
        return self._pack((gate, up), (columns, columns + SIDE), len(rows))

    def _pack(self, parts: Sequence[Projection], columns: Sequence[np.ndarray], outputs: int) -> Packed:
        inputs, slabs = parts[0][0].shape[1], columns[-1][-1] // (2 * SIDE) + 1
        blocks = self._room_for(slabs, 2, -(-inputs // SIDE), SIDE * SIDE)
        biases = np.zeros(slabs * 2 * SIDE, np.float32)
        for (weight, bias), places in zip(parts, columns, strict=True):
            stored = weight.to(self.dtype).contiguous().view(self._stored)
            self.native.pack(stored.numpy(), places.astype(np.int32), blocks)
            if bias is not None:
                biases[places] = bias.float().numpy()
        return Packed(blocks, biases if biases.any() else None, inputs, outputs)

    def _room_for(self, *shape: int) -> np.ndarray:
        """Zeros. Matrices lie end to end, since a small one would not get huge pages by itself."""
        size = math.prod(shape)
        if len(self._room) < size:
            self._room = self._zeros(max(size, _ROOM)).numpy()
        room, self._room = np.split(self._room, [size])
        return room.reshape(shape)

    def page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        return kv_heads, 2, 2 * -(-head_dim // (2 * SIDE)), SIDE * SIDE

    def new_cache(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> Tensor:
        return self._zeros(layers, pages, *self.page_shape(kv_heads, head_dim))

    def _zeros(self, *shape: int) -> Tensor:
        """Memory that is committed as it is touched, in huge pages where the system has them."""
        memory = mmap.mmap(-1, math.prod(shape) * self._stored.itemsize, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=self._stored).view(shape)

    def copy_pages(self, cache: Tensor, copies: Sequence[tuple[int, int]]) -> None:
        layers = cache.numpy()
        for source, target in copies:
            layers[:, target] = layers[:, source]

    def prepare(self, plan: Plan, config: ModelConfig) -> CpuStep:
        rows = _cpu.Rows(plan.positions, plan.sequences, plan.tables)
        tokens, tau = torch.from_numpy(plan.tokens), torch.from_numpy(plan.tau)
        return CpuStep(tokens, tau, *rotation(plan.positions, config.rope), plan.attention_top, rows)

    def prepare_in_place(self, plan: Plan, config: ModelConfig, rows: int) -> CpuStep:
        if (rows, config) not in self._in_place:
            tokens, tau = np.zeros(rows, np.int32), np.ones((config.layers, rows, config.heads), np.float32)
            blank = replace(plan, tokens=tokens, positions=tokens, sequences=tokens, tables=tokens[:1, None], tau=tau)
            self._in_place = {(rows, config): self.prepare(blank, config)}
        kept = self._in_place[rows, config]
        if len(plan.tokens):
            step = self.prepare(plan, config)
            kept.rows.assign(step.rows)
            for name in ("tokens", "tau", "cos", "sin"):
                getattr(kept, name).numpy()[...] = getattr(step, name).numpy()
        return kept

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        kernels, recording = self.native, Recording(self.native)
        self.native = cast(_cpu.Cpu, recording)
        try:
            out = compute()
        finally:
            self.native = kernels

        def replay() -> Tensor:
            recording.replay()
            return out

        return replay

    def _output(self, operation: str, *shape: int) -> Floats:
        if isinstance(self.native, Recording):
            return self.native.output(operation, shape)
        return np.empty(shape, np.float32)

    def embed(self, tokens: Tensor, matrix: Packed) -> Tensor:
        out = self._output("embed", tokens.shape[0], matrix.inputs)
        self.native.unpack(matrix.blocks, tokens.numpy(), out)
        return torch.from_numpy(out)

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        out = self._output("norm", *residual.shape)
        self.native.add_norm(residual.numpy(), None if update is None else update.numpy(), weight.numpy(), eps, out)
        return torch.from_numpy(out)

    def linear(self, x: Tensor, matrix: Packed, out: Tensor | None = None) -> Tensor:
        y = self._output("linear", x.shape[0], matrix.outputs) if out is None else out.numpy()
        self.native.linear(x.numpy(), matrix.blocks, matrix.bias, False, y)
        return torch.from_numpy(y)

    def swiglu(self, x: Tensor, matrix: Packed) -> Tensor:
        y = self._output("swiglu", x.shape[0], matrix.outputs)
        self.native.linear(x.numpy(), matrix.blocks, matrix.bias, True, y)
        return torch.from_numpy(y)

    def rotate_and_store(self, qkv: Tensor, norm: QKNorm | None, step: CpuStep, cache: Tensor) -> Tensor:
        cos, sin = step.cos.numpy(), step.sin.numpy()
        q = self._output("rotate", len(cos), step.tau.shape[2], 2 * cos.shape[1])
        norms: tuple[Floats | None, Floats | None, bool, float] = (None, None, False, 0.0)
        if norm:
            norms = norm.q.numpy(), norm.k.numpy(), norm.before_rope, norm.eps
        self.native.rotate_and_store(qkv.numpy(), cos, sin, *norms, step.rows, cache.numpy(), q)
        return torch.from_numpy(q)

    def attend(self, q: Tensor, tau: Tensor, step: CpuStep, cache: Tensor, entropy: Tensor | None = None) -> Tensor:
        out = self._output("attend", *q.shape)
        measures = (0, None) if entropy is None else (step.attention_top, entropy.numpy())
        self.native.attend(q.numpy(), tau.numpy(), step.rows, cache.numpy(), out, *measures)
        return torch.from_numpy(out.reshape(len(out), -1))

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        out = np.empty((len(draws.integers), 3), np.float32)
        self.native.sample(logits.numpy(), draws.integers, draws.reals, draws.seen, draws.measure, out)
        return torch.from_numpy(out)
