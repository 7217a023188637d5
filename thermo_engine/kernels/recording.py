"""The CPU's counterpart of a CUDA graph: a step's kernel calls, kept with their buffers to be made again.

Between calls the weights sweep Python out of the caches, so the decoder's own lines would take a third of a lone
trace's step. The kernels still check every argument at each call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from thermo_engine.kernels._cpu import Cpu
from thermo_engine.kernels.plan import Floats


class Recording:
    """Takes the kernels' place, and runs nothing until `replay`."""

    def __init__(self, kernels: Cpu) -> None:
        self._kernels = kernels
        self._calls: list[Callable[[], None]] = []
        self._outputs: dict[tuple[str, tuple[int, ...]], Floats] = {}

    def __getattr__(self, name: str) -> Callable[..., None]:
        def keep(*arguments: Any) -> None:
            views = (each.data if isinstance(each, np.ndarray) else each for each in arguments)  # Quicker to open.
            self._calls.append(partial(getattr(self._kernels, name), *views))

        return keep

    def output(self, operation: str, shape: tuple[int, ...]) -> Floats:
        """Shared by all layers: the decoder is done with an operation's result before it asks for the next."""
        if (operation, shape) not in self._outputs:
            self._outputs[operation, shape] = np.empty(shape, np.float32)
        return self._outputs[operation, shape]

    def replay(self) -> None:
        for call in self._calls:
            call()
