"""The back ends that the one table of kernel tests runs on."""

import pytest
import torch

from thermo_engine.kernels import _cpu
from thermo_engine.kernels.choice import choose_backend

CPU_BACKENDS = [f"cpu:{name}" for name in _cpu.instruction_sets()]


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture(params=["reference", *CPU_BACKENDS])
def backend_name(request):
    return request.param


@pytest.fixture
def backend(backend_name, dtype):
    torch.manual_seed(0)
    return choose_backend(backend_name, "cpu", None)(dtype)


@pytest.fixture
def sampler(backend_name):
    torch.manual_seed(0)
    return choose_backend(backend_name, "cpu", None)(torch.float32)
