"""One timed sweep: when its first token came, and the work that its decode steps really did."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from thermo_engine.api.engine import EngineClient
from thermo_engine.benchmark.ceilings import wait_for
from thermo_engine.engine.batch import ScheduledStep
from thermo_engine.kernels.step import Floats


@dataclass
class TimedRun:
    """All but the first four are of decoding, which begins with the step after the first token."""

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
    """With no drafts, whose number on a random prompt would say nothing of real text."""
    engine.core.launch = watcher = _Watcher(engine)
    try:
        result = engine.generate(prompt, ignore_eos=True, vote="none", speculate="off", **options)
    finally:
        engine.core.launch = watcher.launch
    run, native = watcher.run, engine.runner.backend.native
    run.seconds, run.generated_tokens = time.perf_counter() - watcher.began, result.usage.generated_tokens
    run.kernel_seconds.update(native.seconds() if native else {})
    return run


class _Watcher:
    """Stands between the core and the runner, and counts the work of each step."""

    def __init__(self, engine: EngineClient) -> None:
        self.run, self.launch, self._runner, self._has_drawn = TimedRun(), engine.core.launch, engine.runner, False
        self.began = wait_for(self._runner.backend.device)

    def __call__(self, step: ScheduledStep) -> Callable[[], Floats]:
        kv_bytes = self._runner.pool.in_use * self._runner.page_bytes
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
            run.kernel_seconds.subtract(backend.native.seconds() if backend.native else {})
        head, keys = config.vocab * config.hidden, sum(positions.tolist()) + len(positions)
        run.steps += 1
        run.tokens += len(step.slots)
        run.matmul_flops += 2 * (len(positions) * config.layer_weights + len(step.outputs) * head)
        run.attention_flops += 4 * keys * config.layers * config.heads * config.head_dim
        run.bytes_read += (config.layer_weights + head) * backend.dtype.itemsize + kv_bytes
