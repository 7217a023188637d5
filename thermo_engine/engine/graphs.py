"""The decoder as graphs, one for each of a few batch sizes: CUDA graphs on a GPU, and recorded calls on a CPU.

Tokens, positions, page tables and τ are inputs, in buffers that the back end refills before each replay. So all the
graphs are captured at the start, and no change of τ or of length needs another.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from thermo_engine.engine.decoder import Decoder
from thermo_engine.kernels.interface import Step
from thermo_engine.kernels.plan import Plan, empty_plan


@dataclass(frozen=True)
class Replay:
    step: Step
    run: Callable[[], Tensor]  # The hidden states, padding included, until any graph runs again.


class Graphs:
    def __init__(self, decoder: Decoder[Any, Any], caches: Sequence[Tensor]) -> None:
        self._backend, self._config = decoder.backend, decoder.config
        self.replays: dict[int, Replay] = {}
        nothing = empty_plan(self._config.layers, self._config.heads)  # All padding, so that it writes to no page.
        for rows in sorted(self._backend.graph_sizes, reverse=True):  # The smaller reuse the largest one's memory.
            step: Any = self._backend.prepare_in_place(nothing, self._config, rows)
            self.replays[rows] = Replay(step, self._backend.capture(partial(decoder.forward, step, caches)))

    def prepare(self, plan: Plan) -> Replay | None:
        """Loads the plan into the smallest graph that holds it, if one does."""
        rows = min((size for size in self.replays if size >= len(plan.tokens)), default=None)
        if rows is None or plan.attention_top or not self._backend.prepare_in_place(plan, self._config, rows):
            return None
        return self.replays[rows]
