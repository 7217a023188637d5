"""The decoder as graphs: CUDA graphs for a few batch sizes on a GPU, and recorded calls for the latest size on a CPU.

Tokens, positions, page tables and τ are inputs, in buffers that the back end refills before each replay. So a GPU's
graphs are all captured at the start, and no change of τ or of length needs another.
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
        self._decoder, self._backend, self._config, self._caches = decoder, decoder.backend, decoder.config, caches
        sizes = sorted(self._backend.graph_sizes, reverse=True)  # The smaller reuse the largest one's memory.
        self.replays = {rows: self._capture(rows) for rows in sizes}

    def prepare(self, plan: Plan) -> Replay | None:
        """Loads the plan into the smallest graph that holds it, if one does."""
        if plan.attention_top:
            return None
        if self._backend.captures_any_size and len(plan.tokens) not in self.replays:
            self.replays.clear()
            self.replays[len(plan.tokens)] = self._capture(len(plan.tokens))
        rows = min((size for size in self.replays if size >= len(plan.tokens)), default=None)
        if rows is None or not self._backend.prepare_in_place(plan, self._config, rows):
            return None
        return self.replays[rows]

    def _capture(self, rows: int) -> Replay:
        nothing = empty_plan(self._config.layers, self._config.heads)  # All padding, so that it writes to no page.
        step: Any = self._backend.prepare_in_place(nothing, self._config, rows)
        return Replay(step, self._backend.capture(partial(self._decoder.forward, step, self._caches)))
