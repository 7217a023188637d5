"""`Stream`: the iterator that a streaming call returns."""

from collections.abc import Iterator
from itertools import chain
from typing import Self

from thermo_engine.api.launcher import SweepLauncher
from thermo_engine.api.results import Piece, Result


class Stream:
    """An iterator over each `Piece` as it is made, and each prompt's `Result` in the order of the prompts.

    Leaving its `with` block, closing it or dropping it stops its traces.
    """

    def __init__(self, launcher: SweepLauncher) -> None:
        self._launcher = launcher
        self._deliveries = launcher.run()
        self._events: Iterator[Piece | Result] = chain.from_iterable(self._deliveries)

    def cancel(self) -> None:
        """Ends the traces, and lets the iteration go on to results with what there is. Safe in a signal handler."""
        self._launcher.cancel()

    def close(self) -> None:
        self._deliveries.close()
        self._events = chain()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece | Result:
        return next(self._events)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
