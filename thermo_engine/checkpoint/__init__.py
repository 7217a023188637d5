"""Checkpoint files in, plain values out. torch is imported only when weights are first used."""

from thermo_engine.checkpoint.config import ModelConfig, Rope
from thermo_engine.checkpoint.opening import Checkpoint, open_checkpoint
from thermo_engine.checkpoint.tokenizer import TextStream, Tokenizer
from thermo_engine.checkpoint.weights import LayerWeights, Linear, Weights

__all__ = [
    "Checkpoint",
    "LayerWeights",
    "Linear",
    "ModelConfig",
    "Rope",
    "TextStream",
    "Tokenizer",
    "Weights",
    "open_checkpoint",
]
