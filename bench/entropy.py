"""What the entropies cost on the paper's sweep: `python -m bench.entropy`. Run it on an otherwise idle machine.

Decoding entropy costs less than whole runs differ by, so the time inside the sampler, where all its work is, is also
given as a share of the run.
"""

import argparse
import json
import random
import statistics
import time
from typing import Any

from bench.sweep import run_engine
from thermo_engine import Engine
from thermo_engine.kernels.machine import cpu_name

MODES = {"off": {}, "decoding": {"decoding_entropy": True}, "decoding and attention": {"entropy": True}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    draw, sampling = random.Random(0), []

    with Engine(args.model, device="cpu") as engine:
        backend: Any = engine._loop.runner.backend
        sample = backend.sample

        def timed(*arguments: Any) -> Any:
            began, drawn = time.perf_counter(), sample(*arguments)
            sampling.append(time.perf_counter() - began)
            return drawn

        def measure(new_tokens: int, options: dict[str, bool]) -> tuple[float, float]:
            sampling.clear()
            began = time.perf_counter()
            tokens = run_engine(engine, draw.choices(range(100, 10_000), k=128), new_tokens, **options)
            seconds = time.perf_counter() - began
            return tokens / seconds, sum(sampling) / seconds

        backend.sample = timed
        measure(4, {})
        rounds = [
            {mode: measure(args.new_tokens, options) for mode, options in MODES.items()} for _ in range(args.repeats)
        ]

    figures = {
        mode: {
            "tokens_per_second": sorted(round(each[mode][0]) for each in rounds),
            "sampler_share": round(statistics.median(each[mode][1] for each in rounds), 4),
        }
        for mode in MODES
    }
    print(json.dumps({"cpu": cpu_name(), **vars(args), "engine": repr(engine), **figures}, indent=2))


if __name__ == "__main__":
    main()
