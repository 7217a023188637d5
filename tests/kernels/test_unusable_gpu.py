"""An NVIDIA GPU that torch cannot use, on a stand-in for `nvidia-smi` and for the PCI bus."""

import re
import sys
import warnings

import pytest
import torch

from thermo_engine.errors import InputError
from thermo_engine.kernels.machine import describe_machine, unusable_gpu
from thermo_engine.kernels.selection import choose_backend

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU path needs Linux")

GPU, SOUND_CARD, OTHER_GPU = ("0x10de", "0x030200"), ("0x10de", "0x040300"), ("0x8086", "0x030000")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def build(script, device=GPU):
        if script:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        (folder := tmp_path / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
        for name, value in zip(("vendor", "class"), device, strict=True):
            (folder / name).write_text(f"{value}\n")
        return tmp_path

    return build


@pytest.mark.parametrize(
    ("script", "cuda", "message"),
    [
        ("echo 570.86.15", "13.0", "version 570, and torch for CUDA 13.0 needs 580.*ubuntu-drivers.*uv pip install"),
        ("echo 470.57.02", None, r"version 470, and torch for CUDA 12 needs 525.*reboot\)$"),
        ("echo 580.65.06; echo 580.65.06", None, "built without CUDA; run `pip install uv"),
        ("echo 570.86.15", "12.8", "cannot start on NVIDIA driver 570.*torch.cuda.init"),
        ("echo 'Driver/library version mismatch'; exit 18", "13.0", "no working driver; install driver 580"),
        (None, "13.0", "no working driver; install driver 580.*--gpus all"),
    ],
)
def test_each_cause_is_named_with_its_remedy(machine, script, cuda, message):
    assert re.search(message, unusable_gpu(cuda, machine(script)))


@pytest.mark.parametrize("device", [SOUND_CARD, OTHER_GPU])
def test_a_machine_with_no_nvidia_gpu_has_nothing_to_mend(machine, device):
    assert unusable_gpu("13.0", machine(None, device)) is None


def test_a_gpu_may_be_hidden_on_purpose_or_by_mistake(machine, monkeypatch):
    root = machine("echo 580.65.06")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert unusable_gpu("13.0", root) is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert "CUDA_VISIBLE_DEVICES is '7'" in unusable_gpu("13.0", root)


def test_auto_warns_cuda_is_refused_and_cpu_is_left_in_peace(machine, monkeypatch):
    machine("echo 570.86.15")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.warns(UserWarning, match="running on the CPU: .*needs 580"):
        assert choose_backend("reference", "auto").device.type == "cpu"
    with pytest.raises(InputError, match=r'device="cuda": .*needs 580'):
        choose_backend("auto", "cuda")
    with warnings.catch_warnings(action="error"):
        assert choose_backend("reference", "cpu").device.type == "cpu"
    assert "needs 580" in describe_machine()[1]
