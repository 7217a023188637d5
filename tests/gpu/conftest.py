from importlib.util import find_spec

import pytest
import torch

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter is slow even at programs that do nothing. With so few, each also has to take several tiles."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("thermo_engine.kernels.gpu.attention.MAX_PROGRAMS", (4, 2))
