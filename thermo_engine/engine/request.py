"""What the engine is asked for: a prompt, and the traces to sample from it."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from thermo_engine.engine.tau import TauMap

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class Sampling:
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    measure: bool = False  # Whether log-probabilities and decoding entropies are wanted.
    attention_top: int = 0  # The K of attention entropy, or 0 for none.
    top_logprobs: int = 0


class Drawn(NamedTuple):
    """A sampled token, or -1 if the logits were not finite. The measures mean something only if they were asked for."""

    token: int
    logprob: float = 0.0
    decoding_entropy: float = 0.0
    attention_entropy: float = 0.0
    top: Sequence[tuple[int, float]] = ()


@dataclass(eq=False)
class Request:
    """What the traces of one prompt have in common."""

    prompt: list[int]
    start: int  # The first position whose query feels τ.
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: frozenset[int] = frozenset()
    caller: Hashable = None  # Callers share the engine fairly.
    # If given, nothing is sampled. It gets the prompt in parts: a first position, logits, and any attention entropy.
    reader: Callable[[int, Any, Any], None] | None = None
    prefill_tokens: int = 0  # How many prompt positions have been computed.
    serial: int = field(default_factory=itertools.count().__next__)


@dataclass(eq=False)
class LiveTrace:
    """One sample of one variant, while it is being generated."""

    request: Request
    tau: TauMap
    temperature: float = 0.0
    stream: int = 0  # The key of its random numbers, as a signed 64-bit number.
    forced: list[int] = field(default_factory=list)  # Tokens to take next, in place of sampling.
    steered: bool = False  # Whether its next token may add to `forced`.
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def append(self, token: int) -> None:
        if token < 0:
            self.finish_reason = "error"
            return
        self.tokens.append(token)
        del self.forced[:1]
        if token in self.request.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.request.max_tokens:
            self.finish_reason = "length"
