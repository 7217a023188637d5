"""The graph logic. With a GPU the graphs are real; without one they are recorded and replayed on the CPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from tests.gpu import recording
from tests.gpu.dry_run import dry_runner, dry_sweeps
from thermo_engine import Engine, ThermoError
from thermo_engine.checkpoint import open_checkpoint
from thermo_engine.engine.graphs import Graphs
from thermo_engine.kernels.gpu import backend as gpu
from thermo_engine.kernels.gpu.backend import TritonBackend
from thermo_engine.kernels.selfcheck import check_kernels
from thermo_engine.kernels.transfer import Parcel

GPU = torch.cuda.is_available()
OPTIONS = {"max_tokens": 5, "ignore_eos": True, "seed": 0, "logprobs": True, "vote": "none"}


@pytest.fixture(autouse=True)
def graphs_anywhere(monkeypatch):
    if not GPU:
        monkeypatch.setattr(TritonBackend, "graph_sizes", (2, 4))
        monkeypatch.setattr(TritonBackend, "capture", staticmethod(recording.capture))


def sweeps(engine):
    """Batches of 1, 3 and 2 rows, across a page's end, with new τ and new pages each time."""
    requests = [([7] * 14, 0.7), ([8, 9], [0.6, 1.0, 1.5]), ([10] * 17, [1.3, 0.8])]
    return [trace for prompt, tau in requests for trace in engine.generate(prompt, tau=tau, **OPTIONS).traces]


def test_graphs_give_what_eager_decoding_gives_and_are_captured_once(tiny, monkeypatch):
    with Engine(tiny("llama"), backend="triton", kv_cache="8MiB") as engine:
        replays, prepare = [], Graphs.prepare
        monkeypatch.setattr(TritonBackend, "capture", None)
        monkeypatch.setattr(Graphs, "prepare", lambda *args: replays.append(prepare(*args)) or replays[-1])
        replayed = sweeps(engine)
        assert sum(replay is not None for replay in replays) >= 12
        monkeypatch.setattr(Graphs, "prepare", lambda *_: None)
        for graph, eager in zip(replayed, sweeps(engine), strict=True):
            assert graph.token_ids == eager.token_ids
            assert graph.logprobs == pytest.approx(eager.logprobs, abs=1e-4)


def test_padding_writes_to_no_page(tiny, monkeypatch):
    new_cache = TritonBackend.new_cache
    monkeypatch.setattr(TritonBackend, "new_cache", lambda *args: new_cache(*args).fill_(torch.nan))
    with Engine(tiny("llama"), backend="triton", kv_cache="1MiB") as engine:
        engine.generate([5, 6, 7], tau=1, **OPTIONS)
        written = ~engine._loop.runner._cache.isnan().cpu()
    assert written.any(dim=(0, 2, 3, 5)).nonzero().tolist() == [[0, slot] for slot in range(3 + 4)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("stale", [None, 3, 4, 6], ids=["none", "positions", "tau", "bounds"])
def test_the_self_check_catches_an_input_that_is_not_refilled(tiny, monkeypatch, stale):
    refill = Parcel.refill

    def forgetful(self, arrays):
        first = vars(self).setdefault("first", arrays)
        refill(self, [first[index] if index == stale else values for index, values in enumerate(arrays)])

    monkeypatch.setattr(Parcel, "refill", forgetful)
    backend = TritonBackend(torch.device("cuda" if GPU else "cpu"), torch.float32)
    backend.graph_sizes = (24,)
    (finding,) = check_kernels(backend, open_checkpoint(tiny("qwen2")).config, only="graph replay")
    assert finding.passed == (stale is None)
    assert "relative error" in finding.detail


def test_a_step_that_outgrows_the_graphs_buffers_runs_eagerly(tiny, monkeypatch):
    with Engine(tiny("llama"), backend="reference", kv_cache="1MiB") as engine:
        expected = engine.generate([7] * 5, tau=[0.7, 1, 1.2], **OPTIONS)
    monkeypatch.setattr(gpu, "MOST_PARTS", 2)
    with Engine(tiny("llama"), backend="triton", kv_cache="1MiB") as engine:
        found = engine.generate([7] * 5, tau=[0.7, 1, 1.2], **OPTIONS)
    assert [trace.token_ids for trace in found.traces] == [trace.token_ids for trace in expected.traces]


class OnlyOnTheDevice(TorchDispatchMode):
    def __init__(self, uploads):
        super().__init__()
        self.allowed = {torch.ops.aten._to_copy, torch.ops.aten.copy_} if uploads else set()
        self.uploads = uploads

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        assert not (isinstance(out, torch.Tensor) and out.nbytes > 400e6 and out is not args[0] and not func.is_view), (
            f"{func} is too large"
        )
        places = {leaf.device.type for leaf in tree_leaves((args, kwargs, out)) if isinstance(leaf, torch.Tensor)}
        assert places == {"meta"} or (self.uploads and (places == {"cpu"} or func.overloadpacket in self.allowed)), func
        return out


@pytest.fixture
def launches(monkeypatch):
    """Kernels are not run, but every tensor that they are given must be on the device, and contiguous."""
    names = []

    def launch(kernel, *args, **_):
        assert all(arg.is_meta and arg.is_contiguous() for arg in args if isinstance(arg, torch.Tensor)), kernel
        names.append(kernel.fn.__name__)

    for kind in (InterpretedFunction, JITFunction):
        monkeypatch.setattr(kind, "run", launch)
    return names


def capture_on_the_device(compute):
    with OnlyOnTheDevice(uploads=False):
        out = compute()
    return lambda: out


@pytest.mark.parametrize("model", ["qwen3-1.7b", "r1-1.5b"])
def test_a_step_never_waits_for_the_device_and_leaves_no_tensor_on_the_host(launches, monkeypatch, model):
    runner, downloads = dry_runner(model, torch.bfloat16, capture_on_the_device), []
    monkeypatch.setattr("thermo_engine.kernels.transfer.download", downloads.append)
    with OnlyOnTheDevice(uploads=True):
        steps = dry_sweeps(runner)
    assert len(downloads) == steps
    assert {"attend_tiles", "sample_rows"} <= set(launches)


@pytest.mark.parametrize(
    "fault", [lambda x: x * float(x.sum()), lambda x: x[torch.tensor([0])]], ids=["a host sync", "a host tensor"]
)
def test_those_faults_are_caught_inside_a_capture(launches, monkeypatch, fault):
    monkeypatch.setattr(TritonBackend, "embed", lambda _, tokens, matrix: fault(matrix[0][tokens].float()))
    with pytest.raises((RuntimeError, AssertionError), match=r"meta|aten\."):
        dry_runner("qwen3-0.6b", torch.bfloat16, capture_on_the_device)


def test_running_out_of_memory_gives_advice(tiny, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with Engine(tiny("llama"), backend="triton", kv_cache="1MiB") as engine:
        monkeypatch.setattr(TritonBackend, "sample", fail)
        with pytest.raises(ThermoError, match=r"out of memory.*--kv-cache"):
            engine.generate([5])
    monkeypatch.setattr(TritonBackend, "pack", fail)
    with pytest.raises(ThermoError, match="smaller model"):
        Engine(tiny("llama"), backend="triton")
