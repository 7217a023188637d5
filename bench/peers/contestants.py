"""Who takes part, the settings that each may choose from, and the process that each runs in."""

import contextlib
import ctypes.util
import json
import os
import select
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench.peers.environments import ROOT
from bench.peers.weights import GGUF_TYPES
from bench.peers.workers.protocol import Launch, Order, Outcome

ENGINE = "thermo-engine"
LOAD_SECONDS = 1200  # The first time, vLLM compiles the model.

Setting = dict[str, str]


class CannotRunError(Exception):
    """Its message goes in the report."""


@dataclass(frozen=True)
class Contestant:
    name: str
    module: str
    # Settings are tried in stages: each stage's options are laid over the best setting so far.
    stages: tuple[tuple[Setting, ...], ...] = ()
    times_itself: bool = False  # Whether each order also loads the model and warms up, off the clock.
    slow_to_load: bool = False  # If so, its setting is chosen once for each model and batch size.

    def python(self, home: Path) -> Path:
        return Path(sys.executable) if self.name == ENGINE else home / self.name / "bin/python"

    def variables(self, home: Path, threads: int, device: str) -> dict[str, str]:
        variables = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": str(ROOT)}
        if self.name != ENGINE:
            variables["PATH"] = f"{self.python(home).parent}{os.pathsep}{os.environ['PATH']}"
        if self.name == "vllm" and device == "cpu":
            variables = _vllm_cpu_variables(home, threads) | variables
        return variables


def _vllm_cpu_variables(home: Path, threads: int) -> dict[str, str]:
    """The libraries that vLLM recommends, and the binding that it gives a worker process of its own.

    It runs as one process, since no core is set aside for a scheduler that spins while it waits.
    """
    openmp, cores = home / "vllm/lib/libiomp5.so", ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
    libraries = [ctypes.util.find_library("tcmalloc_minimal"), str(openmp) if openmp.exists() else None]
    return {
        "LD_PRELOAD": ":".join(filter(None, libraries)),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": cores,
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CACHE_ROOT": str(home / f"vllm/compiled-for-{threads}-threads"),
        "VLLM_USE_AOT_COMPILE": "0",  # On a CPU its saved graphs fail to load, and are compiled again.
        "TORCHINDUCTOR_CACHE_DIR": str(home / f"vllm/compiled-for-{threads}-threads/inductor"),
        "KMP_AFFINITY": f"granularity=fine,explicit,proclist=[{cores}]",
        "KMP_BLOCKTIME": "5",
        "KMP_TPAUSE": "0",
    }


def contestants(device: str) -> dict[str, Contestant]:
    dtypes = tuple({"dtype": dtype} for dtype in ("float32", "bfloat16"))
    layouts = tuple({"flash": flash, "kv": kv} for kv in ("split", "unified") for flash in ("on", "off"))
    types = tuple({"dtype": dtype} | layouts[0] for dtype in GGUF_TYPES)
    eager = tuple(dtype | {"compile": "off"} for dtype in dtypes)
    everyone = (
        Contestant(ENGINE, "with_engine"),
        Contestant("llama.cpp", "with_llama_cpp", (types, layouts), times_itself=True),
        Contestant(
            "vllm", "with_vllm", (eager if device == "cpu" else eager[1:], ({"compile": "on"},)), slow_to_load=True
        ),
        Contestant("transformers", "with_transformers", (dtypes,)),
    )
    return {contestant.name: contestant for contestant in everyone}


class Process:
    """A worker with its model loaded. It is frozen between orders, so that no spinning thread slows another's turn."""

    def __init__(self, command: list[str], launch: Launch, variables: dict[str, str], log: Path) -> None:
        self._log, began = log, time.perf_counter()
        replies, theirs = os.pipe()
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*command, json.dumps(asdict(launch)), str(theirs)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                text=True,
                env=variables,
                pass_fds=[theirs],
                process_group=0,
            )
        os.close(theirs)
        self._replies = os.fdopen(replies)
        try:
            self.versions: dict[str, str] = self._reply(LOAD_SECONDS)
        except TimeoutError:
            raise CannotRunError(f"it had not loaded after {LOAD_SECONDS} s") from None
        self.load_seconds = time.perf_counter() - began

    @property
    def closed(self) -> bool:
        return self._replies.closed

    def run(self, order: Order, seconds: float) -> Outcome:
        """Raises `TimeoutError` or `CannotRunError`, and is then closed."""
        assert self._process.stdin
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # The missing reply will tell.
            print(json.dumps(asdict(order)), file=self._process.stdin, flush=True)
        return Outcome(**self._reply(seconds))

    def close(self) -> None:
        if not self.closed:
            self._signal(signal.SIGKILL)
            self._process.communicate()
            self._replies.close()

    def _reply(self, seconds: float) -> Any:
        try:
            if not select.select([self._replies], [], [], seconds)[0]:
                raise TimeoutError
            if not (line := self._replies.readline()):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(5)  # Its traceback is printed after the pipe closes.
                lines = self._log.read_text(errors="replace").strip().splitlines()[-10:] or ["it ended without a word"]
                raise CannotRunError(next((each for each in reversed(lines) if "Error" in each), lines[-1])[:300])
        except BaseException:
            self.close()
            raise
        self._signal(signal.SIGSTOP)
        return json.loads(line)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
