"""Admission and early stop when the KV cache is short, simulated: `python -m bench.scheduling votes_qwen3.jsonl`.

Qwen3-1.7B's recorded lengths and answers drive the real scheduler, with the cache that the engine would take on each
card. To be quick, one simulated token stands for --grain real ones. Every figure is a count, and needs no idle machine.
"""

import argparse
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

from bench.simulation import Device, Recording, SimulatedLoop, Tally
from bench.voting import GRID
from thermo_engine.checkpoint import Checkpoint, open_checkpoint
from thermo_engine.engine.runner import WORKING_BYTES
from thermo_engine.kernels.gpu.backend import TritonBackend
from thermo_engine.tables import read_rows
from thermo_engine.voting import EarlyStop, Election, Equivalence, VoteRule

MODEL, SAMPLES, PROMPT_TOKENS = "Qwen3-1.7B", 10, 128
TAUS = [tau for tau in GRID for _ in range(SAMPLES)]


@dataclass(frozen=True)
class Figures:
    tally: Tally
    tokens: int  # Of all the traces, run to their ends.
    replayed: int  # Of those that early stop reads, when they run one at a time.

    @property
    def surviving(self) -> float:
        """The share of the replay's saved tokens that are still saved, with recomputed tokens counted as spent."""
        return (self.tokens - self.tally.generated - self.tally.recomputed) / (self.tokens - self.replayed)


def read_recordings(file: Path, grain: int, seed: int) -> list[Recording]:
    """110 of each problem's samples, in a random order."""
    draw = random.Random(seed)
    recordings: list[Recording] = []
    for row in read_rows(file, ["answers"]):
        if row.text("model") == MODEL:
            lengths, answers = cast(list[int], row.value("n_tokens")), cast(list[str | None], row.value("answers"))
            traces = [(math.ceil(n / grain), None if a == "ERR" else a) for n, a in zip(lengths, answers, strict=True)]
            recordings.append(draw.sample(traces, len(TAUS)))
    return recordings


def card(gibibytes: int, checkpoint: Checkpoint, grain: int) -> Device:
    config, backend = checkpoint.config, TritonBackend
    token_bytes, weights = 2 * config.layers * 2 * config.kv_heads * config.head_dim, config.weight_tokens
    cache = int(0.95 * ((gibibytes << 30) - weights * token_bytes) - WORKING_BYTES) // token_bytes
    return Device(
        cache // grain, weights // grain, backend.step_tokens // grain, backend.most_traces, backend.busy_traces
    )


def simulate(
    loop: SimulatedLoop,
    calls: Sequence[Sequence[Recording]],
    early_stop: EarlyStop,
    prompt_tokens: int,
    equivalence: Equivalence,
) -> Figures:
    """Each call's problems are asked together, and the calls one after another."""
    tokens = replayed = 0
    most = max(length for call in calls for recording in call for length, _ in recording)
    for call in calls:
        results = loop.generate(call, prompt_tokens, tau=GRID, n=SAMPLES, max_tokens=most, early_stop=early_stop)
        for recording, result in zip(call, results, strict=True):
            election = Election(TAUS, [*range(SAMPLES)] * len(GRID), VoteRule(), equivalence, early_stop)
            used = election.replay({index: answer for index, (_, answer) in enumerate(recording)})
            tokens += sum(length for length, _ in recording)
            replayed += sum(recording[index][0] for index in used)
            assert result.vote
            if result.vote.answer != election.vote().answer:
                raise AssertionError(f"the batch voted {result.vote.answer!r}, the replay {election.vote().answer!r}")
    return Figures(loop.tally, tokens, replayed)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.scheduling", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--cards", type=int, nargs="+", default=[24, 80], help="their memory, in GiB")
    parser.add_argument("--early-stop", nargs="+", choices=get_args(EarlyStop), default=get_args(EarlyStop))
    parser.add_argument("--grain", type=int, choices=[16, 32, 64, 128, 256, 512], default=256)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    grain, checkpoint = args.grain, open_checkpoint(MODEL, random_weights=True)
    recordings = read_recordings(args.file, grain, args.seed)
    print(
        "| Card | Problems asked | Early stop | Recomputed | Fewer tokens (replayed) | Saving kept "
        "| Steps, millions | Traces a step | Cache in use | Read, 10¹² tokens' KV |\n" + "|---" * 10 + "|"
    )
    with Equivalence("math") as equivalence:
        for gibibytes in args.cards:
            device = card(gibibytes, checkpoint, grain)
            for asked, calls in ("together", [recordings]), ("one by one", [[each] for each in recordings]):
                for early_stop in args.early_stop:
                    loop = SimulatedLoop(device, checkpoint, equivalence)
                    figures = simulate(loop, calls, early_stop, max(PROMPT_TOKENS // grain, 1), equivalence)
                    print(
                        f"| {gibibytes} GB | {asked} | `{early_stop}` | {_cells(figures, device, grain)} |", flush=True
                    )


def _cells(figures: Figures, device: Device, grain: int) -> str:
    tally, saves = figures.tally, figures.replayed < figures.tokens
    cells = [
        f"{tally.recomputed / tally.generated:.1%}",
        f"{figures.tokens / tally.generated:.2f}× ({figures.tokens / figures.replayed:.2f}×)" if saves else "",
        f"{figures.surviving:.0%}" if saves else "",
        f"{tally.steps * grain / 1e6:.2f}",
        f"{tally.generated / tally.steps:.1f}",
        f"{tally.held / tally.steps / device.cache_tokens:.0%}",
        f"{(tally.held + tally.steps * device.weight_tokens) * grain**2 / 1e12:.3f}",
    ]
    return " | ".join(cells)


if __name__ == "__main__":
    main()
