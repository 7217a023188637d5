"""The GPU benchmark's own logic, at a size that any machine can run."""

import pytest
import torch

from bench import gpu_check
from bench.gpu import Bench


@pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` runs it at full size")
def test_every_section_runs(tiny, monkeypatch):
    monkeypatch.setattr("triton.testing.do_bench", lambda call, **_: call() is not None)
    bench = Bench(str(tiny("qwen3")), traces=2, keys=16, tokens=2, repeats=1, dtype=torch.float16)
    bench.backend.capture = lambda call: call
    assert {"copy GB/s", "ours GB/s", "cuDNN", "gain from sharing"} <= bench.attention().keys()
    assert len(bench.sampling()) == 4
    bench.dtype = torch.float32
    assert bench.engine()["speed over transformers'"] > 0


def test_the_check_goes_on_after_a_failure_and_a_hang(tmp_path):
    parts = [
        ("hangs", ["timeit", "import time; time.sleep(60)"], 1),
        ("fails", ["no_such_module"], 20),
        ("works", ["platform"], 20),
    ]
    assert gpu_check.main(tmp_path / "report.md", parts) == 1
    report = (tmp_path / "report.md").read_text()
    assert all(text in report for text in ("hangs: FAILED: still", "fails: FAILED", "No module named", "works: ok"))
    assert sum(seconds for *_, seconds in gpu_check.PARTS) < 8 * 60
