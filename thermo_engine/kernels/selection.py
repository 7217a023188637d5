"""Turns --backend, --device and --threads into a back end. There is no silent fall-back."""

import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch

from thermo_engine.errors import InputError, ThermoError, option, warn
from thermo_engine.kernels.interface import Backend
from thermo_engine.kernels.machine import unusable_gpu, usable_cores
from thermo_engine.kernels.reference import ReferenceBackend

_OTHERWISE = f"or use the slow {option('backend', 'reference')}"


@dataclass(frozen=True)
class SelectedBackend:
    """A back end that can run here. Its dtype comes later, since it may take a download to know that."""

    device: torch.device
    make: Callable[[torch.dtype], Backend[Any, Any]]


def choose_backend(name: str, device_name: str, threads: int | None = None) -> SelectedBackend:
    kind, _, instruction_set = str(name).partition(":")
    if kind != "cpu" and name not in ("auto", "triton", "flash", "reference"):
        raise InputError(
            f"{option('backend')} must be auto, cpu, cpu:INSTRUCTION_SET, triton, flash or reference, not {name!r}"
        )
    device = _device("cpu" if kind == "cpu" and device_name == "auto" else device_name)
    if name == "reference":
        if threads:
            torch.set_num_threads(threads)
        return SelectedBackend(device, partial(ReferenceBackend, device))
    if kind == "cpu" or (name == "auto" and device.type == "cpu"):
        return _cpu(device, instruction_set, threads or usable_cores())
    return _gpu(device, "flash" if name == "flash" else "triton")


def cpu_backends() -> list[str]:
    """Fastest first."""
    kernels = _load(
        "thermo_engine.kernels._cpu", "the CPU kernels are not built", "run `pip install -e .` in the checkout"
    )
    return [f"cpu:{name}" for name in kernels.instruction_sets()]


def describe_gpu(device: torch.device) -> str:
    gpu, triton = torch.cuda.get_device_properties(device), _triton().__version__
    return (
        f"{gpu.name} (sm_{gpu.major}{gpu.minor}), CUDA {torch.version.cuda}, torch {torch.__version__}, triton {triton}"
    )


def _device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cuda(?::(\d{1,3}))?", name)):
        raise InputError(f"{option('device')} must be auto, cpu, cuda or cuda:N, not {name!r}")
    available = torch.cuda.is_available()
    reason = None if available else unusable_gpu(torch.version.cuda)
    if name == "auto" and not available:
        if reason:
            warn(f"running on the CPU: {reason}. {option('device', 'cpu')} turns this warning off")
        return torch.device("cpu")
    if not available or int(match[1] or 0) >= torch.cuda.device_count():
        reason = reason or f"torch {torch.__version__} finds no such CUDA device; use {option('device', 'cpu')}"
        raise InputError(f"{option('device', name)}: {reason}")
    return torch.device("cuda", int(match[1]) if match[1] else torch.cuda.current_device())


def _cpu(device: torch.device, instruction_set: str, threads: int) -> SelectedBackend:
    if device.type != "cpu":
        raise InputError(
            f"{option('backend', 'cpu')} cannot run on {device}; "
            f"leave out one of {option('backend')} and {option('device')}"
        )
    available = cpu_backends()
    if instruction_set and f"cpu:{instruction_set}" not in available:
        raise InputError(
            f"{option('backend', 'cpu:' + instruction_set)} cannot run on this CPU; it has {', '.join(available)}"
        )
    from thermo_engine.kernels.cpu import CpuBackend

    return SelectedBackend(
        device, lambda dtype: CpuBackend(instruction_set or available[0].removeprefix("cpu:"), dtype, threads)
    )


def _gpu(device: torch.device, name: str) -> SelectedBackend:
    if device.type == "cuda":
        if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
            raise InputError(
                f"{option('backend', name)} needs an NVIDIA GPU of the Ampere generation or later, not "
                f"{torch.cuda.get_device_name(device)}; use {option('device', 'cpu')}, {_OTHERWISE}"
            )
        _triton()
    elif name == "flash":
        raise InputError(f"{option('backend', 'flash')} needs a CUDA device")
    elif not _triton().knobs.runtime.interpret:
        raise InputError(
            f"{option('backend', 'triton')} needs a CUDA device, "
            "or TRITON_INTERPRET=1 to run its kernels slowly on the CPU"
        )
    if name == "flash":
        _load("flash_attn.cute", "FlashAttention-4 cannot be imported", 'run `pip install ".[flash]"`')
        from thermo_engine.kernels.gpu.flash import FlashBackend

        return SelectedBackend(device, partial(FlashBackend, device))
    from thermo_engine.kernels.gpu.backend import TritonBackend

    return SelectedBackend(device, partial(TritonBackend, device))


def _triton() -> ModuleType:
    return _load(
        "triton", "triton cannot be imported", "run `pip install triton`, which Linux builds of torch for CUDA bring"
    )


def _load(module: str, problem: str, way_out: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ThermoError(f"{problem} ({error}); {way_out}, {_OTHERWISE}") from error
