"""The operations that a back end provides. `reference.py` states each in plain torch."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

import torch
from torch import Tensor

from thermo_engine.checkpoint import ModelConfig
from thermo_engine.kernels.state import DeviceState
from thermo_engine.kernels.step import Rows, SamplingBatch, SlotArrays

if TYPE_CHECKING:
    from thermo_engine.kernels._cpu import Cpu

Projection = tuple[Tensor, Tensor | None]  # A weight [outputs, inputs] and its bias, as a checkpoint stores them.


@dataclass(frozen=True)
class QKNormWeights:
    """The RMSNorm that some families apply to each head's query and key."""

    q: Tensor  # float32 [head_dim]
    k: Tensor
    eps: float
    before_rope: bool


@dataclass(frozen=True)
class Step:
    """`Rows` on the device, and the tables that they index. A back end may add what its attention needs."""

    tokens: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows]
    slots: Tensor  # int32 [rows]
    gains: Tensor  # float32 [rows]
    attention_top: int
    state: DeviceState


# The last hidden states [rows, hidden], and the attention entropy [layers, rows, heads] if it was asked for.
Hidden = tuple[Tensor, Tensor | None]
MatrixT = TypeVar("MatrixT")
StepT = TypeVar("StepT", bound=Step)


class Backend(ABC, Generic[MatrixT, StepT]):
    """The operations of the model on one device.

    Weights are stored in `dtype`. The residual stream, τ and logits are float32. Beside 16-bit weights, keys and values
    are float16: in bfloat16, keys alone add a KL of 6e-5 on SmolLM2, against 1e-6. Their products are always formed in
    float32, so only a single value above 65,504 could overflow.
    """

    name: str
    page_size = 16
    step_tokens = 512  # The most prefill tokens in one step.
    max_traces = 256  # The number of slots.
    busy_traces = 24  # With fewer traces than this, arithmetic units idle while the weights are read.
    overlaps = False  # Whether the device computes while the host goes on.
    # Typical rates for this kind of device. They steer admission and drafting, and never change a token.
    bytes_per_second, flops_per_second = 25e9, 130e9
    attention_flops_per_second: float | None = None  # If it is not that of the matmuls.
    native: "Cpu | None" = None  # The C++ kernels, if it runs on them.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.cache_dtype = torch.float32 if dtype == torch.float32 else torch.float16

    @property
    def max_rows(self) -> int:
        """The most rows in one step.

        Decoding traces and their drafts together never have more rows than there are slots.
        """
        return self.step_tokens + self.max_traces

    # Loading

    def accept(self, config: ModelConfig) -> None:
        """Raises InputError if the back end cannot run a model of this shape."""

    def reserve(self, config: ModelConfig) -> None:
        """Takes the working memory that grows with the model, before the cache is given what is left."""

    def vector(self, values: Tensor) -> Tensor:
        """A norm's weight or a bias, ready for use."""
        return values.to(self.device, torch.float32, copy=True)

    @abstractmethod
    def pack(self, *parts: Projection) -> MatrixT:
        """One matrix whose outputs are those of the parts, side by side."""

    def pack_gated(self, gate: Projection, up: Projection) -> MatrixT:
        """A matrix for `swiglu`."""
        return self.pack(gate, up)

    def enable_precise_linear(self) -> None:
        """Comes before `compile`, for a model that uses `precise_linear`. It may make `linear` as precise too."""

    def page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        """One page of one layer. What lies where in it is the back end's own business."""
        return 2, kv_heads, self.page_size, head_dim

    def new_cache(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> Tensor:
        """[layers, pages, ...]. No kernel may let a slot that was never written affect a result."""
        shape = layers, pages, *self.page_shape(kv_heads, head_dim)
        return torch.empty(shape, dtype=self.cache_dtype, device=self.device)

    def new_state(self, host: SlotArrays, config: ModelConfig, pages: int) -> DeviceState:
        mirrored = self.overlaps or self.device.type != "cpu"
        return DeviceState(host, config, pages, self.page_size, self.max_rows, self.device, mirrored)

    def compile(self, forward: Callable[[StepT], Hidden], state: DeviceState) -> Callable[[Rows], Hidden]:
        """A function that runs `forward` over a step's rows. A tuned back end replays it from a graph.

        The results may have padding after the rows, and are valid until the next call.
        """
        return lambda rows: forward(self.prepare(rows, state))

    # Once per step

    def active(self) -> contextlib.AbstractContextManager[object]:
        """The process-wide settings that the operations need, put back afterwards."""
        return contextlib.nullcontext()

    def copy_pages(self, cache: Tensor, copies: Sequence[tuple[int, int]]) -> None:
        """Copies (from, to) in order, along the second dimension."""
        for source, target in copies:
            cache[:, target] = cache[:, source]

    @abstractmethod
    def prepare(self, rows: Rows, state: DeviceState) -> StepT:
        """The rows in new buffers on the device."""

    @abstractmethod
    def store_tokens(self, step: StepT) -> None:
        """Fills in the tokens that stand for the previous step's draws, and writes all to `state.cached_tokens`.

        Such a row loses its gain unless the draw's entropy is above its slot's gate. A failed draw becomes token 0, and
        the host throws that row's results away.
        """

    @abstractmethod
    def embed(self, tokens: Tensor, matrix: MatrixT) -> Tensor:
        """The matrix's rows for these tokens: float32 [rows, hidden]."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: SamplingBatch, state: DeviceState, out: Tensor) -> None:
        """Fills `out` [draws, 3] with the token, and if `draws.measure` with its log-probability and the entropy.

        Both are the model's own, before penalty, temperature and truncation.
        """

    # Once or more per layer. `cache` is that layer's part.

    @abstractmethod
    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, float32_out: bool = False
    ) -> Tensor:
        """Adds `update` to `residual` [rows, hidden] in place, and returns the RMSNorm of the sum.

        A back end may round that to `dtype`, unless `float32_out`.
        """

    @abstractmethod
    def linear(self, x: Tensor, matrix: MatrixT, out: Tensor | None = None) -> Tensor:
        """float32 [rows, outputs]. A back end may round `x` to `dtype`."""

    @abstractmethod
    def precise_linear(self, x: Tensor, matrix: MatrixT) -> Tensor:
        """The same, with at least 16 significant bits of a float32 `x`."""

    @abstractmethod
    def swiglu(self, x: Tensor, matrix: MatrixT) -> Tensor:
        """silu(gate(x)) × up(x)."""

    @abstractmethod
    def rotate_and_store(
        self, qkv: Tensor, norm: QKNormWeights | None, step: StepT, cache: Tensor, float32_q: bool = False
    ) -> Tensor:
        """Applies QK-norm and RoPE, writes keys and values to their pages, and returns q [rows, heads, head_dim].

        A back end may round q to the cache's dtype, unless `float32_q`.
        """

    @abstractmethod
    def attend(
        self,
        q: Tensor,
        tau: Tensor,
        step: StepT,
        cache: Tensor,
        entropy: Tensor | None = None,
        key_bias: Tensor | None = None,
    ) -> Tensor:
        """softmax(q·k / (τ·√d)) v over each row's own past: [rows, heads × head_dim].

        `tau` is this layer's float32 [slots, heads]. `entropy` [rows, heads] is filled if given.
        `key_bias`, float32 [KV heads, head_dim], is what the cached keys lack, before RoPE. It needs a float32 q.
        """
