"""thermo-engine, with its defaults. It runs every τ of the grid in one batch, whatever the peers run."""

import subprocess
import time
from pathlib import Path

import torch

import thermo_engine
from bench.peers.workers.protocol import TAU_GRID, TEMPERATURE, TOP_P, Launch, Order, Outcome, serve


class EngineWorker:
    def __init__(self, launch: Launch) -> None:
        self._engine = thermo_engine.Engine(launch.weights, device=launch.device, threads=launch.threads)
        settings = self._engine.generate([0], tau=1, max_tokens=1, vote="none").settings
        self.versions = {"thermo-engine": _commit(), "torch": str(torch.__version__)}
        self.versions |= {"backend": settings.backend, "dtype": settings.dtype}

    def run(self, order: Order) -> Outcome:
        taus = TAU_GRID if order.traces > 1 else TAU_GRID[:1]
        began = time.perf_counter()
        result = self._engine.generate(
            order.prompt,
            tau=taus,
            tau_from="prompt" if order.same_job else "decode",
            n=order.traces // len(taus),
            max_tokens=order.new_tokens,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            ignore_eos=True,
            vote="none",
        )
        return Outcome(time.perf_counter() - began, [len(trace.token_ids) for trace in result.traces])


def _commit() -> str:
    command = ["git", "-C", str(Path(thermo_engine.__file__).parent), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "outside git"


if __name__ == "__main__":
    serve(EngineWorker)
