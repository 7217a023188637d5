"""What `bench` counts. How fast it was is no test's business."""

import json
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from tests.tiny import load_reference
from thermo_engine import InputError
from thermo_engine.api.client import EngineClient
from thermo_engine.api.config import EngineConfig
from thermo_engine.cli import app
from thermo_engine.profiling import by_kind, time_run

SMALL = ["--prompt-tokens=20", "--max-tokens=4", "--tau=0.9,1.1", "-n2", "--repeats=2", "--kv-cache=8MiB"]


@pytest.fixture(autouse=True)
def short_ceilings(monkeypatch):
    monkeypatch.setattr("thermo_engine.profiling._BURSTS", 1)
    monkeypatch.setattr("thermo_engine.profiling._MAX_BYTES", 1 << 20)


def bench(tiny, *flags):
    return CliRunner().invoke(app, ["bench", "-m", str(tiny("qwen3")), *SMALL, *flags])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_work_counted_is_what_torch_counts_for_transformers(tiny):
    model = load_reference(tiny("qwen3"))
    model.set_attn_implementation("eager")
    past = model(torch.arange(20).repeat(3, 1)).past_key_values
    with FlopCounterMode(display=False) as counter:
        for _ in range(4):
            model(torch.zeros(3, 1, dtype=torch.long), past_key_values=past)
    counts = counter.get_flop_counts()
    angles = sum(sum(ops.values()) for name, ops in counts.items() if name.endswith("rotary_emb"))
    with EngineClient(tiny("qwen3"), EngineConfig(device="cpu", kv_cache="8MiB")) as engine:
        run = time_run(engine, list(range(20)), tau=[0.9, 1, 1.1], max_tokens=5)
    assert (run.steps, run.tokens, run.generated_tokens) == (4, 12, 15)
    assert run.matmul_flops == counts["Global"][torch.ops.aten.mm]
    assert run.attention_flops == counts["Global"][torch.ops.aten.bmm] - angles


def test_each_kind_of_kernel_is_timed(tiny):
    report = json.loads(bench(tiny, "--device=cpu", "--json").stdout)
    parts = report["step_seconds_by_operation"]
    assert all(parts[kind] > 0 for kind in ("matmul", "attention", "sampling", "norms and RoPE", "Python"))
    assert report["peak_bytes"]["process"] > report["peak_bytes"]["kv_in_use"] > 0


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_it_prints_a_report(tiny, backend):
    result = bench(tiny, "--backend", backend)
    assert result.exit_code == 0
    assert all(text in result.stdout for text in ("2 τ, 2 samples", "decode tokens/s", "GFLOP/s", "Peak memory"))
    assert ("attention" in result.stdout) == (backend == "auto")


@pytest.mark.parametrize("kernel", ["nvjet_sm90_tss_64x64", "sm90_xmma_gemm_bf16"])
def test_the_time_of_cublas_counts_as_matmul(kernel):
    assert by_kind({kernel: 2, "Memcpy HtoD": 1})["matmul"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--prompt-tokens=1000000000"], "the model holds"), (["--kv-cache=64KiB", "--max-tokens=300"], "--kv-cache")],
)
def test_what_cannot_fit_is_refused(tiny, flags, message):
    error = bench(tiny, *flags).exception
    assert isinstance(error, InputError)
    assert message in str(error)


def test_traces_that_had_to_wait_are_mentioned(tiny):
    assert "waited" not in bench(tiny).stderr
    assert "of the 128 traces; the rest waited" in bench(tiny, "-n64", "--kv-cache=256KiB").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="macOS grows its swap")
def test_weights_larger_than_memory_are_refused_before_any_is_made(tiny, tmp_path):
    config = json.loads((tiny("qwen3") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_size": 1 << 16, "intermediate_size": 1 << 24}))
    result = CliRunner().invoke(app, ["bench", "-m", str(tmp_path), "--random-weights", "--device=cpu", *SMALL])
    assert "the weights need" in str(result.exception)
