"""The transformer, for every family and back end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from thermo_engine.checkpoint import LayerWeights, ModelConfig, Weights
from thermo_engine.errors import ThermoError
from thermo_engine.kernels.interface import Backend, Hidden, MatrixT, QKNorm, StepT
from thermo_engine.kernels.machine import can_hold, usable_memory


@dataclass(frozen=True)
class Layer(Generic[MatrixT]):
    """One block's weights, in the back end's own form."""

    attention_norm: Tensor
    qkv: MatrixT
    qk_norm: QKNorm | None
    output: MatrixT
    mlp_norm: Tensor
    gate_up: MatrixT
    down: MatrixT


class Decoder(Generic[MatrixT, StepT]):
    """A model's weights on a back end, and the forward pass over them."""

    def __init__(self, config: ModelConfig, weights: Weights, backend: Backend[MatrixT, StepT]) -> None:
        self.config = config
        self.backend = backend
        size = (config.layer_weights + config.vocab * config.hidden) * backend.dtype.itemsize
        if backend.device.type == "cpu" and not can_hold(size):  # Or the system would kill the process, minutes later.
            raise ThermoError(
                f"the weights need {size / 2**30:,.1f} GiB, and {usable_memory() / 2**30:,.1f} GiB of memory is free; "
                "use a smaller model, or stop other programs"
            )
        self.layers: list[Layer[MatrixT]] = []
        self.load(weights, range(config.layers))

    def load(self, weights: Weights, layers: Iterable[int]) -> None:
        """Takes these layers, and what lies outside any layer. The largest tensors go first, while there is room."""
        backend = self.backend
        self.embedding = backend.pack((weights.embedding(), None))
        head = weights.head()
        self.head = self.embedding if head is None else backend.pack((head, None))
        del head
        self.final_norm = backend.vector(weights.final_norm())
        for index in layers:
            self.layers[index : index + 1] = [self._load(weights.layer(index))]

    def _load(self, stored: LayerWeights) -> Layer[MatrixT]:
        backend, config, qk_norm = self.backend, self.config, None
        if stored.q_norm is not None and stored.k_norm is not None:
            q, k = backend.vector(stored.q_norm), backend.vector(stored.k_norm)
            qk_norm = QKNorm(q, k, config.norm_eps, before_rope=config.qk_norm == "before_rope")
        return Layer(
            attention_norm=backend.vector(stored.attention_norm),
            qkv=backend.pack(stored.q, stored.k, stored.v),
            qk_norm=qk_norm,
            output=backend.pack(stored.o),
            mlp_norm=backend.vector(stored.mlp_norm),
            gate_up=backend.pack_gated(stored.gate, stored.up),
            down=backend.pack(stored.down),
        )

    def forward(self, step: StepT, caches: Sequence[Tensor]) -> Hidden:
        """Computes the step's rows, and writes their tokens, keys and values to the cache."""
        ops, config, eps, entropy = self.backend, self.config, self.config.norm_eps, None
        if step.attention_top:
            entropy = torch.empty(config.layers, len(step.tokens), config.heads, dtype=torch.float32, device=ops.device)
        ops.store_tokens(step)
        residual, update = ops.embed(step.tokens, self.embedding), None
        for index, (layer, cache, tau) in enumerate(zip(self.layers, caches, step.state.taus, strict=True)):
            x = ops.add_norm(residual, update, layer.attention_norm, eps)
            q = ops.rotate_and_store(ops.linear(x, layer.qkv), layer.qk_norm, step, cache)
            attended = ops.attend(q, tau, step, cache, None if entropy is None else entropy[index])
            x = ops.add_norm(residual, ops.linear(attended, layer.output), layer.mlp_norm, eps)
            update = ops.linear(ops.swiglu(x, layer.gate_up), layer.down)
        return ops.add_norm(residual, update, self.final_norm, eps), entropy

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        return self.backend.linear(hidden, self.head, out)
