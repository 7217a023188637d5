import pytest
import torch

from thermo_engine import Engine


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny("qwen3", torch.bfloat16), device="cpu") as engine:
        yield engine
