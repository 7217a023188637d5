"""Gathers a trace's pieces into fewer chunks, since sending and reading one takes time from making tokens."""

import time
from collections import defaultdict
from collections.abc import Callable

from thermo_engine import Piece

CHUNK_SECONDS = 0.025  # The least between two chunks of a choice.
SECONDS_PER_REQUEST, MOST_SECONDS = 0.006, 0.4  # A busy server waits longer, so its rate of chunks stays level.


class Pacer:
    def __init__(self, open_requests: Callable[[], int]) -> None:
        self._open_requests = open_requests
        self._held: dict[tuple[str, int], list[Piece]] = defaultdict(list)
        self._next: dict[tuple[str, int], float] = {}

    def due(self, piece: Piece) -> list[Piece]:
        """What to send now of this piece's trace. Its first and last pieces never wait."""
        key, now = (piece.id, piece.index), time.monotonic()
        self._held[key].append(piece)
        if now < self._next.get(key, now) and not piece.trace:
            return []
        self._next[key] = now + max(CHUNK_SECONDS, min(SECONDS_PER_REQUEST * self._open_requests(), MOST_SECONDS))
        return self._held.pop(key)
