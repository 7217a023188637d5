"""The back ends that the one table of kernel tests runs on."""

from importlib.util import find_spec

import pytest
import torch

from thermo_engine.kernels.selection import choose_backend, cpu_backends

GPU = torch.cuda.is_available()
BACKENDS = [(name, dtype) for name in ("reference", *cpu_backends()) for dtype in ("float32", "bfloat16")]
if find_spec("triton"):  # Its interpreter has no bfloat16.
    BACKENDS += [("triton", "float32"), ("triton", "bfloat16" if GPU else "float16")]
if GPU and find_spec("flash_attn") and find_spec("flash_attn.cute"):
    BACKENDS.append(("flash", "bfloat16"))


def open_backend(name, dtype):
    torch.manual_seed(0)
    backend = choose_backend(name, "cpu" if name == "reference" else "auto").make(getattr(torch, dtype))
    with backend.active():
        yield backend


@pytest.fixture(params=BACKENDS, ids="-".join)
def backend(request):
    yield from open_backend(*request.param)


@pytest.fixture(params=[name for name, dtype in BACKENDS if dtype == "float32"])
def sampler(request):
    yield from open_backend(request.param, "float32")
