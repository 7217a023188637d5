"""Times a sweep several times, and sets it against the machine's ceilings."""

import random
import resource
import statistics
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from thermo_engine.api.engine import EngineClient
from thermo_engine.benchmark import ceilings
from thermo_engine.benchmark.operations import by_kind, gpu_decode_seconds
from thermo_engine.benchmark.timed_run import TimedRun, time_run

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
    flops, bandwidth = ceilings.flops_per_second(backend), ceilings.bytes_per_second(backend)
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
