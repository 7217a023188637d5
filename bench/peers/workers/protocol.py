"""What the benchmark and a worker say to each other: one line of JSON for each order, and one for each reply."""

import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Protocol

TAU_GRID = [round(0.9 + 0.02 * step, 2) for step in range(11)]
TEMPERATURE, TOP_P = 0.8, 0.95
TOP_P_SHARE = "share of the time in top-p"  # A key of `Outcome.notes`.
_STEPS_TO_JUDGE = 9  # So that the median is not a prefill.


@dataclass(frozen=True)
class Launch:
    weights: str
    setting: dict[str, str]
    threads: int
    device: str
    environment: str


@dataclass(frozen=True)
class Order:
    prompt: list[int]
    traces: int
    new_tokens: int
    same_job: bool = False  # Whether the traces are split over TAU_GRID, with τ applied to the prompt too.
    limit: float = math.inf  # Seconds. A worker that can do so stops once it is sure to pass them.


@dataclass(frozen=True)
class Outcome:
    seconds: float
    lengths: list[int]  # The tokens that each trace really has.
    prefill_seconds: float = 0.0  # The part of `seconds` that does not grow with the length, where that is known.
    load_seconds: float = 0.0  # Spent outside `seconds`, by a worker that loads its model for each order.
    notes: dict[str, float] = field(default_factory=dict)
    projected: float | None = None  # If it stopped early: the least that the whole would have taken.


class Pace:
    """Watches the steps of an order. They only get slower as traces grow, so the rest take at least the usual time."""

    def __init__(self, steps: int, limit: float = math.inf, clock: Callable[[], float] = time.perf_counter) -> None:
        self.projected: float | None = None
        self._steps, self._limit, self._clock = steps, limit, clock
        self._began = self._last = clock()
        self._times: list[float] = []

    @property
    def seconds(self) -> float:
        return self._clock() - self._began

    def should_stop(self) -> bool:
        """Call it after each step."""
        now = self._clock()
        self._times.append(now - self._last)
        self._last, spent, left = now, now - self._began, self._steps - len(self._times)
        if spent > self._limit / 5 and len(self._times) >= _STEPS_TO_JUDGE and left > 0:
            rest = left * statistics.median(self._times)
            if spent + rest > self._limit and rest > spent / 2:  # One that is nearly done may as well finish.
                self.projected = spent + rest
        return self.projected is not None


class Worker(Protocol):
    versions: dict[str, str]

    def run(self, order: Order) -> Outcome: ...


class OneTau(Protocol):
    """An engine with one attention scale for the whole model."""

    def set_tau(self, tau: float) -> None: ...

    def generate(self, prompt: list[int], traces: int, new_tokens: int, pace: Pace) -> list[int]:
        """The length of each trace."""

    def top_logprob(self, prompt: list[int]) -> float: ...


def run_one_tau(peer: OneTau, order: Order) -> Outcome:
    notes = _prove_that_tau_acts(peer, order.prompt) if order.same_job else {}
    taus = TAU_GRID if order.same_job else [1.0]
    pace, lengths = Pace(len(taus) * order.new_tokens, order.limit), []
    for tau in taus:
        if order.same_job:
            peer.set_tau(tau)
        lengths += peer.generate(order.prompt, order.traces // len(taus), order.new_tokens, pace)
        if pace.projected:
            break
    seconds = pace.seconds
    peer.set_tau(1.0)
    return Outcome(seconds, lengths, notes=notes, projected=pace.projected)


def _prove_that_tau_acts(peer: OneTau, prompt: list[int]) -> dict[str, float]:
    """A compiled graph or a stale prefix cache can swallow a patched scale without a word."""
    logprobs = []
    for tau in (1.0, TAU_GRID[-1], 1.0):
        peer.set_tau(tau)
        logprobs.append(peer.top_logprob(prompt))
    plain, patched, again = logprobs
    if abs(patched - plain) <= 10 * abs(again - plain):
        raise RuntimeError(f"patching the attention scale did not change the output: log-probabilities {logprobs}")
    return {"top logprob at τ = 1": plain, f"top logprob at τ = {TAU_GRID[-1]}": patched}


def serve(load: Callable[[Launch], Worker]) -> None:
    """Replies go to a descriptor of their own, because peers print to standard output."""
    launch, descriptor = sys.argv[1:]
    with os.fdopen(int(descriptor), "w") as replies:
        os.set_inheritable(int(descriptor), False)
        worker = load(Launch(**json.loads(launch)))
        print(json.dumps(worker.versions), file=replies, flush=True)
        for line in sys.stdin:
            print(json.dumps(asdict(worker.run(Order(**json.loads(line))))), file=replies, flush=True)
