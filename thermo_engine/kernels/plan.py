"""The value that describes one step to a back end. It holds host arrays only."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int32]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Draws:
    """The tokens to sample in one step. Several draws may read one row of logits.

    The columns of `integers`:
        row, stream, position   round r uses Philox4x32-10 with the key `stream` and the counter (position, r, 0, 0)
        top_k                   0 for no limit
        forced                  a token to take in place of sampling, or -1
        seen_begin, seen_end    the part of `seen` that the repetition penalty applies to
    The columns of `reals`: temperature (0 is greedy), top_p, min_p, repetition penalty.

    They apply in transformers' order: penalty, temperature, top-k, top-p, min-p. Tokens tied at a cut all stay.
    """

    integers: NDArray[np.int64]  # [draws, 7]
    reals: Floats  # [draws, 4]
    seen: Indices
    measure: bool  # Whether log-probabilities and entropies are wanted.


@dataclass(frozen=True)
class Plan:
    """A row is one token of one sequence. A sequence's rows are adjacent, and so are sequences that share a prefix."""

    tokens: Indices  # [rows]; ~i stands for the token of the previous step's draw i
    positions: Indices  # [rows]
    sequences: Indices  # [rows]: which page table
    tables: Indices  # [sequences, most pages], padded with 0
    tau: Floats  # [layers, rows, heads]
    copies: list[tuple[int, int]]  # Pages to copy (from, to), in order, before anything is written.
    outputs: Indices  # The rows whose logits are wanted, ascending.
    draws: Draws  # Their rows count within `outputs`.
    attention_top: int = 0  # How many of a head's largest weights its entropy is taken over, or 0 for no entropy.
    top_logprobs: int = 0


def empty_plan(layers: int, heads: int) -> Plan:
    none, tau = np.zeros(0, np.int32), np.ones((layers, 0, heads), np.float32)
    draws = Draws(np.zeros((0, 7), np.int64), np.zeros((0, 4), np.float32), none, measure=False)
    return Plan(none, none, none, none.reshape(0, 1), tau, [], none, draws)
