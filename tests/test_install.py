"""Without compiled kernels there is a clear message, and never a silently slow engine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from thermo_engine import Engine, ThermoError


def test_a_missing_compiler_fails_the_build_and_says_what_to_install(tmp_path):
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    environment = os.environ | dict.fromkeys(("CC", "CXX"), str(tmp_path / "no-compiler"))
    build = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
    assert build.returncode != 0
    assert "It needs a C++17 compiler" in build.stderr


def test_kernels_that_were_not_built_are_not_replaced_by_the_reference(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "thermo_engine.kernels._cpu", None)
    with pytest.raises(ThermoError, match=r"CPU kernels are not built.*pip install"):
        Engine(tiny("llama"), device="cpu")
