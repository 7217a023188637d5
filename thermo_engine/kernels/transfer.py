"""Copies between the host and a device that make neither wait for the other."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray | Tensor, device: torch.device, into: Tensor | None = None) -> Tensor:
    # torch does not hand pinned memory out again until the copy that reads it is done.
    host = torch.from_numpy(np.ascontiguousarray(values))
    host = host.pin_memory() if device.type == "cuda" else host
    return host.to(device, non_blocking=True) if into is None else into.copy_(host, non_blocking=True)


def download(values: Tensor) -> Callable[[], Tensor]:
    """Starts the copy. The function waits for it, and for nothing that was launched after it."""
    if not values.is_cuda:
        return lambda: values
    host = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    host.copy_(values, non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return host

    return wait
