"""Gathers a fast trace's pieces into fewer chunks. On a GPU, a chunk costs more to send than a token does to make."""

import time
from collections import defaultdict

from thermo_engine import Piece

CHUNK_SECONDS = 0.025


class Pacer:
    def __init__(self) -> None:
        self._held: dict[tuple[str, int], list[Piece]] = defaultdict(list)
        self._next: dict[tuple[str, int], float] = {}

    def due(self, piece: Piece) -> list[Piece]:
        """What to send now of this piece's trace. Its first and last pieces never wait."""
        key, now = (piece.id, piece.index), time.monotonic()
        self._held[key].append(piece)
        if now < self._next.get(key, now) and not piece.trace:
            return []
        self._next[key] = now + CHUNK_SECONDS
        return self._held.pop(key)
