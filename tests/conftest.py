import gc
import os
import signal
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined.
    if find_spec("triton"):
        from tests.kernels import interpreter

        interpreter.speed_up()

# A job that a shell starts in the background ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# These files take longest. Started last, one of them would run on while the other worker has nothing left to do.
SLOWEST = ("gpu/test_compile.py", "gpu/test_engine.py", "api/test_real_weights.py", "test_workers.py", "kernels/")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.removeprefix("tests/").startswith(SLOWEST))
    gc.freeze()  # Otherwise each full collection walks the million objects of torch, transformers and the tests.


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports its frozen objects as leaks.


@pytest.fixture(scope="session")
def shared():
    """Other people's data and model files, which are not ours to ship."""
    if not (folder := os.environ.get("THERMO_REFERENCE_DATA")):
        pytest.skip("needs the folder of reference data in THERMO_REFERENCE_DATA")
    return Path(folder).resolve(strict=True)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a shrunken random checkpoint, made once for each family and dtype."""
    from tests.tiny import make_checkpoint

    return cache(
        lambda family, dtype=torch.float32: make_checkpoint(tmp_path_factory.mktemp(family), family, dtype=dtype)
    )


@pytest.fixture(scope="module", autouse=True)
def cpu_unless_it_tests_the_gpu(request):
    """Elsewhere `--device auto` would take nearly all of a GPU's memory, for tests of what only the CPU promises."""
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_available() and request.path.parent.name not in ("gpu", "kernels"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture
def point_hub_client_at(tmp_path, monkeypatch):
    """Sends the Hub's client to a stand-in on loopback, with an empty cache and no token."""

    def point(url):
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)

    return point
