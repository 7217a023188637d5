"""The hardware, and how many cores and how much memory this process may really use, a container's limits included."""

import math
import os
import platform
from pathlib import Path

import psutil


def describe_machine() -> list[str]:
    import torch  # Only here, since it takes seconds.

    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
    named = [f"GPU: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.1f} GiB" for gpu in gpus]
    none = "GPU: none that torch can use" + ("" if torch.version.cuda else " (this torch is built without CUDA)")
    return [
        f"CPU: {cpu_name()}, {usable_cores()} cores, {usable_memory() / 2**30:.1f} GiB free",
        *(named or [none]),
        f"Python {platform.python_version()}, torch {torch.__version__}",
    ]


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, since two threads on one core share its vector units."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _control_groups(root, "cpu"):
        match _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory(root: Path = Path("/")) -> int:
    """The bytes that can still be taken."""
    available: int = psutil.virtual_memory().available
    for group in _control_groups(root, "memory"):
        for limit in _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes"):
            # The group's own count of use includes file pages that the system would give back.
            available = min(available, limit - psutil.Process().memory_info().rss)
    return max(available, 0)


def can_hold(size: int) -> bool:
    """Whether so many more bytes would fit, swap included. macOS grows its swap as needed."""
    return platform.system() != "Linux" or size <= usable_memory() + psutil.swap_memory().free


def _control_groups(root: Path, controller: str) -> list[Path]:
    """The folders of this process's control groups and their ancestors, in both versions' layouts."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    folders = []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / (controllers and controller) / part for part in (own, *own.parents)]
    return folders


def _numbers(*files: Path) -> list[int]:
    """Nothing if a file is absent or says `max`."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
