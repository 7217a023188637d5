"""The Triton back end. Matmuls go to cuBLAS, with inputs in the weights' dtype and outputs in float32."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
import triton.testing
from torch import Tensor

from thermo_engine.checkpoint import ModelConfig
from thermo_engine.errors import InputError, option
from thermo_engine.kernels.gpu import cuda, fused, sampling
from thermo_engine.kernels.gpu.attention import LayerAttention, Span
from thermo_engine.kernels.gpu.worklist import CHUNK, NARROW, TILE_FIELDS, list_tiles
from thermo_engine.kernels.interface import Backend, Hidden, Projection, QKNormWeights, Step
from thermo_engine.kernels.reference import ReferenceBackend
from thermo_engine.kernels.state import DeviceState, StagingBuffer, upload
from thermo_engine.kernels.step import Rows, SamplingBatch

MAX_PARTS = 32768  # Partial results of attention held at once: 1,024 rows of 16,384 keys.
_PARTS_PER_SCORES = 4  # For attention entropy, the scores of a chunk take the room of this many partial results.
MAX_HEAD_DIM = 128
GRAPH_SIZES = (2, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024)
_PADDING_POSITION = -1
_NO_ROWS = Rows(*np.zeros((3, 0), np.int32), np.zeros(0, np.float32))  # type: ignore[call-arg]

T = TypeVar("T")


@dataclass(frozen=True)
class GpuStep(Step):
    """A step with the tiles of its attention. Only very many long rows need more than one span."""

    spans: list[Span]


class TritonBackend(Backend[Projection, GpuStep]):
    """The GPU back end. It also runs on the CPU, under Triton's interpreter, with no graphs."""

    name = "triton"
    step_tokens = 2048
    max_traces = 1024
    busy_traces = 128
    overlaps = True
    bytes_per_second, flops_per_second = 2000e9, 300e12  # Between a 24 GB card's and an 80 GB one's.
    graph_sizes: tuple[int, ...] = ()  # A step is padded to the next of these numbers of rows.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        if device.type == "cpu" and dtype == torch.bfloat16:
            raise InputError(f"Triton's interpreter has no bfloat16 arithmetic; use {option('dtype', 'float32')}")
        if device.type == "cuda":
            self.graph_sizes = GRAPH_SIZES
        self._q_dtype = self.cache_dtype
        self._plain = ReferenceBackend(device, dtype)
        self._scratch: dict[int, Tensor] = {}
        self._min_rows: dict[torch.Size, int] = {}  # By a matrix's shape.
        if dtype == torch.float32:
            self.flops_per_second /= 10  # It has no tensor cores.

    def accept(self, config: ModelConfig) -> None:
        group = config.heads // config.kv_heads
        if config.head_dim > MAX_HEAD_DIM or group > NARROW:
            raise InputError(
                f"{option('backend', self.name)} takes heads of size up to {MAX_HEAD_DIM}, "
                f"up to {NARROW} for each KV head, and this model has {config.head_dim} and {group}; "
                f"use {option('backend', 'reference')} or {option('device', 'cpu')}"
            )

    def pack(self, *parts: Projection) -> Projection:
        matrix = self._plain.pack(*parts)
        # In float32 a row's bits depend on the batch whatever the padding, and more rows cost more time.
        if matrix[0].is_cuda and self.dtype != torch.float32:
            self._measure_padding(matrix[0])
        return matrix

    def _measure_padding(self, weight: Tensor) -> None:
        """Once for each shape. It waits for the device, so it cannot be left to a step."""
        if weight.shape in self._min_rows:
            return
        values = np.random.default_rng(0).standard_normal((cuda.PADDED_ROWS[-1], weight.shape[1]), np.float32)
        x = torch.from_numpy(values).to(self.device, self.dtype)
        duration = functools.partial(triton.testing.do_bench, warmup=1, rep=3, return_mode="median")
        with self.active():
            least = cuda.choose_min_rows(lambda rows: self._multiply(x[:rows], (weight, None)), duration)
        self._min_rows[weight.shape] = least

    def min_rows(self, matrix: Projection) -> int:
        """An input with fewer rows is padded to this many."""
        return self._min_rows.get(matrix[0].shape, cuda.PADDED_ROWS[0])

    def reserve(self, config: ModelConfig) -> None:
        self._scratch_for(config.heads, config.head_dim)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self.device.type != "cuda":
            yield
            return
        with torch.cuda.device(self.device), self._plain.active(), cuda.without_split_k():
            yield

    def copy_pages(self, cache: Tensor, copies: Sequence[tuple[int, int]]) -> None:
        # A page is never a source after it was a target in the same step, so all the reads may come first.
        for first in range(0, len(copies), 32):
            sources, targets = upload(np.array(copies[first : first + 32]).T, self.device)
            cache[:, targets] = cache[:, sources]

    def prepare(self, rows: Rows, state: DeviceState) -> GpuStep:
        count = len(rows.tokens)
        span_rows = _span_rows(count, rows.positions.max(), rows.attention_top)
        arrays = self._inputs(rows, state, count, span_rows)
        max_tiles = np.diff(arrays[-2]).tolist()
        return _step(StagingBuffer(arrays, self.device), state, span_rows, max_tiles, rows.attention_top)

    def compile(self, forward: Callable[[GpuStep], Hidden], state: DeviceState) -> Callable[[Rows], Hidden]:
        """The rows and tiles are a graph's only inputs, so no change of τ, length or pages needs another capture.

        A batch whose partial results outgrow the scratch is attended in several spans. The graphs for that, and those
        that measure attention entropy, are made at first need.
        """
        vars(self).pop("_graph_pool", None)  # So the graphs of an earlier call are freed with the function it returned.

        @functools.cache
        def graph_for(size: int, span_rows: int, attention_top: int) -> tuple[StagingBuffer, Callable[[], Hidden]]:
            *empty_rows, bounds, _ = self._inputs(_NO_ROWS, state, size, span_rows)  # It writes to no page.
            narrow, wide = _max_tiles(span_rows, state)
            room_for_tiles = np.zeros((len(bounds) * narrow, TILE_FIELDS), np.int32)
            inputs = StagingBuffer([*empty_rows, bounds, room_for_tiles], self.device)
            step = _step(inputs, state, span_rows, [[narrow, wide]] * len(bounds), attention_top)
            return inputs, self.capture(lambda: forward(step))

        def run(rows: Rows) -> Hidden:
            size = min((size for size in self.graph_sizes if size >= len(rows.tokens)), default=None)
            if size is None:
                return forward(self.prepare(rows, state))
            span_rows = _span_rows(size, rows.positions.max(), rows.attention_top)
            inputs, replay = graph_for(size, span_rows, rows.attention_top)
            inputs.refill(self._inputs(rows, state, size, span_rows))
            return replay()

        for size in sorted(self.graph_sizes, reverse=True):  # The smaller reuse the largest one's memory.
            graph_for(size, _span_rows(size, 0, 0), 0)
        return run

    def _inputs(self, rows: Rows, state: DeviceState, size: int, span_rows: int) -> list[np.ndarray]:
        """All that a step sends, padded to `size` rows, in the order that `_step` reads."""
        count, (indices, gains) = len(rows.tokens), (np.zeros((3, size), np.int32), np.zeros(size, np.float32))
        indices[0, :count], indices[1, :count], indices[2, :count], gains[:count] = rows[:4]
        indices[1, count:] = _PADDING_POSITION
        lists, bounds, end = [], [], 0
        for first in range(0, size, span_rows):
            span = slice(first, first + span_rows)
            narrow, wide = list_tiles(
                rows.positions[span], rows.slots[span], state.host.tables, state.group, self.page_size
            )
            lists += [narrow, wide]
            bounds.append((end, end + len(narrow), end := end + len(narrow) + len(wide)))
        return [*indices, gains, np.array(bounds, np.int32), np.concatenate(lists)]

    def capture(self, compute: Callable[[], T]) -> Callable[[], T]:
        """A function that repeats the device's part of `compute`."""
        return self._graph_pool.capture(compute)

    @functools.cached_property
    def _graph_pool(self) -> cuda.GraphPool:
        return cuda.GraphPool()

    def store_tokens(self, step: GpuStep) -> None:
        fused.store_tokens(step)

    def embed(self, tokens: Tensor, matrix: Projection) -> Tensor:
        return matrix[0].index_select(0, tokens).float()

    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, float32_out: bool = False
    ) -> Tensor:
        out = torch.empty_like(residual, dtype=torch.float32 if float32_out else self.dtype)
        fused.add_norm(residual, update, weight, eps, out)
        return out

    def linear(self, x: Tensor, matrix: Projection, out: Tensor | None = None) -> Tensor:
        x = x.to(self.dtype)
        if len(x) >= (least := self.min_rows(matrix)):
            return self._multiply(x, matrix, out)
        padded = x.new_empty(least, x.shape[1])
        padded[: len(x)] = x
        y = self._multiply(padded, matrix)[: len(x)]
        return y if out is None else out.copy_(y)

    def precise_linear(self, x: Tensor, matrix: Projection) -> Tensor:
        """A second product adds what rounding took from `x`. A float32 one would have other bits in another batch."""
        rounded = x.to(self.dtype)
        return self.linear(rounded, matrix).add_(self.linear(x - rounded, (matrix[0], None)))

    def _multiply(self, x: Tensor, matrix: Projection, out: Tensor | None = None) -> Tensor:
        weight, bias = matrix
        if self.dtype == torch.float32 or x.is_cpu:
            return self._plain.linear(x, matrix, out)
        y = torch.mm(x, weight.T, out_dtype=torch.float32, out=out)
        return y if bias is None else y.add_(bias)

    def swiglu(self, x: Tensor, matrix: Projection) -> Tensor:
        out = x.new_empty(len(x), len(matrix[0]) // 2, dtype=self.dtype)
        fused.swiglu(self.linear(x, matrix), out)
        return out

    def rotate_and_store(
        self, qkv: Tensor, norm: QKNormWeights | None, step: GpuStep, cache: Tensor, float32_q: bool = False
    ) -> Tensor:
        dtype = torch.float32 if float32_q else self._q_dtype
        q = qkv.new_empty(len(qkv), step.state.taus.shape[2], cache.shape[-1], dtype=dtype)
        fused.rotate_and_store(qkv, norm, step, cache, q)
        return q

    def attend(
        self,
        q: Tensor,
        tau: Tensor,
        step: GpuStep,
        cache: Tensor,
        entropy: Tensor | None = None,
        key_bias: Tensor | None = None,
    ) -> Tensor:
        layer = LayerAttention(q, tau, step, cache, key_bias, self._scratch_for(*q.shape[1:]))
        if entropy is not None:
            for span in step.spans:
                layer.measure_entropy(span, entropy)
        return self._attend(layer, step).flatten(1)

    def _attend(self, layer: LayerAttention, step: GpuStep) -> Tensor:
        out = torch.empty_like(layer.q, dtype=self.dtype)
        for span in step.spans:
            layer.attend(span, out)
        return out

    def _scratch_for(self, heads: int, head_dim: int) -> Tensor:
        floats = MAX_PARTS * heads * (max(head_dim, CHUNK // _PARTS_PER_SCORES) + 1)
        if floats not in self._scratch:
            self._scratch[floats] = torch.empty(floats, dtype=torch.float32, device=self.device)
        return self._scratch[floats]

    def sample(self, logits: Tensor, draws: SamplingBatch, state: DeviceState, out: Tensor) -> None:
        sampling.sample(logits, draws, state, out)


def _span_rows(size: int, last_position: int, attention_top: int) -> int:
    """How many of `size` rows fit one launch, if each had as many partial results as the longest."""
    parts = (int(last_position) // CHUNK + 1) * (_PARTS_PER_SCORES if attention_top else 1)
    while size > 1 and size * parts > MAX_PARTS:
        size = -(-size // 2)
    return size


def _max_tiles(rows: int, state: DeviceState) -> tuple[int, int]:
    """Bounds on all the tiles of a span, and on its wide ones. They spare a small batch thousands of idle programs."""
    parts = min(rows * triton.cdiv(len(state.cos), CHUNK), MAX_PARTS)
    narrow_rows = NARROW // state.group
    return parts, parts // (narrow_rows + 1) if rows > narrow_rows else 0


def _step(
    inputs: StagingBuffer, state: DeviceState, span_rows: int, max_tiles: list[list[int]], attention_top: int
) -> GpuStep:
    tokens, positions, slots, gains, bounds, tiles = inputs.tensors
    spans = [
        Span(slice(index * span_rows, (index + 1) * span_rows), (narrow, wide), tiles, bounds[index])
        for index, (narrow, wide) in enumerate(max_tiles)
    ]
    return GpuStep(tokens, positions, slots, gains, attention_top, state, spans)
