"""The operations that a back end provides. `reference.py` states each in plain torch."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from thermo_engine.checkpoint import ModelConfig, Rope
from thermo_engine.kernels.plan import Draws, Plan

if TYPE_CHECKING:
    from thermo_engine.kernels._cpu import Cpu

Projection = tuple[Tensor, Tensor | None]  # A weight [outputs, inputs] and its bias, as a checkpoint stores them.


@dataclass(frozen=True)
class QKNorm:
    q: Tensor  # float32 [head_dim]
    k: Tensor
    eps: float
    before_rope: bool


@dataclass(frozen=True)
class Step:
    """A plan on the device. Each back end adds what its attention needs to know about the rows."""

    tokens: Tensor  # int32 [rows]
    tau: Tensor  # float32 [layers, rows, heads]
    cos: Tensor  # float32 [rows, head_dim / 2]
    sin: Tensor
    attention_top: int


MatrixT = TypeVar("MatrixT")
StepT = TypeVar("StepT", bound=Step)


class Backend(ABC, Generic[MatrixT, StepT]):
    """Weights are stored in `dtype`. The residual stream, τ and logits are float32.

    Beside 16-bit weights, keys and values are float16: in bfloat16, keys alone add a KL of 6e-5 on SmolLM2, against
    1e-6. Their products are always formed in float32, so only a single value above 65,504 could overflow.
    """

    name: str
    page_size = 16
    step_tokens = 512  # The most prefill tokens in one step.
    most_traces = 256  # The most traces that run at once.
    busy_traces = 24  # With fewer traces than this, arithmetic units idle while the weights are read.
    overlaps = False  # Whether the device computes while the host goes on.
    graph_sizes: tuple[int, ...] = ()  # The numbers of rows for which a step can be captured and replayed.
    captures_any_size = False  # Instead of those: capturing is so quick that it is done whenever the number changes.
    native: "Cpu | None" = None  # The C++ kernels, if it runs on them.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.cache_dtype = torch.float32 if dtype == torch.float32 else torch.float16

    # Loading

    def accept(self, config: ModelConfig) -> None:
        """Raises InputError if the back end cannot run a model of this shape."""

    def vector(self, values: Tensor) -> Tensor:
        """A norm's weight, ready for use."""
        return values.to(self.device, torch.float32, copy=True)

    @abstractmethod
    def pack(self, *parts: Projection) -> MatrixT:
        """One matrix whose outputs are those of the parts, side by side."""

    def pack_gated(self, gate: Projection, up: Projection) -> MatrixT:
        """A matrix for `swiglu`."""
        return self.pack(gate, up)

    def page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        """One page of one layer. What lies where in it is the back end's own business."""
        return 2, kv_heads, self.page_size, head_dim

    def new_cache(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> Tensor:
        """[layers, pages, ...]. No kernel may let a slot that was never written affect a result."""
        shape = layers, pages, *self.page_shape(kv_heads, head_dim)
        return torch.empty(shape, dtype=self.cache_dtype, device=self.device)

    # Once per step

    def active(self) -> contextlib.AbstractContextManager[object]:
        """The process-wide settings that the operations need, put back afterwards."""
        return contextlib.nullcontext()

    def copy_pages(self, cache: Tensor, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            cache[:, target] = cache[:, source]

    @abstractmethod
    def prepare(self, plan: Plan, config: ModelConfig) -> StepT: ...

    def prepare_in_place(self, plan: Plan, config: ModelConfig, rows: int) -> StepT | None:
        """For graphs: the plan padded to `rows`, always in the same buffers. None if it does not fit them."""
        raise NotImplementedError

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """For graphs: a function that repeats the device's part of `compute`."""
        raise NotImplementedError

    @abstractmethod
    def embed(self, tokens: Tensor, matrix: MatrixT) -> Tensor:
        """The matrix's rows for these tokens: float32 [rows, hidden]."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """float32 [draws, 3]: the token, its log-probability and the entropy, the last two only if `draws.measure`.

        Both are the model's own, before penalty, temperature and truncation. Logits that are not all finite give -1.
        """

    # Once or more per layer. `cache` is that layer's part.

    @abstractmethod
    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Adds `update` to `residual` [rows, hidden] in place, and returns the RMSNorm of the sum."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: MatrixT, out: Tensor | None = None) -> Tensor:
        """float32 [rows, outputs]."""

    @abstractmethod
    def swiglu(self, x: Tensor, matrix: MatrixT) -> Tensor:
        """silu(gate(x)) × up(x)."""

    @abstractmethod
    def rotate_and_store(self, qkv: Tensor, norm: QKNorm | None, step: StepT, cache: Tensor) -> Tensor:
        """Applies QK-norm and RoPE, writes keys and values to their pages, and returns q [rows, heads, head_dim]."""

    @abstractmethod
    def attend(self, q: Tensor, tau: Tensor, step: StepT, cache: Tensor, entropy: Tensor | None = None) -> Tensor:
        """softmax(q·k / (τ·√d)) v over each row's own past: [rows, heads × head_dim].

        `tau` is float32 [rows, heads]. `entropy`, of the same shape, is filled if given, by `step.attention_top`.
        """


def rotation(positions: np.ndarray, rope: Rope) -> tuple[Tensor, Tensor]:
    """RoPE's cos and sin, float32 [rows, head_dim / 2]. Angles are rounded to float32, as they were in training."""
    distinct, rows = np.unique(positions, return_inverse=True)  # The traces of a sweep are mostly in step.
    angles = np.outer(distinct.astype(np.float32), np.array(rope.inverse_frequencies, np.float32)).astype(np.float64)
    cos, sin = ((wave(angles) * rope.attention_factor).astype(np.float32)[rows] for wave in (np.cos, np.sin))
    return torch.from_numpy(cos), torch.from_numpy(sin)
