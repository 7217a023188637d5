"""A model of the time that a step takes. Admission and drafting choose by it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from thermo_engine.checkpoint import ModelConfig


@dataclass(frozen=True)
class CostModel:
    """Estimates the time of a step, in seconds.

    A step reads the weights once and each trace's cache once, and does arithmetic for each row.
    """

    weights: float  # To read the weights.
    cached_token: float  # To read one token's keys and values.
    row: float  # To multiply one row by the weights.
    row_and_key: float  # For one row to attend to one earlier token.

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        itemsize: int,
        bytes_per_second: float,
        flops_per_second: float,
        attention_flops_per_second: float | None = None,
    ) -> Self:
        """Attention has a rate of its own where its arithmetic is wider than the matmuls'."""
        weights = config.layer_weights + config.vocab * config.hidden
        return cls(
            weights=weights * itemsize / bytes_per_second,
            cached_token=2 * config.layers * config.kv_heads * config.head_dim * itemsize / bytes_per_second,
            row=2 * weights / flops_per_second,
            row_and_key=4
            * config.layers
            * config.heads
            * config.head_dim
            / (attention_flops_per_second or flops_per_second),
        )

    def step(self, rows: NDArray[np.number], cached_tokens: float, length: float) -> NDArray[np.float64]:
        """Steps with each number of `rows`, which attend to `length` tokens on average.

        A kernel takes about as long as the slower of its reading and its arithmetic, and somewhat longer near the point
        where they are equal.
        """
        attention = np.hypot(self.cached_token * cached_tokens, self.row_and_key * length * rows)
        seconds: NDArray[np.float64] = np.hypot(self.weights, self.row * rows) + attention
        return seconds

    def prefill(self, begin: float, end: float) -> float:
        """The arithmetic of a sequence's positions [begin, end)."""
        return (end - begin) * (self.row + self.row_and_key * (begin + end) / 2)
