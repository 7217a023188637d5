"""What the engine is asked for: a `Request` for each prompt, and a `Sequence` for each of its traces."""

import hashlib
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

FinishReason = Literal["stop", "length", "cancelled", "error"]
Tokens = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class TauMap:
    """An attention temperature for each layer and query head."""

    values: NDArray[np.float32]  # [layers, heads]
    key: bytes  # Equal for equal maps, and empty for the map that changes nothing.

    @classmethod
    def filled(cls, tau: ArrayLike, layers: int, heads: int) -> "TauMap":
        values = np.broadcast_to(np.asarray(tau, np.float32), (layers, heads))
        return cls(values, b"" if (values == 1).all() else digest(values.tobytes()))


@dataclass(frozen=True)
class SamplingParams:
    """How a request's tokens are drawn, and what is measured beside them."""

    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    measure: bool = False  # Whether log-probabilities and decoding entropies are wanted.
    attention_top: int = 0  # The K of attention entropy, or 0 for none.
    top_logprobs: int = 0


class Budget(Protocol):
    """A rule that looks at a reply once it has `due` tokens, and may force the next ones."""

    due: int | None

    def check(self, reply: Tokens) -> list[int]:
        """Returns the tokens to force, and moves `due` on, or to None."""


@dataclass(eq=False)
class Request:
    """What the traces of one prompt have in common."""

    prompt: Tokens
    tau_start: int  # The first position whose query feels τ.
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_ids: frozenset[int] = frozenset()
    caller: Hashable = None  # Callers share the engine fairly, and each gets its own requests' outputs.
    streamed: bool = False  # Whether the caller is sent each step's tokens, or only the finished traces.
    # Is given each run of positions that draws: the first position, its logits, and any attention entropy.
    logits_reader: Callable[[int, Any, Any], None] | None = None
    speculate: bool = False
    ngrams: Any = None  # The drafter's counts of this prompt and its traces.
    prefill_tokens: int = 0  # How many prompt positions have been computed.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    serial: int = field(default_factory=itertools.count().__next__)


@dataclass(eq=False)
class Sequence:
    """One trace. While it has a slot, the batch owns its `tokens` and `forced`, and gives them back when it leaves."""

    request: Request
    tau: TauMap
    index: int = 0  # Among its request's traces.
    temperature: float = 0.0
    rng_key: int = 0  # A signed 64-bit number.
    forced: list[int] = field(default_factory=list)  # Tokens to take next, in place of sampling.
    budget: Budget | None = None
    tokens: Tokens = field(init=False)  # The prompt, and then the reply.
    slot: int | None = None
    finish_reason: FinishReason | None = None
    _page_keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens = self.request.prompt

    @property
    def reply(self) -> Tokens:
        return self.tokens[len(self.request.prompt) :]

    def page_keys(self, tokens: Tokens, page_size: int) -> list[bytes]:
        """The identity of each page that `tokens` fill: its tokens and τ, and those of every page before it."""
        keys, tau, start = self._page_keys, self.tau.key, self.request.tau_start
        for first in range(len(keys) * page_size, len(tokens) - page_size + 1, page_size):
            applied = b"%d:%b" % (max(start, first), tau) if tau and start < first + page_size else b""
            keys.append(digest(keys[-1] if keys else b"", tokens[first : first + page_size].tobytes(), applied))
        return keys[: len(tokens) // page_size]


def digest(*parts: bytes) -> bytes:
    """A hash strong enough to stand for its parts, in the prefix cache and in random keys."""
    hashed = hashlib.blake2b(digest_size=16)
    for part in parts:
        hashed.update(len(part).to_bytes(8, "little"))
        hashed.update(part)
    return hashed.digest()
