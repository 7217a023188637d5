"""Who takes part, the settings that each may choose from, and the Python that each runs in."""

import ctypes.util
import importlib.util
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from bench.peers.environments import ROOT, is_ready
from bench.peers.weights import GGUF_TYPES
from bench.peers.workloads import Kind, Workload

ENGINE = "thermo-engine"

Setting = dict[str, str]


class CannotRunError(Exception):
    """Its message goes in the report."""


@dataclass(frozen=True)
class Peer:
    """An engine in the comparison, thermo-engine included. `module` is its worker."""

    name: str
    module: str
    # Settings are tried in stages: each stage's options are laid over the best setting so far.
    stages: tuple[tuple[Setting, ...], ...] = ()
    times_itself: bool = False  # Whether each order also loads the model and warms up, off the clock.
    slow_to_load: bool = False  # If so, its setting is chosen once for each model and batch size.
    kinds: tuple[Kind, ...] = get_args(Kind)  # The workloads that its worker can run.
    same_job_setting: Setting = field(default_factory=dict)  # What it needs for a change of τ to act.
    given_python: Path | None = None

    def runs(self, workload: Workload) -> bool:
        return workload.kind in self.kinds and (self.name == ENGINE or not workload.peers_from)

    def python(self, home: Path) -> Path:
        if self.given_python:
            return self.given_python
        if is_ready(home / self.name):
            return home / self.name / "bin/python"
        if self.name == ENGINE or (self.name == "vllm" and importlib.util.find_spec("vllm")):
            return Path(sys.executable)
        other_way = ", or give --vllm-python" if self.name == "vllm" else ""
        raise CannotRunError(f"it is not set up; run `python -m bench.peers setup --peers {self.name}`{other_way}")

    def variables(self, home: Path, threads: int, device: str) -> dict[str, str]:
        modules = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": modules}
        if self.name != ENGINE:
            variables["PATH"] = f"{self.python(home).parent}{os.pathsep}{os.environ['PATH']}"
        if self.name == "vllm" and device == "cpu":
            variables = _vllm_cpu_variables(home, self.python(home), threads) | variables
        return variables


def _vllm_cpu_variables(home: Path, python: Path, threads: int) -> dict[str, str]:
    """The libraries that vLLM recommends, and the binding that it gives a worker process of its own.

    It runs as one process, since no core is set aside for a scheduler that spins while it waits.
    """
    openmp = python.parent.parent / "lib/libiomp5.so"
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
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


def all_peers(device: str, vllm_python: Path | None = None) -> dict[str, Peer]:
    dtypes = tuple({"dtype": dtype} for dtype in ("float32", "bfloat16"))
    layouts = tuple({"flash": flash, "kv": kv} for kv in ("split", "unified") for flash in ("on", "off"))
    types = tuple({"dtype": dtype} | layouts[0] for dtype in GGUF_TYPES)
    eager = tuple(dtype | {"compile": "off"} for dtype in dtypes)
    vllm = Peer(
        "vllm",
        "with_vllm",
        (eager if device == "cpu" else eager[1:], ({"compile": "on"},)),
        slow_to_load=True,
        # A full CUDA graph keeps the attention scale that it was captured with. Piecewise graphs leave attention out.
        same_job_setting={} if device == "cpu" else {"graphs": "piecewise"},
        given_python=vllm_python,
    )
    everyone = (
        Peer(ENGINE, "with_engine"),
        Peer("llama.cpp", "with_llama_cpp", (types, layouts), times_itself=True, kinds=("sweep", "decode")),
        vllm,
        Peer("transformers", "with_transformers", (dtypes,), kinds=("sweep",)),
    )
    return {peer.name: peer for peer in everyone}
