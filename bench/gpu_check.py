"""`make gpu-check`: the GPU's tests and benchmarks, into one report. It needs no network and no weights.

Each part runs in a process of its own, under a time limit, and a failure stops none of the others.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

GRACE_SECONDS = 5
PYTEST = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
WORKERS = str(min(8, os.cpu_count() or 1))  # Most of the kernel table's time goes into compiling for its odd shapes.
# Title, arguments to `python -m`, and the most seconds. The limits add up to under eight minutes.
PARTS = [
    ("Hardware and self-check", ["thermo_engine", "check", "--device", "cuda", "--backend", "triton"], 60),
    ("Kernel table", [*PYTEST, "-n", WORKERS, "tests/kernels", "-k", "triton or flash"], 75),
    (
        "Engine, and graphs against eager",
        [*PYTEST, "-n", "4", "-k", "not real_shape", "tests/gpu/test_engine.py", "tests/gpu/test_graphs.py"],
        70,
    ),
    ("Graphs against eager at a real shape", [*PYTEST, "tests/gpu/test_engine.py", "-k", "real_shape"], 40),
    *(
        (f"{section.capitalize()} on {model}", ["bench.gpu", section, model], seconds)
        for model in ("qwen3-1.7b", "r1-1.5b")
        for section, seconds in (("attention", 22), ("engine", 65))
    ),
    ("Sampling and matmuls", ["bench.gpu", "sampling,matmuls", "qwen3-1.7b"], 20),
    ("The bench command", ["thermo_engine", "bench", "-m", "qwen3-1.7b", "--random-weights", "--max-tokens=128"], 40),
]


def run_part(arguments: list[str], seconds: float) -> tuple[str, str]:
    """The verdict and the output."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "0", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        [sys.executable, "-m", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=environment,
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            process.send_signal(signal.SIGINT)  # pytest then prints the failures that it has so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            return f"FAILED: still running after {seconds:g} s", process.communicate()[0]
    return f"FAILED with status {process.returncode}" if process.returncode else "ok", output


def main(report: Path, parts: list[tuple[str, list[str], int]], slack: float = 0) -> int:
    """A part may also use the time that those before it left."""
    report.parent.mkdir(parents=True, exist_ok=True)
    sections, failures, deadline = ["# GPU check\n"], 0, time.monotonic() + slack
    for title, arguments, seconds in parts:
        began, deadline = time.monotonic(), deadline + seconds
        verdict, output = run_part(arguments, round(deadline - began))
        failures += verdict != "ok"
        heading = f"{title}: {verdict} ({time.monotonic() - began:.0f} s)"
        print(heading, flush=True)
        sections.append(f"## {heading}\n\n```\n{output.strip()}\n```\n")
        report.write_text("\n".join(sections), encoding="utf-8")
    print(f"{failures} of {len(parts)} parts failed; see {report}")
    return int(failures > 0)


if __name__ == "__main__":
    import torch

    from thermo_engine.kernels.machine import unusable_gpu

    if not torch.cuda.is_available():
        advice = unusable_gpu(torch.version.cuda) or "`make test` runs what can be proved without one"
        sys.exit(f"torch {torch.__version__} finds no CUDA device; {advice}")
    sys.exit(main(Path(sys.argv[1]), PARTS, slack=float(sys.argv[2])))
