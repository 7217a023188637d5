"""What goes into a vote, and what comes out."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, get_args

from thermo_engine.errors import InputError, option

NamedMethod = Literal["difficulty", "majority", "confidence"]  # What `--vote` takes, in every command.
VoteMethod = Literal[NamedMethod, "weighted"]
Route = Literal["easy", "hard"]

DEFAULT_METHOD: NamedMethod = "difficulty"
MAX_STOP_CONFIDENCE = 0.999999  # Nearer 1, rounding would decide. For certainty there is `exact`.


@dataclass(frozen=True)
class VoteRule:
    """How traces vote.

    Under `difficulty`, the traces of the `low` lowest τ (default: half of them) vote first. A top share above `theta`
    settles it; otherwise every trace votes with weight exp(`beta`·τ). Under `majority`, each trace has one vote.
    Under `confidence`, a trace's vote weighs its `confidence_weight`, and under `weighted`, what the user says.
    """

    method: VoteMethod = DEFAULT_METHOD
    theta: float = 0.4
    beta: float = 1.25
    low: int | None = None
    stop_confidence: float = 0.95  # How sure a `confident` early stop must be that the leader beats the runner-up.

    def __post_init__(self) -> None:
        if self.method not in get_args(VoteMethod):
            *others, last = get_args(NamedMethod)
            raise InputError(f"{option('vote')} must be {', '.join(others)} or {last}, not {self.method!r}")
        if not _is_finite(self.theta) or not 0 <= self.theta <= 1:
            raise InputError(f"{option('theta')} is a share of the low traces, from 0 to 1, not {self.theta!r}")
        if not _is_finite(self.beta):
            raise InputError(f"{option('beta')} must be a finite number, such as 1.25, not {self.beta!r}")
        if self.low is not None and not (_is_finite(self.low) and isinstance(self.low, Integral) and self.low >= 1):
            raise InputError(f"{option('low')} is how many τ count as low, a whole number from 1 up, not {self.low!r}")
        if not _is_finite(self.stop_confidence) or not 0.5 < self.stop_confidence <= MAX_STOP_CONFIDENCE:
            raise InputError(
                f"{option('early_stop_confidence')} is a probability above 0.5 and at most {MAX_STOP_CONFIDENCE}, "
                f"such as 0.95, not {self.stop_confidence!r}"
            )

    @property
    def takes_weights(self) -> bool:
        """Whether a trace's weight is known only once it has ended."""
        return self.method in ("confidence", "weighted")


def confidence_weight(logprobs: Sequence[float]) -> float:
    """exp(mean log-probability) of a trace's tokens, which is at most 1."""
    return math.exp(min(math.fsum(logprobs) / len(logprobs), 0)) if len(logprobs) else 0.0


def checked_weight(weight: Any) -> float:
    value = weight.item() if hasattr(weight, "item") and math.prod(getattr(weight, "shape", ())) == 1 else weight
    if not (isinstance(value, bool) or _is_finite(value)) or value < 0:
        raise InputError(
            f"a trace's weight must be a finite number from 0 up, not {weight!r:.80}; "
            "for a log-probability, take its exp"
        )
    return float(value)


def _is_finite(value: Any) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and bool(-sys.float_info.max <= value <= sys.float_info.max)


@dataclass(frozen=True)
class Pool:
    """The traces that gave one answer, however they spelt it. `share` is of the weight of all traces that voted."""

    answer: str
    count: int
    share: float


@dataclass(frozen=True)
class Vote:
    """The outcome for one problem.

    Only `difficulty` has a `route`, and its `confidence` is the top answer's share of the low traces that were read.
    Under the other methods that is the winner's share of the whole vote. `tally`, winner first, and `unanswered` cover
    the traces that voted: on the easy route, only the low ones.
    """

    answer: str | None
    method: VoteMethod
    route: Route | None
    confidence: float
    tally: tuple[Pool, ...]
    reason: str
    unanswered: int = 0

    def to_dict(self) -> dict[str, str | float | None]:
        return {"answer": self.answer, "method": self.method, "route": self.route, "confidence": self.confidence}
