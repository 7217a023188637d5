"""Makes up bfloat16 tensors of a model's shape, for measuring speed and memory with no download."""

import math
import zlib

import numpy as np
import torch

from thermo_engine.checkpoint.config import ModelConfig
from thermo_engine.checkpoint.weights import EMBEDDING, HEAD, tensor_shapes

# Attention scores and logits both get a standard deviation near this: far from uniform, and far from one-hot.
_SPREAD = 2.0
# The root mean square of a number drawn evenly from the bfloat16 values in [1, 4).
_RMS_OF_TWO_OCTAVES = 2.41


class RandomTensors:
    """A tensor's values depend only on its name and shape."""

    def __init__(self, config: ModelConfig) -> None:
        self.dtype = torch.bfloat16
        self.tied = config.tied
        self._shapes = tensor_shapes(config)
        self._score_modules = {"q_proj", "k_proj", *config.qk_norm_tensors}

    def read(self, name: str) -> torch.Tensor:
        shape = self._shapes[name]
        *_, module, kind = name.split(".")
        gain = math.sqrt(_SPREAD) if module in self._score_modules else _SPREAD if name in (EMBEDDING, HEAD) else 1.0
        if len(shape) == 1 and kind == "weight":
            bits = np.full(shape, _bfloat16_bits(gain), dtype=np.uint16)
        else:
            rms = 0.1 if kind == "bias" else gain / math.sqrt(shape[1])
            size = math.prod(shape)
            # Random bits become the sign and two octaves of magnitude: ten times faster than drawing normals.
            bits = np.random.SFC64(zlib.crc32(name.encode())).random_raw(-(-size // 4)).view(np.uint16)[:size]
            bits &= 0x80FF
            bits += _bfloat16_bits(rms / _RMS_OF_TWO_OCTAVES)
        return torch.from_numpy(bits.reshape(shape)).view(torch.bfloat16)


def _bfloat16_bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32)) >> 16
