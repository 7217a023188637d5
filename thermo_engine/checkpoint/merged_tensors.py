"""Adds a LoRA adapter's updates to a model's tensors, as each is read."""

import re

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from thermo_engine.checkpoint.adapter import ADAPTER_WEIGHTS, Adapter
from thermo_engine.checkpoint.config import ModelConfig
from thermo_engine.checkpoint.fields import one_line
from thermo_engine.checkpoint.weights import EMBEDDING, HEAD, Tensors, tensor_shapes
from thermo_engine.errors import InputError

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))")


class MergedTensors:
    """The sums are float32, since rounding them to the base's 16 bits would lose much of a small update."""

    def __init__(self, base: Tensors, adapter: Adapter, config: ModelConfig) -> None:
        self.dtype = torch.float32
        self._base, self._adapter = base, adapter
        self._whole: dict[str, torch.Tensor] = {}  # Tensors that were trained in full, and replace the base's.
        self._factors: dict[str, dict[str, torch.Tensor]] = {}  # By weight, "A" [rank, in] and "B" [out, rank].
        try:
            stored = load_file(adapter.source.fetch(ADAPTER_WEIGHTS))
        except (SafetensorError, OSError) as error:
            raise adapter.source.damaged(ADAPTER_WEIGHTS, error) from error
        if not stored:
            raise adapter.source.damaged(ADAPTER_WEIGHTS, "no tensors")
        for key, tensor in stored.items():
            name = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if not (match := _FACTOR.fullmatch(name)):
                self._whole[name] = tensor
            elif match["linear"]:
                self._factors.setdefault(f"{match['module']}.weight", {})[match["linear"]] = tensor
            else:  # An embedding is stored as [in, out], so its factors are transposed and change places.
                side = "A" if match["embedding"] == "B" else "B"
                self._factors.setdefault(f"{match['module']}.weight", {})[side] = tensor.t()
        self._check(tensor_shapes(config))

    @property
    def tied(self) -> bool:
        """PEFT adapts the embedding and the head apart, even where the base ties them."""
        return self._base.tied and not {EMBEDDING, HEAD} & {*self._whole, *self._factors}

    def read(self, name: str) -> torch.Tensor:
        if name in self._whole:
            tensor = self._whole[name].to(self.dtype, copy=True)
        else:
            tensor = self._base.read(EMBEDDING if name == HEAD and self._base.tied else name).to(self.dtype)
        if factors := self._factors.get(name):
            scale = self._adapter.scale(name.removesuffix(".weight"), rank=len(factors["A"]))
            tensor.addmm_(factors["B"].to(self.dtype), factors["A"].to(self.dtype), alpha=scale)
        return tensor

    def _check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        found: list[tuple[str, tuple[int, ...]]] = [(name, tuple(each.shape)) for name, each in self._whole.items()]
        for name, factors in self._factors.items():
            a, b = factors.get("A"), factors.get("B")
            if a is None or b is None or a.ndim != 2 or b.ndim != 2 or not 0 < len(a) == b.shape[1]:
                raise self._adapter.source.damaged(ADAPTER_WEIGHTS, f"the factors of {name} are not a pair")
            found.append((name, (len(b), a.shape[1])))
        for name, shape in found:
            if shape != shapes.get(name):
                ours = f"shape {list(shapes[name])}" if name in shapes else "no such tensor"
                raise InputError(
                    f"{self._adapter.source.name}: the adapter has {one_line(name)} with shape {list(shape)}, where "
                    f"the model has {ours}; use the model that it was trained on."
                )
