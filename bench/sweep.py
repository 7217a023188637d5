"""The paper's sweep as one call in this process, for the engine and for transformers."""

from collections.abc import Callable
from typing import Any

from bench.peers.workers import with_transformers
from bench.peers.workers.protocol import TAU_GRID, TEMPERATURE, TOP_P
from thermo_engine import Engine

TAUS, SAMPLES = len(TAU_GRID), 10

Run = Callable[[list[int], int], int]  # From a prompt and a length to the number of tokens generated.


def run_engine(engine: Engine, prompt: list[int], new_tokens: int, **more: Any) -> int:
    options: dict[str, Any] = {
        "tau": TAU_GRID,
        "n": SAMPLES,
        "temperature": TEMPERATURE,
        "top_p": TOP_P,
        "vote": "none",
        "seed": 0,
    }
    return engine.generate(prompt, max_tokens=new_tokens, ignore_eos=True, **options | more).usage.generated_tokens


def run_transformers(model: Any, prompt: list[int], new_tokens: int) -> int:
    """At τ = 1 in one batch, which is its best case."""
    return sum(with_transformers.generate(model, prompt, TAUS * SAMPLES, new_tokens))
