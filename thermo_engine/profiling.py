"""What `thermo-engine bench` measures: a timed sweep, where its steps' time goes, and the machine's ceilings."""

import random
import re
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from thermo_engine.api.client import EngineClient
from thermo_engine.engine.batch import ScheduledStep
from thermo_engine.kernels.interface import Backend
from thermo_engine.kernels.machine import usable_memory
from thermo_engine.kernels.step import Floats

if TYPE_CHECKING:
    from thermo_engine.kernels import _cpu

_WARM_UP_TOKENS = 4


def measure(
    engine: EngineClient, prompt_tokens: int, max_tokens: int, repeats: int, tell: Callable[[str], None], **options: Any
) -> dict[str, Any]:
    """`max_tokens` is at least 2, so that there is a decode step."""
    backend, draw = engine.runner.backend, random.Random(0)
    on_gpu = backend.device.type == "cuda"

    def run(tokens: int = max_tokens) -> TimedRun:
        prompt = draw.choices(range(engine.checkpoint.config.vocab), k=prompt_tokens)  # So that no cache is warm.
        return time_run(engine, prompt, max_tokens=tokens, seed=0, **options)

    tell("Warming up")
    run(min(max_tokens, _WARM_UP_TOKENS))
    runs = []
    for repeat in range(repeats):
        tell(f"Run {repeat + 1} of {repeats}")
        runs.append(run())
    memory = {"process": _peak_resident_bytes(), "kv_in_use": max(each.peak_kv_bytes for each in runs)}
    if on_gpu:
        memory["gpu"] = torch.cuda.max_memory_allocated(backend.device)

    tell("Measuring the machine")
    flops, bandwidth = flops_per_second(backend), bytes_per_second(backend)
    middle = sorted(runs, key=lambda each: each.decode_seconds)[len(runs) // 2]
    seconds = gpu_decode_seconds(run) if on_gpu else middle.kernel_seconds
    spent = by_kind(seconds) if seconds else {}
    shares = {
        "arithmetic": (middle.matmul_flops + middle.attention_flops) / middle.decode_seconds / flops,
        "memory": middle.bytes_read / middle.decode_seconds / bandwidth,
    }
    if spent.get("matmul"):
        shares["matmul_alone"] = middle.matmul_flops / spent["matmul"] / flops
        spent["Python"] = max(middle.decode_seconds - sum(spent.values()), 0)
    return {
        "tokens_per_second": _spread(each.generated_tokens / each.seconds for each in runs),
        "prefill_tokens_per_second": _spread(prompt_tokens / each.first_token_seconds for each in runs),
        "decode_tokens_per_second": _spread(each.tokens / each.decode_seconds for each in runs),
        "first_token_seconds": _spread(each.first_token_seconds for each in runs),
        "peak_bytes": memory,
        "traces_per_step": middle.tokens / middle.steps,
        "step_seconds": middle.decode_seconds / middle.steps,
        "step_seconds_by_operation": {kind: total / middle.steps for kind, total in spent.items()},
        "ceilings": {"flops_per_second": flops, "bytes_per_second": bandwidth},
        "share_of_ceiling": shares,
    }


def _spread(values: Iterable[float]) -> dict[str, float]:
    ordered = sorted(values)
    return {"median": statistics.median(ordered), "least": ordered[0], "most": ordered[-1]}


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass
class TimedRun:
    """The times and the work of one run.

    The fields after the first four cover only decoding, which begins with the step after the first token.
    """

    seconds: float = 0
    first_token_seconds: float = 0
    generated_tokens: int = 0
    peak_kv_bytes: int = 0
    steps: int = 0
    tokens: int = 0
    matmul_flops: int = 0
    attention_flops: int = 0
    bytes_read: int = 0  # The weights and each page in use, once a step.
    kernel_seconds: Counter[str] = field(default_factory=Counter)

    @property
    def decode_seconds(self) -> float:
        return self.seconds - self.first_token_seconds


def time_run(engine: EngineClient, prompt: list[int], **options: Any) -> TimedRun:
    """Times one sweep. It makes no drafts, whose number on a random prompt would say nothing of real text."""
    engine.core.launch = watcher = _Watcher(engine)
    try:
        result = engine.generate(prompt, ignore_eos=True, vote="none", speculate="off", **options)
    finally:
        engine.core.launch = watcher.launch
    run, native = watcher.run, _native(engine.runner.backend)
    run.seconds, run.generated_tokens = time.perf_counter() - watcher.began, result.usage.generated_tokens
    run.kernel_seconds.update(native.seconds() if native else {})
    return run


class _Watcher:
    """Stands between the core and the runner, and counts the work of each step."""

    def __init__(self, engine: EngineClient) -> None:
        self.run, self.launch, self._runner, self._has_drawn = TimedRun(), engine.core.launch, engine.runner, False
        self.began = wait_for(self._runner.backend.device)

    def __call__(self, step: ScheduledStep) -> Callable[[], Floats]:
        kv_bytes = self._runner.pool.in_use * self._runner.layout.page_bytes
        self.run.peak_kv_bytes = max(self.run.peak_kv_bytes, kv_bytes)
        if self._has_drawn:
            self._count(step, kv_bytes)
        self._has_drawn |= len(step.slots) > 0
        return self.launch(step)

    def _count(self, step: ScheduledStep, kv_bytes: int) -> None:
        run, config, backend, positions = (
            self.run,
            self._runner.decoder.config,
            self._runner.backend,
            step.rows.positions,
        )
        if not run.steps:
            run.first_token_seconds = wait_for(backend.device) - self.began
            run.kernel_seconds.subtract(native.seconds() if (native := _native(backend)) else {})
        head, keys = config.vocab * config.hidden, sum(positions.tolist()) + len(positions)
        run.steps += 1
        run.tokens += len(step.slots)
        run.matmul_flops += 2 * (len(positions) * (config.step_weights - head) + len(step.outputs) * head)
        run.attention_flops += config.mixer_flops(keys) + (len(positions) - 1) * config.mixer_flops(0)
        run.bytes_read += config.step_weights * backend.ops.precision.weight_bytes + kv_bytes


# By the name of a C++ or GPU kernel. The first that matches counts.
_KINDS = {
    "attention": "attend|merge_parts|top_entropy|flash",
    "delta net": "delta_net|convolve_heads|walk_slabs|gate_heads|write_records",
    "matmul": "linear|swiglu|gemm|gemv|nvjet|cutlass",
    "sampling": "sample",
    "norms and RoPE": "add_norm|rotate",
    "other kernels": "",
}


def by_kind(seconds: Mapping[str, float]) -> dict[str, float]:
    totals = dict.fromkeys(_KINDS, 0.0)
    for kernel, spent in seconds.items():
        totals[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, kernel))] += spent
    return {kind: total for kind, total in totals.items() if total or kind != "delta net"}


def gpu_decode_seconds(run: Callable[[], object]) -> dict[str, float]:
    """The seconds in each kernel from the first token on. The profiler slows the host, so `run` is not a timed one."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        run()
    kernels = [event for event in profile.events() or () if event.device_type.name == "CUDA"]
    first_token = min((event.time_range.end for event in kernels if "sample" in event.name), default=float("inf"))
    microseconds: Counter[str] = Counter()
    for event in kernels:
        if event.time_range.start >= first_token:
            microseconds[event.name] += event.time_range.elapsed_us()
    return {name: spent / 1e6 for name, spent in microseconds.items()}


_BURSTS = 7
_MAX_BYTES = 1 << 30  # Several times any cache.


def flops_per_second(backend: Backend) -> float:
    """The arithmetic ceiling: the CPU kernels' own multiply-add with no loads, or on other back ends a large matmul."""
    narrow = backend.ops.precision.dtype != "float32"
    if kernels := _native(backend):
        return _best_rate(backend.device, lambda: kernels.multiply_idly(500_000, narrow))
    side, dtype = (8192, torch.float16 if narrow else None) if backend.device.type == "cuda" else (1024, None)
    a, b, out = torch.randn(3, side, side, dtype=dtype, device=backend.device)
    with backend.runtime.active():
        return _best_rate(backend.device, lambda: 2 * side * torch.mm(a, b.T, out=out).numel())


def bytes_per_second(backend: Backend) -> float:
    """Read on a CPU. On a GPU, read and written by a copy, which is its fastest kernel."""
    if backend.device.type == "cuda":
        source, target = torch.empty(2, _MAX_BYTES // 4, dtype=torch.uint8, device=backend.device)
        return _best_rate(backend.device, lambda: 2 * target.copy_(source).nbytes)
    values = np.ones(min(_MAX_BYTES, usable_memory() // 4) // 4, np.float32)

    def read() -> int:
        native.add_up(values, False) if (native := _native(backend)) else torch.from_numpy(values).sum()
        return values.nbytes

    return _best_rate(backend.device, read)


def _native(backend: Backend) -> "_cpu.Cpu | None":
    """The C++ kernels, if the back end runs on them."""
    return getattr(backend.ops, "native", None)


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
