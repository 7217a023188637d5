import psutil
import pytest

from thermo_engine.kernels.machine import usable_cores, usable_memory

GIB = 2**30
LAYOUTS = {
    "version 2": ("0::/", {"cpu.max": "200000 100000", "memory.max": 4 * GIB}),
    "version 2, limited above": (
        "0::/pod/box",
        {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "150000 100000", "pod/box/memory.max": "max"}
        | {"pod/memory.max": 4 * GIB},
    ),
    "version 1": (
        "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc",
        {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 4 * GIB},
    ),
}


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=500 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(128), raising=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_threads_and_memory_follow_a_containers_limits(tmp_path, layout):
    membership, limits = LAYOUTS[layout]
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == 2
    assert usable_memory(tmp_path) < 4 * GIB


def test_without_limits_the_whole_host_is_used(tmp_path):
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (64, 500 * GIB)
