"""Every kernel, as the engine launches it for the real shapes, compiles for each GPU and fits it."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227}  # The most that one block may use.
BUILDS = {
    "add_norm_rows": 2,  # With and without an update.
    "rotate_heads": 1,
    "attend_tiles narrow": 1,
    "attend_tiles wide": 1,
    "merge_parts": 1,
    "swiglu_blocks": 1,
    "sample_rows": 1,
    "count_tokens": 1,
    "penalise_blocks": 1,
    "store_row_tokens": 1,
}


@pytest.mark.parametrize("arch", SHARED_KIB, ids="sm_{}".format)
def test_kernels_compile_and_fit(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", str(arch)]
    lines = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]).splitlines()
    builds = [json.loads(line) for line in lines]
    models = {(build["model"], build["dtype"]) for build in builds}
    assert len(models) == 6
    for model in models:  # No τ, length or batch size needs a build of its own.
        assert Counter(build["kernel"] for build in builds if (build["model"], build["dtype"]) == model) == BUILDS
    for build in builds:
        assert build["shared"] <= SHARED_KIB[arch] * 1024, build
        if build["dots"] and build["dtype"] == "torch.bfloat16":
            assert build["tensor_cores"], build
            assert build["wide_loads"], build
        if build["kernel"] == "attend_tiles narrow":
            assert build["spilled"] == 0, build
