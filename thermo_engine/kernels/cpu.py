"""The tuned CPU back end: a thin layer over the C++ kernels, whose layouts are described in csrc/kernels.h.

No torch arithmetic runs in a step, since torch's threads would then spin on the cores that the kernels' threads need.
"""

import contextlib
import functools
import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from thermo_engine.kernels import _cpu
from thermo_engine.kernels.interface import Backend, Hidden, Projection, QKNormWeights, Step
from thermo_engine.kernels.state import DeviceState
from thermo_engine.kernels.step import Floats, Rows, SamplingBatch

SIDE = _cpu.SIDE
_ROOM = 1 << 25  # Weights in one mapping.
# Typical of one core in the kernels. Several cores soon use all of the memory's bandwidth.
_CORE_FLOPS = {"avx512_bf16": 100e9, "avx512": 130e9, "avx2": 75e9, "neon": 50e9, "portable": 20e9}  # In float32.
_CORE_BFLOAT16_FLOPS = 170e9
_CORE_BANDWIDTH, _MAX_BANDWIDTH = 14e9, 100e9


@dataclass(frozen=True)
class Packed:
    """A matrix in the blocks that the kernels read."""

    blocks: np.ndarray
    bias: Floats | None
    inputs: int
    outputs: int


class CpuBackend(Backend[Packed, Step]):
    """The kernels of one instruction set, on a pool of threads."""

    page_size = SIDE
    native: _cpu.Cpu

    def __init__(self, instruction_set: str, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.name = f"cpu:{instruction_set}"
        self._threads = threads
        self._start_kernels(instruction_set)
        self._stored = torch.float32 if dtype == torch.float32 else torch.int16  # NumPy has no bfloat16.
        self._room = np.empty(0)
        self._recorded_outputs: dict[tuple[str, tuple[int, ...]], Floats] | None = None
        self.bytes_per_second = min(threads * _CORE_BANDWIDTH, _MAX_BANDWIDTH)

    def _start_kernels(self, instruction_set: str) -> None:
        self._instruction_set = instruction_set
        self.native = _cpu.Cpu(instruction_set, self._threads)
        self.flops_per_second = self.attention_flops_per_second = self._threads * _CORE_FLOPS[instruction_set]
        if instruction_set == "avx512_bf16" and self.dtype == torch.bfloat16:
            self.flops_per_second = self._threads * _CORE_BFLOAT16_FLOPS

    def enable_precise_linear(self) -> None:
        """Stops matmuls from rounding their input.

        Only one instruction set does that, and the next best reads the same matrices, so it takes over. It does so for
        every matmul: rounding the others' inputs would leave a KL of 5e-5 or more, against 1e-6.
        """
        if self._instruction_set == "avx512_bf16":
            self._start_kernels(_cpu.instruction_sets()[1])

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

    def prepare(self, rows: Rows, state: DeviceState) -> Step:
        tokens, positions, slots = torch.from_numpy(np.array(rows[:3], np.int32))
        return Step(tokens, positions, slots, torch.from_numpy(rows.gains), rows.attention_top, state)

    def compile(self, forward: Callable[[Step], Hidden], state: DeviceState) -> Callable[[Rows], Hidden]:
        """The calls are recorded once, on buffers for the largest step, and replay over any number of rows.

        Between two kernels the weights sweep Python out of the caches, so the decoder's own lines would take a third
        of a lone trace's step.
        """
        indices, gains = np.zeros((3, self.max_rows), np.int32), np.zeros(self.max_rows, np.float32)

        @functools.lru_cache(maxsize=2)
        def graph_for(attention_top: int) -> tuple[_cpu.Graph, Hidden]:
            tokens, positions, slots = torch.from_numpy(indices)
            step, results = Step(tokens, positions, slots, torch.from_numpy(gains), attention_top, state), []
            self._recorded_outputs = {}
            try:
                return self.native.record(lambda: results.append(forward(step))), results[0]
            finally:
                self._recorded_outputs = None

        def replay(rows: Rows) -> Hidden:
            graph, hidden = graph_for(rows.attention_top)
            count = len(rows.tokens)
            indices[0, :count], indices[1, :count], indices[2, :count], gains[:count] = rows[:4]
            self.native.replay(graph, count)
            return hidden

        return replay

    def _output(self, operation: str, *shape: int) -> Floats:
        """The buffer for an operation's result.

        In a graph all layers share it: the decoder is done with an operation's result before it asks for another.
        """
        out = np.empty(shape, np.float32)
        return out if self._recorded_outputs is None else self._recorded_outputs.setdefault((operation, shape), out)

    def store_tokens(self, step: Step) -> None:
        state = step.state
        self.native.store_tokens(
            step.tokens.numpy(),
            *_paging(step),
            step.gains.numpy(),
            state.reals.numpy(),
            state.sampled.numpy(),
            state.cached_tokens.numpy(),
        )

    def embed(self, tokens: Tensor, matrix: Packed) -> Tensor:
        out = self._output("embed", tokens.shape[0], matrix.inputs)
        self.native.unpack(matrix.blocks, tokens.numpy(), out)
        return torch.from_numpy(out)

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, float32_out: bool = False
    ) -> Tensor:
        out = self._output("norm", *residual.shape)
        self.native.add_norm(residual.numpy(), None if update is None else update.numpy(), weight.numpy(), eps, out)
        return torch.from_numpy(out)

    def linear(self, x: Tensor, matrix: Packed, out: Tensor | None = None) -> Tensor:
        y = self._output("linear", x.shape[0], matrix.outputs) if out is None else out.numpy()
        self.native.linear(x.numpy(), matrix.blocks, matrix.bias, False, y)
        return torch.from_numpy(y)

    def precise_linear(self, x: Tensor, matrix: Packed) -> Tensor:
        return self.linear(x, matrix)

    def swiglu(self, x: Tensor, matrix: Packed) -> Tensor:
        y = self._output("swiglu", x.shape[0], matrix.outputs)
        self.native.linear(x.numpy(), matrix.blocks, matrix.bias, True, y)
        return torch.from_numpy(y)

    def rotate_and_store(
        self, qkv: Tensor, norm: QKNormWeights | None, step: Step, cache: Tensor, float32_q: bool = False
    ) -> Tensor:
        cos, sin = step.state.cos.numpy(), step.state.sin.numpy()
        q = self._output("rotate", len(qkv), step.state.taus.shape[2], 2 * cos.shape[1])
        norms: tuple[Floats | None, Floats | None, bool, float] = (None, None, False, 0.0)
        if norm:
            norms = norm.q.numpy(), norm.k.numpy(), norm.before_rope, norm.eps
        self.native.rotate_and_store(qkv.numpy(), cos, sin, *norms, *_paging(step), cache.numpy(), q)
        return torch.from_numpy(q)

    def attend(
        self,
        q: Tensor,
        tau: Tensor,
        step: Step,
        cache: Tensor,
        entropy: Tensor | None = None,
        key_bias: Tensor | None = None,
    ) -> Tensor:
        out = self._output("attend", *q.shape)
        top, entropies = (0, None) if entropy is None else (step.attention_top, entropy.numpy())
        bias = None if key_bias is None else key_bias.numpy(), step.state.cos.numpy(), step.state.sin.numpy()
        self.native.attend(
            q.numpy(), tau.numpy(), step.gains.numpy(), *_paging(step), cache.numpy(), out, top, entropies, *bias
        )
        return torch.from_numpy(out.reshape(len(out), -1))

    def sample(self, logits: Tensor, draws: SamplingBatch, state: DeviceState, out: Tensor) -> None:
        settings = (
            state.host.integers,
            state.host.reals,
            state.host.biases,
            state.host.tables,
            state.cached_tokens.numpy(),
        )
        self.native.sample(logits.numpy(), draws.table, *settings, draws.measure, out.numpy())


def _paging(step: Step) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What a kernel needs to find each row's pages."""
    return step.positions.numpy(), step.slots.numpy(), step.state.tables.numpy()
