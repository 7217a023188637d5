"""Names for where a step's time goes, and the seconds that a GPU's kernels take."""

import re
from collections import Counter
from collections.abc import Callable, Mapping

import torch

# By the name of a C++ or GPU kernel. The first that matches counts.
_KINDS = {
    "attention": "attend|merge_parts|top_entropy|flash",
    "matmul": "linear|swiglu|gemm|gemv|nvjet|cutlass",
    "sampling": "sample",
    "norms and RoPE": "add_norm|rotate",
    "other kernels": "",
}


def by_kind(seconds: Mapping[str, float]) -> dict[str, float]:
    totals = dict.fromkeys(_KINDS, 0.0)
    for kernel, spent in seconds.items():
        totals[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, kernel))] += spent
    return totals


def gpu_decode_seconds(run: Callable[[], object]) -> dict[str, float]:
    """Of each kernel, from the first token on. The profiler slows the host, so `run` is not a timed one."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        run()
    kernels = [event for event in profile.events() or () if event.device_type.name == "CUDA"]
    first_token = min((event.time_range.end for event in kernels if "sample" in event.name), default=float("inf"))
    microseconds: Counter[str] = Counter()
    for event in kernels:
        if event.time_range.start >= first_token:
            microseconds[event.name] += event.time_range.elapsed_us()
    return {name: spent / 1e6 for name, spent in microseconds.items()}
