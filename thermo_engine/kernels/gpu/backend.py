"""The Triton back end. Matmuls go to cuBLAS, with inputs in the weights' dtype and outputs in float32."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from thermo_engine.checkpoint import ModelConfig
from thermo_engine.errors import InputError
from thermo_engine.kernels.gpu import attention, cuda, fused, sampling
from thermo_engine.kernels.gpu.attention import Tiles
from thermo_engine.kernels.gpu.worklist import NARROW, TILE_FIELDS, Work, list_work
from thermo_engine.kernels.interface import Backend, Projection, QKNorm, Step, rotation
from thermo_engine.kernels.plan import Draws, Plan
from thermo_engine.kernels.reference import ReferenceBackend, ReferenceStep
from thermo_engine.kernels.transfer import Parcel, upload

MOST_PARTS = 32768  # Partial results of attention held at once: 256 rows of 65,536 keys.
MOST_TABLE = 1 << 20  # Page-table entries in a graph's inputs.
MOST_HEAD_DIM = 128
GRAPH_SIZES = (2, 8, 16, 32, 64, 128, 192, 256)  # Padding is cheap: at these sizes a matmul waits for its weights.


@dataclass(frozen=True)
class GpuStep(Step):
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: page × page size + place, or -1 for padding
    lists: Tensor  # The page tables, and then the tiles.
    tiles: list[Tiles]
    scratch: Tensor
    for_entropy: ReferenceStep | None


class TritonBackend(Backend[Projection, GpuStep]):
    name = "triton"
    step_tokens = 2048
    busy_traces = 128
    overlaps = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        if device.type == "cpu" and dtype == torch.bfloat16:
            raise InputError("Triton's interpreter has no bfloat16 arithmetic; use --dtype float32")
        if device.type == "cuda":
            self.graph_sizes = GRAPH_SIZES
        self._q_dtype = self.cache_dtype
        self._plain = ReferenceBackend(device, dtype)
        self._scratch: dict[int, Tensor] = {}
        self._graph_inputs: dict[tuple[int, ModelConfig], tuple[Parcel, GpuStep]] = {}

    def accept(self, config: ModelConfig) -> None:
        group = config.heads // config.kv_heads
        if config.head_dim > MOST_HEAD_DIM or group > NARROW:
            raise InputError(
                f"--backend {self.name} takes heads of size up to {MOST_HEAD_DIM}, up to {NARROW} for each KV head, "
                f"and this model has {config.head_dim} and {group}; use --backend reference or --device cpu"
            )

    def pack(self, *parts: Projection) -> Projection:
        return self._plain.pack(*parts)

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

    def prepare(self, plan: Plan, config: ModelConfig) -> GpuStep:
        works = list_work(plan, config.heads // config.kv_heads, self.page_size, MOST_PARTS)
        return self._step(plan, config, works)

    def prepare_in_place(self, plan: Plan, config: ModelConfig, rows: int) -> GpuStep | None:
        work, *more = list_work(plan, config.heads // config.kv_heads, self.page_size, MOST_PARTS)
        if more or plan.tables.size > MOST_TABLE:
            return None
        work = replace(work, end=rows, first_part=_padded(work.first_part, rows + 1, work.first_part[-1]))
        arrays = self._arrays(plan, config, rows, [work])
        if (rows, config) not in self._graph_inputs:
            parcel = Parcel([*arrays[:-1], np.zeros(MOST_TABLE + MOST_PARTS * TILE_FIELDS, np.int32)], self.device)
            self._graph_inputs[rows, config] = parcel, self._view(parcel, config, [(0, rows, MOST_PARTS, MOST_PARTS)])
        parcel, step = self._graph_inputs[rows, config]
        parcel.refill(arrays)
        return step

    def _step(self, plan: Plan, config: ModelConfig, works: list[Work]) -> GpuStep:
        parcel = Parcel(self._arrays(plan, config, len(plan.tokens), works), self.device)
        step = self._view(parcel, config, [(work.begin, work.end, len(work.narrow), len(work.wide)) for work in works])
        if plan.attention_top:
            return replace(step, attention_top=plan.attention_top, for_entropy=self._plain.prepare(plan, config))
        return step

    def _arrays(self, plan: Plan, config: ModelConfig, rows: int, works: list[Work]) -> list[np.ndarray]:
        """All that a step reads, padded to `rows`, in the order of `_view`."""
        page, place = np.divmod(plan.positions, self.page_size)
        slots = plan.tables[plan.sequences, page] * self.page_size + place
        tau = np.ones((len(plan.tau), rows, config.heads), np.float32)
        tau[:, : len(plan.tokens)] = plan.tau
        cos, sin = rotation(plan.positions, config.rope)
        arrays = [_padded(values, rows, 0) for values in (plan.tokens, cos.numpy(), sin.numpy(), plan.positions)]
        arrays += [tau, _padded(slots, rows, -1)]
        lists, end = [plan.tables], plan.tables.size
        for work in works:
            bounds = np.array([end, end + work.narrow.size, end + work.narrow.size + work.wide.size], np.int32)
            arrays += [bounds, work.first_part]
            lists += [work.narrow, work.wide]
            end = bounds[-1]
        return [*arrays, np.concatenate(lists, axis=None)]

    def _view(self, parcel: Parcel, config: ModelConfig, spans: list[tuple[int, int, int, int]]) -> GpuStep:
        """A span is a `Work`'s first row, the end of its rows, and the most narrow and wide tiles that it has."""
        tokens, cos, sin, positions, tau, slots, *of_works, lists = parcel.tensors
        tiles = [
            Tiles(slice(begin, end), (narrow, wide), bounds, first_part)
            for (begin, end, narrow, wide), bounds, first_part in zip(spans, of_works[::2], of_works[1::2], strict=True)
        ]
        floats = MOST_PARTS * config.heads * (config.head_dim + 1)
        if floats not in self._scratch:
            self._scratch[floats] = torch.empty(floats, dtype=torch.float32, device=self.device)
        return GpuStep(tokens, tau, cos, sin, 0, positions, slots, lists, tiles, self._scratch[floats], None)

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._graph_pool.capture(compute)

    @cached_property
    def _graph_pool(self) -> cuda.GraphPool:
        return cuda.GraphPool()

    def embed(self, tokens: Tensor, matrix: Projection) -> Tensor:
        return matrix[0].index_select(0, tokens).float()

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(residual, dtype=self.dtype)
        fused.add_norm(residual, update, weight, eps, out)
        return out

    def linear(self, x: Tensor, matrix: Projection, out: Tensor | None = None) -> Tensor:
        (weight, bias), x = matrix, x.to(self.dtype)
        if not len(x):
            return x.new_empty(0, len(weight), dtype=torch.float32)
        if len(x) < (least := _least_rows(*weight.shape)):
            padded = x.new_empty(least, x.shape[1])
            padded[: len(x)] = x
            y = self.linear(padded, matrix)[: len(x)]
            return y if out is None else out.copy_(y)
        if self.dtype == torch.float32 or x.is_cpu:
            return self._plain.linear(x, matrix, out)
        y = torch.mm(x, weight.T, out_dtype=torch.float32, out=out)
        return y if bias is None else y.add_(bias)

    def swiglu(self, x: Tensor, matrix: Projection) -> Tensor:
        out = x.new_empty(len(x), len(matrix[0]) // 2, dtype=self.dtype)
        fused.swiglu(self.linear(x, matrix), out)
        return out

    def rotate_and_store(self, qkv: Tensor, norm: QKNorm | None, step: GpuStep, cache: Tensor) -> Tensor:
        q = qkv.new_empty(len(qkv), step.tau.shape[2], cache.shape[-1], dtype=self._q_dtype)
        fused.rotate_and_store(qkv, norm, step, step.slots, cache, q)
        return q

    def attend(self, q: Tensor, tau: Tensor, step: GpuStep, cache: Tensor, entropy: Tensor | None = None) -> Tensor:
        if entropy is not None:  # A fused kernel never holds the weights, so they are formed again, slowly.
            assert step.for_entropy
            self._plain.attend(q.float(), tau, step.for_entropy, cache, entropy)
        return self._attend(q, tau, step, cache).flatten(1)

    def _attend(self, q: Tensor, tau: Tensor, step: GpuStep, cache: Tensor) -> Tensor:
        out = torch.empty_like(q, dtype=self.dtype)
        for tiles in step.tiles:
            rows = tiles.rows
            attention.attend(
                q[rows], tau[rows], step.positions[rows], step.lists, cache, tiles, step.scratch, out[rows]
            )
        return out

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.sample(logits, draws)


def _least_rows(outputs: int, inputs: int) -> int:
    """cuBLAS has another kernel, with other bits, for a single row.

    For a deep matrix and few rows it would split K. Forbidden that, it falls back on a kernel that is 10 times slower.
    """
    return 128 if inputs > max(outputs, 2048) else 2


def _padded(values: np.ndarray, rows: int, padding: int) -> np.ndarray:
    out = np.full((rows, *values.shape[1:]), padding, values.dtype)
    out[: len(values)] = values
    return out
