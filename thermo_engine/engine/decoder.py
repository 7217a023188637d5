"""The transformer, for every family and back end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from thermo_engine.checkpoint import LayerWeights, ModelConfig, Weights
from thermo_engine.errors import ThermoError
from thermo_engine.kernels.interface import Backend, Hidden, MatrixT, QKNormWeights, StepT
from thermo_engine.kernels.machine import can_hold, usable_memory

_ORDINARY_CHANNEL = 4.0  # The size of a channel of a key or query. A smaller bias hardly makes its rounding worse.
# Rounding a key to float16 moves a score by about 2⁻¹² of the norm of q × bias / √d. With that norm at 2,000 in one
# layer of SmolLM2, the KL is 2.7e-3. It falls with the square, so a layer at this limit adds about 1e-6.
_MAX_HARMLESS_BIAS = 32.0


@dataclass(frozen=True)
class Layer(Generic[MatrixT]):
    """One block's weights, in the back end's own form."""

    attention_norm: Tensor
    qkv: MatrixT
    qk_norm: QKNormWeights | None
    key_bias: Tensor | None  # The part that is too large for the cache, and is left out of `qkv`.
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
            qk_norm = QKNormWeights(q, k, config.norm_eps, before_rope=config.qk_norm == "before_rope")
        (k_weight, k_bias), key_bias = stored.k, None
        # A norm after the bias would keep the keys small, and the bias could not be taken out through it.
        if k_bias is not None and qk_norm is None and backend.cache_dtype != torch.float32:
            key_bias = large_key_bias(k_bias, stored.q.bias, config.head_dim)
            if key_bias is not None:
                k_bias = k_bias - key_bias.flatten()
                backend.enable_precise_linear()
        return Layer(
            attention_norm=backend.vector(stored.attention_norm),
            qkv=backend.pack(stored.q, (k_weight, k_bias), stored.v),
            qk_norm=qk_norm,
            key_bias=None if key_bias is None else backend.vector(key_bias),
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
            precise = layer.key_bias is not None  # Such a bias multiplies every error in q by hundreds.
            x = ops.add_norm(residual, update, layer.attention_norm, eps, precise)
            qkv = ops.precise_linear(x, layer.qkv) if precise else ops.linear(x, layer.qkv)
            q = ops.rotate_and_store(qkv, layer.qk_norm, step, cache, precise)
            attended = ops.attend(q, tau, step, cache, None if entropy is None else entropy[index], layer.key_bias)
            x = ops.add_norm(residual, ops.linear(attended, layer.output), layer.mlp_norm, eps)
            update = ops.linear(ops.swiglu(x, layer.gate_up), layer.down)
        return ops.add_norm(residual, update, self.final_norm, eps), entropy

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        return self.backend.linear(hidden, self.head, out)


def large_key_bias(k_bias: Tensor, q_bias: Tensor | None, head_dim: int) -> Tensor | None:
    """The RoPE pairs of a layer's key bias that must stay out of a 16-bit cache: float32 [KV heads, head_dim], if any.

    Qwen2's reach the hundreds, where float16 rounds away most of what tells one key from another. RoPE is linear, so a
    key is the rotated projection plus the rotated bias. The cache holds the first. The second depends only on the
    position, so attention adds its part of each score with float32's precision, and no more cache is needed.
    """
    keys = k_bias.float().view(-1, 1, 2, head_dim // 2)  # By KV head, query head, channel of the pair, and pair.
    queries = torch.zeros_like(keys) if q_bias is None else q_bias.float().view(len(keys), -1, 2, head_dim // 2)
    large = keys * (keys.abs().amax(2, keepdim=True) > _ORDINARY_CHANNEL)
    products = large.norm(dim=2) * (queries.abs().amax(2) + _ORDINARY_CHANNEL)
    if products.norm(dim=-1).max() / head_dim**0.5 <= _MAX_HARMLESS_BIAS:
        return None
    return large.view(-1, head_dim)
