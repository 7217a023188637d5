"""The peer benchmark's own logic, on workers that report made-up times."""

import math
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import psutil
import pytest

from bench.peers.chart import draw
from bench.peers.measuring import Measurer
from bench.peers.peer import ENGINE, Peer
from bench.peers.processes import PeerProcesses, Process
from bench.peers.results import Entry, Results
from bench.peers.table import markdown, ratios
from bench.peers.workers.protocol import TAU_GRID, Order, Pace, run_one_tau
from bench.peers.workloads import FASTEST, Workload

CONDITIONS = {"processor": "Abacus", "threads": 1}
SMALL = Workload("W", "small", "owner/model", 8, 2, 5, 1, {FASTEST: 1.5})


class StandIns(PeerProcesses):
    """Starts the worker of made-up times in place of every engine."""

    def _command(self, peer, module):
        return [sys.executable, "-m", "tests.bench.stand_in"]

    def _variables(self, peer):
        return super()._variables(replace(peer, name=ENGINE))


@pytest.fixture
def measure(tmp_path):
    (tmp_path / "weights/model").mkdir(parents=True)

    def measure(peers, repeats=2, limit=30):
        results = Results(tmp_path / "results.json", CONDITIONS)
        results.workloads["W"] = SMALL
        stages = {
            name: (tuple({"dtype": each} for each in dtypes),) for name, dtypes in ({ENGINE: "1"} | peers).items()
        }
        children = set(psutil.Process().children())
        with closing(StandIns(tmp_path, 1, "cpu")) as processes:
            chosen = [Peer(name, "", each) for name, each in stages.items()]
            Measurer(processes, results, chosen, repeats, limit).workload(SMALL)
        assert set(psutil.Process().children()) <= children
        return Results(tmp_path / "results.json")

    return measure


def test_each_peer_gets_its_fastest_setting_and_a_far_slower_one_runs_once(measure):
    results = measure({"near": ["4", "broken", "2"], "far": ["9"]})
    entries = results.entries["W"]
    assert entries["near"].trials == {"4": 0.25, "broken": "ImportError: no kernels for this CPU", "2": 0.5}
    assert {name: entry.seconds for name, entry in entries.items()} == {ENGINE: [10, 10], "near": [20, 20], "far": [90]}
    assert "| W | the fastest peer, near | 2.00× | 1.5× | met |" in markdown(results)
    assert "| W | far | 0.1 (measured once) | 9.00× |" in markdown(results)


def test_a_setting_is_reused_only_at_the_same_batch_size(tmp_path):
    (tmp_path / "weights/model").mkdir(parents=True)
    results = Results(tmp_path / "results.json", CONDITIONS)
    peer = Peer("peer", "", (({"dtype": "4"}, {"dtype": "2"}),), slow_to_load=True)
    workloads = [
        SMALL,
        replace(SMALL, name="longer", new_tokens=9),
        replace(SMALL, name="wider", traces=4),
    ]
    with closing(StandIns(tmp_path, 1, "cpu")) as processes:
        for workload in workloads:
            results.workloads[workload.name] = workload
            Measurer(processes, results, [peer], 1, 30).workload(workload)
    assert [len(results.entry(each.name, "peer").trials) for each in workloads] == [2, 0, 2]


def test_peers_that_fail_cheat_or_pass_the_limit_are_reported(measure, tmp_path):
    results = measure({"a": ["broken"], "b": ["short"], "c": ["hangs"]}, limit=0.4)
    table = markdown(results)
    assert "| W | a | cannot run: ImportError: no kernels" in table
    assert "| W | b | cannot run: it made 2 tokens in 2 traces, not 2 in each of 2" in table
    assert "| W | c | under 11.1 (stopped after 1 s)" in table
    draw(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_second_run_measures_only_what_is_missing_and_takes_turns(measure, monkeypatch, tmp_path):
    measure({"peer": ["2"]}, repeats=1)
    turns, run = [], Process.run

    def watched(process, order, seconds):
        outcome = run(process, order, seconds)
        if order.new_tokens == SMALL.new_tokens:
            turns.append((outcome.seconds, order.prompts))
        return outcome

    monkeypatch.setattr(Process, "run", watched)
    assert measure({"peer": ["2"]}, repeats=3).entries["W"]["peer"].seconds == [20] * 3
    seconds, prompts = zip(*turns, strict=True)
    assert seconds == (20, 10, 10, 20)
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3]
    with pytest.raises(SystemExit, match="threads 1, not 2"):
        Results(tmp_path / "results.json", CONDITIONS | {"threads": 2})


@pytest.mark.parametrize(
    ("peers", "verdict"),
    [
        ({"a": Entry(seconds=[12, 14, 90]), "b": Entry(seconds=[40])}, "**missed**"),
        ({"a": Entry(at_least=12)}, "unknown"),
        ({"a": Entry(seconds=[20]), "thermo-engine-int8": Entry(seconds=[5])}, "met"),
        ({"a": Entry(at_least=20), "b": Entry(error="no")}, "met, without b"),
        ({"b": Entry(error="no")}, "unknown"),
    ],
)
def test_a_verdict_claims_no_more_than_was_measured(tmp_path, peers, verdict):
    results = Results(tmp_path / "results.json", CONDITIONS)
    results.workloads["W"], results.entries["W"] = SMALL, {ENGINE: Entry(seconds=[10]), **peers}
    assert [ratio.verdict for ratio in ratios(results)] == [verdict]


class Patched:
    """A peer whose patched attention scale acts only in the phases that `acts` names."""

    def __init__(self, acts):
        self.acts, self.tau, self.batches = acts, 1.0, []

    def set_tau(self, tau):
        self.tau = tau

    def generate(self, prompt, traces, new_tokens, pace):
        self.batches.append((self.tau, traces))
        return [new_tokens] * traces

    def sampled_logprob(self, prompt, new_tokens):
        phases = {"prefill": len(prompt) > 1, "decode": new_tokens > 1}
        return -math.sqrt(self.tau if any(phases[phase] for phase in self.acts) else 1)


def test_the_same_job_runs_each_tau_and_refuses_a_patch_that_does_nothing():
    order, peer = Order([[1, 2]], 110, 3, same_job=True), Patched(acts=["prefill", "decode"])
    assert run_one_tau(peer, order).lengths == [3] * 110
    assert (peer.batches, peer.tau) == ([(tau, 10) for tau in TAU_GRID], 1)
    for acts, fails in ([], "prefill"), (["decode"], "prefill"), (["prefill"], "decode"):
        with pytest.raises(RuntimeError, match=f"did not change the output of {fails}"):
            run_one_tau(Patched(acts), order)


def test_a_file_from_version_0_1_is_taken_up_again(measure, tmp_path):
    shutil.copyfile(Path(__file__).with_name("peers_v1.json"), tmp_path / "results.json")
    entries = measure({"peer": ["9"]}, repeats=2).entries["W"]
    assert (entries["peer"].setting, entries["peer"].seconds) == ({"dtype": "2"}, [20, 20])


@pytest.mark.parametrize(
    ("steps", "stops"),
    [([2] * 100, True), ([60] + [0.3] * 99, False), ([1.05] * 100, True), ([0.5] * 90 + [9] * 10, False)],
    ids=["slow", "a long prefill", "just over", "nearly done"],
)
def test_a_peer_is_stopped_only_when_its_pace_must_pass_the_limit(steps, stops):
    pace = Pace(100, limit=100, clock=accumulate(steps, initial=0).__next__)
    assert any(pace.should_stop() for _ in steps) == stops


@pytest.mark.parametrize(
    ("prompt", "at_full_length", "kv"), [(2048, 1, "split"), (2048, 3, "unified"), (8, 3, "split")]
)
def test_a_unified_cache_must_win_at_full_length(tmp_path, monkeypatch, prompt, at_full_length, kv):
    def trial(self, peer, workload, setting, patience):
        return float(2 if setting["kv"] == "split" else 9 if workload.trial_tokens == 1 else at_full_length), 1

    monkeypatch.setattr(Measurer, "_trial", trial)
    results = Results(tmp_path / "results.json", CONDITIONS)
    peer = Peer("peer", "", (({"kv": "split"}, {"kv": "unified"}),))
    Measurer(None, results, [peer], repeats=0, limit=1).workload(replace(SMALL, prompt_tokens=prompt))
    assert results.entries["W"]["peer"].setting == {"kv": kv}
