"""One timed sweep: when its first token came, and the work that its decode steps really did."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from thermo_engine.api.host import Host
from thermo_engine.benchmark.ceilings import wait_for
from thermo_engine.engine.runner import Runner
from thermo_engine.kernels.plan import Plan


@dataclass
class Lap:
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


def run_lap(engine: Host, prompt: list[int], **options: Any) -> Lap:
    engine.runner.watch = watcher = _Watcher(engine.runner)
    try:
        result = engine.generate(prompt, ignore_eos=True, vote="none", **options)
    finally:
        engine.runner.watch = None
    lap, native = watcher.lap, engine.runner.backend.native
    lap.seconds, lap.generated_tokens = time.perf_counter() - watcher.began, result.usage.generated_tokens
    lap.kernel_seconds.update(native.seconds() if native else {})
    return lap


class _Watcher:
    def __init__(self, runner: Runner) -> None:
        self.lap, self._runner, self._has_drawn = Lap(), runner, False
        self.began = wait_for(runner.backend.device)

    def __call__(self, plan: Plan) -> None:
        lap, runner = self.lap, self._runner
        config, backend, kv_bytes = runner.decoder.config, runner.backend, runner.pool.in_use * runner.page_bytes
        lap.peak_kv_bytes = max(lap.peak_kv_bytes, kv_bytes)
        if not self._has_drawn:
            self._has_drawn = len(plan.draws.integers) > 0
            return
        if not lap.steps:
            lap.first_token_seconds = wait_for(backend.device) - self.began
            lap.kernel_seconds.subtract(backend.native.seconds() if backend.native else {})
        head, keys = config.vocab * config.hidden, int(plan.positions.sum()) + len(plan.positions)
        lap.steps += 1
        lap.tokens += len(plan.draws.integers)
        lap.matmul_flops += 2 * (len(plan.tokens) * config.layer_weights + len(plan.outputs) * head)
        lap.attention_flops += 4 * keys * config.layers * config.heads * config.head_dim
        lap.bytes_read += (config.layer_weights + head) * backend.dtype.itemsize + kv_bytes
