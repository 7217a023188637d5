"""A model's tensors by role. Nothing is kept: each call reads afresh, so the caller decides what stays in memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from thermo_engine.checkpoint.config import ModelConfig
from thermo_engine.errors import InputError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FINAL_NORM = "model.norm.weight"


class Linear(NamedTuple):
    """The weight of one linear layer, and its bias if it has one."""

    weight: Tensor  # [out, in]
    bias: Tensor | None  # [out]


@dataclass(frozen=True)
class LayerWeights:
    """The tensors of one decoder layer, by their role."""

    attention_norm: Tensor  # [hidden]
    mlp_norm: Tensor  # [hidden]
    q_norm: Tensor | None  # [head_dim]
    k_norm: Tensor | None  # [head_dim]
    q: Linear
    k: Linear
    v: Linear
    o: Linear
    gate: Linear
    up: Linear
    down: Linear


class Tensors(Protocol):
    """Reads a model's tensors by name. It has all of `tensor_shapes`, but may lack the head when `tied`."""

    dtype: torch.dtype

    @property
    def tied(self) -> bool: ...

    def read(self, name: str) -> Tensor: ...


class _UpdatedTensors:
    """A model's tensors, with some replaced by others that are held in memory."""

    def __init__(self, base: Tensors, new: dict[str, Tensor]) -> None:
        self.dtype = base.dtype
        self._base: Tensors = base._base if isinstance(base, _UpdatedTensors) else base
        self._new: dict[str, Tensor] = base._new | new if isinstance(base, _UpdatedTensors) else new

    @property
    def tied(self) -> bool:
        return self._base.tied and HEAD not in self._new

    def read(self, name: str) -> Tensor:
        return self._new[name].clone() if name in self._new else self._base.read(name)


class Weights:
    """Reads a model's tensors by role. Each is a new, contiguous CPU tensor in the dtype that it was stored in."""

    def __init__(self, config: ModelConfig, tensors: Tensors) -> None:
        self.dtype = tensors.dtype
        self._config = config
        self._tensors = tensors

    def embedding(self) -> Tensor:
        """[vocab, hidden]"""
        return self._tensors.read(EMBEDDING)

    def head(self) -> Tensor | None:
        """[vocab, hidden], or None when the embedding is also the head."""
        return None if self._tensors.tied else self._tensors.read(HEAD)

    def final_norm(self) -> Tensor:
        """[hidden]"""
        return self._tensors.read(FINAL_NORM)

    def layer(self, index: int) -> LayerWeights:
        config, read = self._config, self._tensors.read
        if not 0 <= index < config.layers:
            raise IndexError(f"layer {index} of {config.layers}")
        norms = {role: read(f"{module}.weight") for role, (module, _) in _norms(config, index).items()}
        linears = {
            role: Linear(read(f"{module}.weight"), read(f"{module}.bias") if role in config.biases else None)
            for role, (module, _) in _linears(config, index).items()
        }
        return LayerWeights(norms["attention"], norms["mlp"], norms.get("q"), norms.get("k"), **linears)

    def updated(self, named: Mapping[str, Tensor]) -> Weights:
        """Weights with a checked copy of these tensors in place of the stored ones."""
        shapes, new = tensor_shapes(self._config), {}
        for name, tensor in named.items():
            if name not in shapes:
                raise InputError(
                    f"the model has no tensor {name!r:.120}; use transformers' names, such as {[*shapes][-1]!r}, "
                    "and merge any adapter first"
                )
            if not hasattr(tensor, "detach") or not tensor.is_floating_point():
                kind = getattr(tensor, "dtype", type(tensor).__name__)
                raise InputError(f"{name} must be a torch tensor of floating-point numbers, not {kind}")
            if tensor.shape != shapes[name]:
                raise InputError(f"{name} has the shape {list(tensor.shape)}, and must have {list(shapes[name])}")
            new[name] = tensor.detach().to("cpu", copy=True).contiguous()
            if not new[name].isfinite().all():
                raise InputError(f"{name} holds values that are not finite")
        # In transformers a tied head and embedding are one tensor under two names. Only unequal ones are untied.
        if self._tensors.tied and HEAD in new and new.setdefault(EMBEDDING, new[HEAD]).equal(new[HEAD]):
            del new[HEAD]
        return Weights(self._config, _UpdatedTensors(self._tensors, new))


def tensor_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The name and shape of every tensor that the model reads."""
    table = (config.vocab, config.hidden)
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: table, HEAD: table, FINAL_NORM: (config.hidden,)}
    for index in range(config.layers):
        for module, width in _norms(config, index).values():
            shapes[f"{module}.weight"] = (width,)
        for role, (module, shape) in _linears(config, index).items():
            shapes[f"{module}.weight"] = shape
            if role in config.biases:
                shapes[f"{module}.bias"] = shape[:1]
    return shapes


def _norms(config: ModelConfig, index: int) -> dict[str, tuple[str, int]]:
    layer = f"model.layers.{index}"
    norms = {
        "attention": (f"{layer}.input_layernorm", config.hidden),
        "mlp": (f"{layer}.post_attention_layernorm", config.hidden),
    }
    if config.qk_norm != "none":
        for role, name in zip("qk", config.qk_norm_tensors, strict=True):
            norms[role] = (f"{layer}.self_attn.{name}", config.head_dim)
    return norms


def _linears(config: ModelConfig, index: int) -> dict[str, tuple[str, tuple[int, int]]]:
    hidden, mlp = config.hidden, config.mlp
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    blocks = {
        "self_attn": {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)},
        "mlp": {"gate": (mlp, hidden), "up": (mlp, hidden), "down": (hidden, mlp)},
    }
    return {
        role: (f"model.layers.{index}.{block}.{role}_proj", shape)
        for block, shapes in blocks.items()
        for role, shape in shapes.items()
    }
