"""Every kernel, as the engine launches it for the real shapes, compiles for each GPU and fits it."""

import json
import os
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # The most that one block may use.
R1, FLOAT32, HYBRID, INT8 = "r1-1.5b:bfloat16", "qwen3-0.6b:float32", "qwen3.5-2b:bfloat16", "qwen3-1.7b:int8"
QWEN = "qwen3-1.7b:bfloat16"
OTHERS = [f"{model}:bfloat16" for model in ("qwen3-0.6b", "hunyuan-1.8b", "smollm2-135m")]
# Compiling is slow. Every shape meets sm_90, and sm_86, which stands for sm_80 and sm_89: it has the same tensor-core
# instructions, and no more shared memory. The rest meet the shapes that need the most. The kernels for attention
# entropy and large key biases (`all`) meet each kind of tensor core once.
CASES = {
    75: [f"{R1}:all", QWEN, HYBRID],
    80: [R1, QWEN],
    86: [f"{R1}:all", f"{FLOAT32}:all", QWEN, HYBRID, INT8, *OTHERS],
    89: [R1, QWEN],
    90: [f"{R1}:all", FLOAT32, QWEN, HYBRID, INT8, *OTHERS],
    100: [f"{R1}:all", QWEN],
    120: [f"{R1}:all", FLOAT32],
}
TILES = ["attend_tiles narrow", "attend_tiles wide"]
BUILDS = Counter(
    [
        *TILES,
        "add_norm_rows",
        "add_norm_rows",  # With and without an update.
        "rotate_heads",
        "merge_parts",
        "swiglu_rows",
        "round_each_row",
        "widen_blocks",
        "widen_blocks",  # For the hidden states, and for the logits.
        "sample_rows",
        "count_tokens",
        "penalise_blocks",
        "store_row_tokens",
    ]
)
FOR_ENTROPY = Counter(["top_entropy", *(f"{tiles} scores" for tiles in TILES)])
FOR_KEY_BIASES = Counter(f"{tiles} biased{mode}" for tiles in TILES for mode in ("", " scores"))
FOR_KEY_BIASES.update(["add_norm_rows", "widen_blocks", "widen_blocks", "rotate_heads"])  # For the unrounded input.
ALL_BUILDS = {f"{FLOAT32}:all": BUILDS + FOR_ENTROPY, f"{R1}:all": BUILDS + FOR_ENTROPY + FOR_KEY_BIASES}
ALL_BUILDS[INT8] = BUILDS + Counter(["spread_queries"])
ALL_BUILDS[HYBRID] = BUILDS + Counter(["convolve_heads", "walk_slabs", "gate_heads", "write_records", "widen_blocks"])


@pytest.mark.slow
def test_kernels_compile_and_fit():
    wanted = defaultdict(list)
    for arch, its_cases in CASES.items():
        for case in its_cases:
            wanted[case, arch < 80].append(arch)  # A GPU with no tensor cores gets other tiles.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    cases = [f"{case}={','.join(map(str, its_archs))}" for (case, _), its_archs in wanted.items()]
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", *cases]
    lines = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]).splitlines()
    builds = [json.loads(line) for line in lines]
    for arch, its_cases in CASES.items():
        for case in its_cases:  # No τ, length or batch size needs a build of its own.
            kernels = Counter(build["kernel"] for build in builds if (build["arch"], build["case"]) == (arch, case))
            assert kernels == ALL_BUILDS.get(case, BUILDS), (arch, case)
    for build in builds:
        assert build["shared"] <= SHARED_KIB[build["arch"]] * 1024, build
        if build["dots"] and build["dtype"] != "float32" and build["arch"] >= 80:
            assert build["tensor_cores"], build
            assert build["wide_loads"], build
        if build["kernel"].startswith("attend_tiles"):  # The order of such a sum would follow the tile's layout.
            assert build["float_sums"] == 0, build
        if build["kernel"] == "merge_parts":  # It has one layout, and shows that the sums are counted.
            assert build["float_sums"] == 2, build
        if build["arch"] < 80 and build["kernel"].endswith("biased scores"):  # Only attention entropy runs it.
            assert build["spilled"] <= 8, build
        elif build["kernel"].startswith(("attend_tiles narrow", "walk_slabs")) or build["arch"] < 80:
            assert build["spilled"] == 0, build
