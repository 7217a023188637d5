"""Copies between the host and a device that make neither wait for the other."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is less aligned.
_DTYPES = {"int32": torch.int32, "int64": torch.int64, "float32": torch.float32}


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    # torch does not hand pinned memory out again until the copy that reads it is done.
    host = torch.from_numpy(np.ascontiguousarray(values))
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


class StagingBuffer:
    """Arrays that lie end to end on a device and travel in one copy. Each copy costs the host as much as a launch."""

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        self._starts = [0]
        for values in arrays:
            self._starts.append(self._starts[-1] - values.nbytes // -_ALIGNMENT * _ALIGNMENT)
        self._bytes = torch.empty(self._starts.pop(), dtype=torch.uint8, device=device)
        self.tensors = [
            self._bytes[start : start + values.nbytes].view(_DTYPES[values.dtype.name]).view(values.shape)
            for start, values in zip(self._starts, arrays, strict=True)
        ]
        self.refill(arrays)

    def refill(self, arrays: Sequence[np.ndarray]) -> None:
        """With arrays of the same shapes, but for the last, which may be shorter."""
        size = self._starts[-1] + arrays[-1].nbytes
        host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._bytes.is_cuda)
        memory = host.numpy()
        for start, values in zip(self._starts, arrays, strict=True):
            np.ndarray(values.shape, values.dtype, memory, start)[...] = values
        self._bytes[:size].copy_(host, non_blocking=True)


def download(values: Tensor) -> Callable[[], np.ndarray]:
    """Starts the copy. The function waits for it, and for nothing that was launched after it."""
    if not values.is_cuda:
        copy = values.numpy().copy()
        return lambda: copy
    host = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    host.copy_(values, non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()

    def wait() -> np.ndarray:
        copied.synchronize()
        return host.numpy()

    return wait
