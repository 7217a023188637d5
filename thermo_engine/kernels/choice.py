"""Turns --backend, --device and --threads into a back end. There is no silent fall-back."""

import re
from collections.abc import Callable
from typing import Any

import torch

from thermo_engine.errors import InputError, ThermoError
from thermo_engine.kernels.interface import Backend
from thermo_engine.kernels.machine import usable_cores
from thermo_engine.kernels.reference import ReferenceBackend


def choose_backend(name: str, device_name: str, threads: int | None) -> Callable[[torch.dtype], Backend[Any, Any]]:
    """Refuses a bad choice at once. The dtype comes later, since it may take a download to know it."""
    device = _device(device_name)
    if name == "reference":
        if threads:
            torch.set_num_threads(threads)
        return lambda dtype: ReferenceBackend(device, dtype)
    kind, _, wanted = str(name).partition(":")
    if name != "auto" and kind != "cpu":
        raise InputError(f"--backend must be auto, cpu, cpu:INSTRUCTION_SET or reference, not {name!r}")
    if device.type != "cpu":
        raise InputError(f"--backend {name} has no kernels for {device}; use --backend reference or --device cpu")
    try:
        from thermo_engine.kernels import _cpu, cpu
    except ImportError as error:
        raise ThermoError(
            f"the CPU kernels are not built ({error}); run `pip install -e .` in the checkout, "
            "or use the slow --backend reference"
        ) from error
    available = _cpu.instruction_sets()
    if wanted and wanted not in available:
        raise InputError(f"--backend {name} cannot run on this CPU; it has cpu:{', cpu:'.join(available)}")
    return lambda dtype: cpu.CpuBackend(wanted or available[0], dtype, threads or usable_cores())


def _device(name: str) -> torch.device:
    if name in ("auto", "cpu"):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d{1,3}))?", name)):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"--device {name}: torch {torch.__version__} sees {count} CUDA devices; use --device cpu")
    return torch.device("cuda", index)
