"""The most arithmetic and memory traffic that the machine was seen to do. Each is the best of several short bursts."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from thermo_engine.kernels.interface import Backend
from thermo_engine.kernels.machine import usable_memory

_BURSTS = 7
_MAX_BYTES = 1 << 30  # Several times any cache.


def flops_per_second(backend: Backend[Any, Any]) -> float:
    """On the CPU kernels, their own multiply-add with no loads. Elsewhere, a large matmul."""
    if kernels := backend.native:
        narrow = backend.dtype == torch.bfloat16
        return _best_rate(backend.device, lambda: kernels.multiply_idly(500_000, narrow))
    side, dtype = (8192, backend.dtype) if backend.device.type == "cuda" else (1024, torch.float32)
    a, b, out = torch.randn(3, side, side, dtype=dtype, device=backend.device)
    with backend.active():
        return _best_rate(backend.device, lambda: 2 * side * torch.mm(a, b.T, out=out).numel())


def bytes_per_second(backend: Backend[Any, Any]) -> float:
    """Read on a CPU. On a GPU, read and written by a copy, which is its fastest kernel."""
    if backend.device.type == "cuda":
        source, target = torch.empty(2, _MAX_BYTES // 4, dtype=torch.uint8, device=backend.device)
        return _best_rate(backend.device, lambda: 2 * target.copy_(source).nbytes)
    values = np.ones(min(_MAX_BYTES, usable_memory() // 4) // 4, np.float32)

    def read() -> int:
        backend.native.add_up(values) if backend.native else torch.from_numpy(values).sum()
        return values.nbytes

    return _best_rate(backend.device, read)


def wait_for(device: torch.device) -> float:
    """The time at which the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _best_rate(device: torch.device, burst: Callable[[], float]) -> float:
    rates = []
    for _ in range(_BURSTS):
        began, amount = wait_for(device), burst()
        rates.append(amount / (wait_for(device) - began))
    return max(rates)
