"""What the benchmark and a worker say to each other: one line of JSON for each order, and one for each reply."""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Protocol

TAU_GRID = [round(0.9 + 0.02 * step, 2) for step in range(11)]
TEMPERATURE, TOP_P = 0.8, 0.95
TOP_P_SHARE = "share of the time in top-p"  # A key of `Outcome.notes`.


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


@dataclass(frozen=True)
class Outcome:
    seconds: float
    lengths: list[int]  # The tokens that each trace really has.
    prefill_seconds: float = 0.0  # The part of `seconds` that does not grow with the length, where that is known.
    load_seconds: float = 0.0  # Spent outside `seconds`, by a worker that loads its model for each order.
    notes: dict[str, float] = field(default_factory=dict)


class Worker(Protocol):
    versions: dict[str, str]

    def run(self, order: Order) -> Outcome: ...


class OneTau(Protocol):
    """An engine with one attention scale for the whole model."""

    def set_tau(self, tau: float) -> None: ...

    def generate(self, prompt: list[int], traces: int, new_tokens: int) -> list[int]:
        """The length of each trace."""

    def top_logprob(self, prompt: list[int]) -> float: ...


def run_one_tau(peer: OneTau, order: Order) -> Outcome:
    if not order.same_job:
        began = time.perf_counter()
        lengths = peer.generate(order.prompt, order.traces, order.new_tokens)
        return Outcome(time.perf_counter() - began, lengths)
    notes = _prove_that_tau_acts(peer, order.prompt)
    began, lengths = time.perf_counter(), []
    for tau in TAU_GRID:
        peer.set_tau(tau)
        lengths += peer.generate(order.prompt, order.traces // len(TAU_GRID), order.new_tokens)
    seconds = time.perf_counter() - began
    peer.set_tau(1.0)
    return Outcome(seconds, lengths, notes=notes)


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
