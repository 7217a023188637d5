"""Attention temperature as the engine holds it."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, eq=False)
class TauMap:
    values: NDArray[np.float32]  # [layers, heads]
    key: bytes  # Equal for equal maps, and empty for the map that changes nothing.

    @classmethod
    def filled(cls, tau: ArrayLike, layers: int, heads: int) -> "TauMap":
        values = np.broadcast_to(np.asarray(tau, np.float32), (layers, heads))
        return cls(values, b"" if (values == 1).all() else digest(values.tobytes()))


def digest(*parts: bytes) -> bytes:
    """A hash strong enough to stand for its parts, in the prefix cache and in random streams."""
    hashed = hashlib.blake2b(digest_size=16)
    for part in parts:
        hashed.update(len(part).to_bytes(8, "little"))
        hashed.update(part)
    return hashed.digest()
