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
from thermo_engine.kernels.transfer import upload

MOST_PARTS = 32768  # Partial results of attention held at once: 256 rows of 65,536 keys.
MOST_TABLE = 1 << 20  # Page-table entries in a graph's inputs.
MOST_HEAD_DIM = 128
GRAPH_SIZES = (2, 8, 16, 32, 64, 128, 192, 256)  # Padding is cheap: at these sizes a matmul waits for its weights.

Place = Callable[[str, np.ndarray | Tensor, int], Tensor]  # From a name, values and the most there can be.


@dataclass(frozen=True)
class GpuStep(Step):
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: page × page size + place, or -1 for padding
    tables: Tensor  # [sequences × most pages]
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
        self._inputs: dict[str, Tensor] = {}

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
        return self._step(plan, config, len(plan.tokens), works, lambda _, values, __: upload(values, self.device))

    def prepare_in_place(self, plan: Plan, config: ModelConfig, rows: int) -> GpuStep | None:
        work, *more = list_work(plan, config.heads // config.kv_heads, self.page_size, MOST_PARTS)
        if more or plan.tables.size > MOST_TABLE:
            return None
        first_part = _padded(work.first_part, rows + 1, work.first_part[-1])
        return self._step(plan, config, rows, [replace(work, end=rows, first_part=first_part)], self._refill)

    def _step(self, plan: Plan, config: ModelConfig, rows: int, works: list[Work], place: Place) -> GpuStep:
        def by_row(name: str, values: np.ndarray, padding: int = 0) -> Tensor:
            return place(f"{name} of {rows}", _padded(values, rows, padding), 0)

        def tiles(work: Work) -> Tiles:
            narrow, wide = (place(name, getattr(work, name), MOST_PARTS * TILE_FIELDS) for name in ("narrow", "wide"))
            counts = place("counts", np.array([len(work.narrow), len(work.wide)], np.int32), 0)
            first_part = place(f"parts of {rows}", work.first_part, 0)
            return Tiles(slice(work.begin, work.end), narrow, wide, counts, first_part)

        pages = plan.tables[plan.sequences, plan.positions // self.page_size]
        cos, sin = rotation(plan.positions, config.rope)
        floats = MOST_PARTS * config.heads * (config.head_dim + 1)
        if floats not in self._scratch:
            self._scratch[floats] = torch.empty(floats, dtype=torch.float32, device=self.device)
        return GpuStep(
            tokens=by_row("tokens", plan.tokens),
            tau=place(f"tau of {rows}", _padded(plan.tau.swapaxes(0, 1), rows, 1).swapaxes(0, 1), 0),
            cos=by_row("cos", cos.numpy()),
            sin=by_row("sin", sin.numpy()),
            attention_top=plan.attention_top,
            positions=by_row("positions", plan.positions),
            slots=by_row("slots", pages * self.page_size + plan.positions % self.page_size, padding=-1),
            tables=place("tables", plan.tables.reshape(-1), MOST_TABLE),
            tiles=[tiles(work) for work in works],
            scratch=self._scratch[floats],
            for_entropy=self._plain.prepare(plan, config) if plan.attention_top else None,
        )

    def _refill(self, name: str, values: np.ndarray | Tensor, most: int) -> Tensor:
        """Writes to the start of a buffer that lives as long as the graphs do, and returns all of it."""
        if name not in self._inputs:
            shape = (-1, *values.shape[1:]) if most else values.shape
            size, dtype = most or int(np.prod(values.shape)), torch.as_tensor(values).dtype
            self._inputs[name] = torch.zeros(size, dtype=dtype, device=self.device).view(shape)
        if len(values):
            upload(values, self.device, into=self._inputs[name][: len(values)])
        return self._inputs[name]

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
        if len(x) == 1:  # cuBLAS has another kernel, with other bits, for a single row.
            y = self.linear(x.repeat(2, 1), matrix)[:1]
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
                q[rows], tau[rows], step.positions[rows], step.tables, cache, tiles, step.scratch, out[rows]
            )
        return out

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.sample(logits, draws)


def _padded(values: np.ndarray, rows: int, padding: int) -> np.ndarray:
    out = np.full((rows, *values.shape[1:]), padding, values.dtype)
    out[: len(values)] = values
    return out
