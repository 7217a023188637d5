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

from thermo_engine.checkpoint.shapes import AttentionShape
from thermo_engine.kernels import _cpu
from thermo_engine.kernels.interface import AttentionLayer, Backend, DeltaNetLayer, Hidden, Operations, Runtime, Step
from thermo_engine.kernels.layout import CacheLayout, Precision
from thermo_engine.kernels.state import DeviceState
from thermo_engine.kernels.step import Floats, Rows, SamplingBatch

SIDE, SLAB = _cpu.SIDE, 2 * _cpu.SIDE  # A block is SIDE × SIDE weights, and a slab is two columns of blocks.
_ROOM = 1 << 26  # Bytes of weights in one mapping.
# Typical of one core in the kernels, in float32 and in 16 bits. Several cores soon use all of the memory's bandwidth.
_CORE_FLOPS = {
    "avx512_vnni": (110e9, 200e9),
    "avx512": (110e9, 130e9),
    "avx_vnni": (75e9, 140e9),
    "avx2": (75e9, 110e9),
    "neon": (50e9, 50e9),
    "portable": (20e9, 20e9),
}
_CORE_BANDWIDTH, _MAX_BANDWIDTH = 14e9, 100e9


def cpu_backend(instruction_set: str, threads: int, precision: Precision) -> Backend:
    ops = CpuOperations(_cpu.Cpu(instruction_set, threads), precision)
    runtime = CpuRuntime(ops)
    runtime.bytes_per_second = min(threads * _CORE_BANDWIDTH, _MAX_BANDWIDTH)
    runtime.flops_per_second = threads * _CORE_FLOPS[instruction_set][precision.dtype != "float32"]
    return Backend(f"cpu:{instruction_set}", ops, runtime)


@dataclass(frozen=True)
class PackedMatrix:
    """A `Matrix` in the blocks that the kernels read: float32, or int16 with a scale for each group of inputs."""

    native: _cpu.Cpu
    blocks: np.ndarray
    scales: Floats | None
    bias: Floats | None
    columns: list[np.ndarray]  # Where each part's outputs lie.
    inputs: int
    outputs: int

    def write(self, part: int, weight: Tensor) -> None:
        wide = weight.dtype != torch.bfloat16
        stored = weight.cpu().contiguous()
        values = stored.float() if wide else stored.view(torch.int16)  # NumPy has no bfloat16.
        self.native.pack(values.numpy(), wide, self.columns[part], self.blocks, self.scales)

    def write_bias(self, part: int, bias: Tensor) -> None:
        assert self.bias is not None
        self.bias[self.columns[part]] = bias.float().numpy(force=True)


class CpuOperations(Operations[PackedMatrix, Tensor, Step]):
    """The kernels of one instruction set, on a pool of threads. Its activations are float32 tensors."""

    def __init__(self, native: _cpu.Cpu, precision: Precision) -> None:
        super().__init__(torch.device("cpu"), precision)
        self.native = native
        self._room = np.empty(0, np.uint8)
        self._recorded_outputs: dict[tuple[str, tuple[int, ...]], Floats] | None = None

    def new_matrix(self, inputs: int, parts: Sequence[int], biased: bool = False, gated: bool = False) -> PackedMatrix:
        rows = np.arange(parts[0] if gated else sum(parts), dtype=np.int32)
        if gated:  # A slab has some gates, and then the outputs that they multiply.
            columns = [rows // SIDE * SLAB + rows % SIDE + first for first in (0, SIDE)]
        else:
            columns = np.split(rows, np.cumsum(parts)[:-1])
        slabs, wide = int(columns[-1][-1]) // SLAB + 1, self.precision.dtype == "float32"
        blocks = self._room_for(np.float32 if wide else np.int16, 2, slabs, -(-inputs // SIDE), SIDE * SIDE)
        scales = None if wide else self._room_for(np.float32, slabs, -(-inputs // _cpu.GROUP), SLAB)
        bias = np.zeros(slabs * SLAB, np.float32) if biased else None
        return PackedMatrix(self.native, blocks, scales, bias, columns, inputs, len(rows))

    def _room_for(self, dtype: type[np.number], *shape: int) -> np.ndarray:
        """Zeros. Matrices lie end to end, since a small one would not get huge pages by itself."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if len(self._room) < size:
            self._room = _untouched_zeros(max(size, _ROOM))
        room, self._room = np.split(self._room, [size])
        return room.view(dtype).reshape(shape)

    def cell_bytes(self, shape: AttentionShape) -> int:
        numbers, size = SIDE * SLAB * -(-shape.head_dim // SLAB), self.precision.kv_bytes
        return 2 * shape.kv_heads * (numbers * size + (0 if size == 4 else SIDE * 4))  # Integers have scales.

    def record(self, forward: Callable[[], Hidden]) -> tuple[_cpu.Graph, Hidden]:
        """The kernel calls that `forward` makes, which are not run yet, and the buffers that they will fill."""
        self._recorded_outputs, results = {}, []
        try:
            return self.native.record(lambda: results.append(forward())), results[0]
        finally:
            self._recorded_outputs = None

    def _output(self, operation: str, *shape: int) -> Floats:
        """The buffer for an operation's result.

        In a graph all layers share it: the decoder is done with an operation's result before it asks for another.
        """
        if (outputs := self._recorded_outputs) is None:
            return np.empty(shape, np.float32)
        if (operation, shape) not in outputs:  # NumPy's own arrays would not begin on a cache line.
            outputs[operation, shape] = _untouched_zeros(4 * math.prod(shape)).view(np.float32).reshape(shape)
        return outputs[operation, shape]

    def activations(self, x: Tensor) -> Tensor:
        return x

    def floats(self, x: Tensor) -> Tensor:
        return x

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

    def embed(self, tokens: Tensor, matrix: PackedMatrix) -> Tensor:
        out = self._output("embed", tokens.shape[0], matrix.inputs)
        self.native.unpack(matrix.blocks, matrix.scales, tokens.numpy(), out)
        return torch.from_numpy(out)

    def unembed(self, hidden: Tensor, matrix: PackedMatrix, out: Tensor) -> None:
        self.native.linear(hidden.numpy(), matrix.blocks, matrix.scales, matrix.bias, False, out.numpy())

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        out = self._output("norm", *residual.shape)
        self.native.add_norm(residual.numpy(), _numpy(update), weight.numpy(), eps, out)
        return torch.from_numpy(out)

    def linear(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        out = self._output("linear", x.shape[0], matrix.outputs)
        self.native.linear(x.numpy(), matrix.blocks, matrix.scales, matrix.bias, False, out)
        return torch.from_numpy(out)

    def swiglu(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        out = self._output("swiglu", x.shape[0], matrix.outputs)
        self.native.linear(x.numpy(), matrix.blocks, matrix.scales, matrix.bias, True, out)
        return torch.from_numpy(out)

    def rotate_and_store(self, qkv: Tensor, layer: AttentionLayer, step: Step) -> Tensor:
        q = self._output("rotate", len(qkv), layer.shape.heads, layer.shape.query_size)
        norms = _numpy(layer.q_norm), _numpy(layer.k_norm), layer.shape.qk_norm == "before_rope", layer.eps
        waves = _waves(step, wanted=layer.shape.rope is not None)
        args = qkv.numpy(), *waves, *norms, *_paging(step), *self._cache(layer, step), q
        self.native.rotate_and_store(*args)
        return torch.from_numpy(q)

    def attend(self, q: Tensor, layer: AttentionLayer, step: Step, entropy: Tensor | None = None) -> Tensor:
        out = self._output("attend", len(q), layer.shape.heads, layer.shape.head_dim)
        temperatures = step.state.taus[layer.index].numpy(), step.gains.numpy()
        measures = 0 if entropy is None else step.attention_top, _numpy(entropy)
        bias = _numpy(layer.key_bias), *_waves(step, wanted=layer.key_bias is not None)
        args = q.numpy(), *temperatures, *_paging(step), *self._cache(layer, step), out, *measures, *bias
        self.native.attend(*args)
        return torch.from_numpy(out.reshape(len(out), -1))

    def _cache(self, layer: AttentionLayer, step: Step) -> tuple[np.ndarray, int, int, int]:
        shape = layer.shape
        return step.state.cache[layer.index].numpy(), self.precision.kv_bytes, shape.kv_heads, shape.head_dim

    def delta_net(self, x: Tensor, layer: DeltaNetLayer, step: Step) -> Tensor:
        assert step.chains is not None
        shape, state, out = layer.shape, step.state, self._output("delta_net", len(x), layer.shape.values)
        weights = layer.conv.numpy(), layer.a_log.numpy(), layer.dt_bias.numpy(), layer.norm.numpy(), layer.eps
        rows = step.positions.numpy(), step.slots.numpy(), step.chains.numpy()
        states = state.state_tables.numpy(), state.cache.numpy(), state.layout.cell_floats, layer.offset
        args = x.numpy(), *weights, shape.key_heads, shape.key_dim, *rows, *states, shape.window, out
        self.native.delta_net(*args)
        return torch.from_numpy(out)

    def sample(self, logits: Tensor, draws: SamplingBatch, state: DeviceState, out: Tensor) -> None:
        host = state.host
        settings = host.integers, host.reals, host.biases, host.tables, state.cached_tokens.numpy()
        self.native.sample(logits.numpy(), draws.table, *settings, draws.measure, out.numpy())


class CpuRuntime(Runtime[Step]):
    """Memory that is committed only as it is used, and recorded lists of kernel calls for graphs."""

    def __init__(self, ops: CpuOperations) -> None:
        super().__init__(ops.device)
        self._ops = ops

    def new_cache(self, layout: CacheLayout, pages: int) -> Tensor:
        return torch.from_numpy(_untouched_zeros(pages * layout.page_bytes)).view(layout.layers, pages, -1)

    def copy_pages(self, cache: Tensor, copies: Sequence[tuple[int, int]]) -> None:
        layers = cache.numpy()
        for source, target in copies:
            for layer in layers:  # Across layers the two would seem to overlap, and NumPy would copy twice.
                layer[target] = layer[source]

    def compile(self, forward: Callable[[Step], Hidden], state: DeviceState) -> Callable[[Rows], Hidden]:
        """The calls are recorded once, on buffers for the largest step, and replay over any number of rows.

        Between two kernels the weights sweep Python out of the caches, so the decoder's own lines would take a third
        of a lone trace's step.
        """
        indices, gains = np.zeros((3, self.max_rows), np.int32), np.zeros(self.max_rows, np.float32)
        chains = np.zeros((self.max_rows, 4), np.int32)

        @functools.lru_cache(maxsize=2)
        def graph_for(top: int) -> tuple[_cpu.Graph, Hidden]:
            tokens, positions, slots = torch.from_numpy(indices)
            step = Step(tokens, positions, slots, torch.from_numpy(gains), top, torch.from_numpy(chains), state)
            return self._ops.record(lambda: forward(step))

        def replay(rows: Rows) -> Hidden:
            graph, hidden = graph_for(rows.attention_top)
            count = len(rows.tokens)
            indices[0, :count], indices[1, :count], indices[2, :count], gains[:count] = rows[:4]
            if rows.chains is not None:
                chains[:count] = rows.chains
            self._ops.native.replay(graph, count)
            return hidden

        return replay


def _untouched_zeros(size: int) -> np.ndarray:
    """Bytes that are committed as they are touched, in huge pages where the system has them."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _numpy(values: Tensor | None) -> np.ndarray | None:
    return None if values is None else values.numpy()


def _paging(step: Step) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What a kernel needs to find each row's pages."""
    return step.positions.numpy(), step.slots.numpy(), step.state.tables.numpy()


def _waves(step: Step, wanted: bool) -> tuple[np.ndarray | None, np.ndarray | None]:
    return (step.state.cos.numpy(), step.state.sin.numpy()) if wanted else (None, None)
