from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.engine.simulation import Simulation, alone

SWEEP = [0.9 + 0.02 * i for i in range(11)]


class Traffic(RuleBasedStateMachine):
    """Random submits and cancels on a small cache. Every trace must get the tokens that it would get alone."""

    @initialize(
        pages=st.integers(9, 40),
        budget=st.integers(1, 20),
        most=st.integers(1, 12),
        idle=st.integers(0, 30),
        overlap=st.booleans(),
    )
    def start(self, pages, budget, most, idle, overlap):
        self.most = most
        self.engine = Simulation(pages, step_tokens=budget, most_traces=most, most_idle=idle, overlap=overlap)

    @rule(
        shared=st.integers(0, 13),
        own=st.lists(st.integers(1, 2), min_size=1, max_size=5),
        taus=st.lists(st.sampled_from([0.9, 1.0, 1.1]), min_size=1, max_size=3),
        n=st.integers(1, 4),
        max_tokens=st.integers(1, 19),
        start=st.none() | st.integers(0, 24),
        caller=st.integers(0, 2),
    )
    def submit(self, shared, own, taus, n, max_tokens, start, caller):
        self.engine.submit([7] * shared + own, taus, n, max_tokens, start, caller=caller)

    @precondition(lambda self: self.engine.busy)
    @rule(steps=st.integers(1, 12))
    def step(self, steps):
        for _ in range(steps):
            if self.engine.busy:
                self.engine.step()

    @precondition(lambda self: self.engine.busy)
    @rule(data=st.data())
    def cancel(self, data):
        data.draw(st.sampled_from([t for t in self.engine.traces if not t.finish_reason])).finish_reason = "cancelled"
        self.engine.scheduler.drop_finished()

    @invariant()
    def pages_are_accounted_for(self):
        pool, scheduler = self.engine.pool, self.engine.scheduler
        held = Counter(page for sequence in scheduler.running for page in sequence.pages)
        assert all(pool.holders(page) == held[page] for page in range(pool.touched))
        assert pool.in_use == len(held)
        assert not any(sequence.pages for sequence in scheduler.waiting)
        assert sum(len(sequence.traces) for sequence in scheduler.running) <= self.most

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        self.engine.finish()
        assert self.engine.pool.in_use == 0
        for trace in self.engine.traces:
            assert trace.finish_reason
            assert trace.tokens == alone(trace)[: len(trace.tokens) if trace.finish_reason == "cancelled" else None]


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=300, stateful_step_count=25)


def test_a_sweep_computes_and_stores_its_prompt_once():
    engine = Simulation(1000, page_size=16, step_tokens=64)
    request = engine.submit(range(1, 251), SWEEP, 10, max_tokens=5)
    engine.finish()
    assert request.prefill_tokens == 249 + 11
    assert engine.peak <= 15 + 110


def test_tau_from_the_prompt_takes_one_prefill_for_each_tau():
    engine = Simulation(1000)
    request = engine.submit(range(1, 31), SWEEP, 10, max_tokens=2, start=0)
    engine.finish()
    assert request.prefill_tokens == 11 * 30


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    engine = Simulation(1000, step_tokens=512)
    requests = [engine.submit([*range(1, 41), last], [1.0], 1, max_tokens=2) for last in range(5)]
    engine.finish()
    assert [request.prefill_tokens for request in requests] == [41, 1, 1, 1, 1]


def test_traces_share_a_row_until_their_tokens_differ():
    engine = Simulation(1000)
    engine.submit([1, 2, 3], [1.1], 20, max_tokens=6, stop_ids=())
    engine.finish()
    assert engine.rows == 3 + len({tuple(trace.tokens[:length]) for trace in engine.traces for length in range(1, 6)})


def test_traces_of_known_length_are_admitted_so_that_none_is_preempted():
    engine = Simulation(60)
    engine.submit(range(1, 21), SWEEP, 4, max_tokens=40, stop_ids=())
    engine.finish()
    assert engine.scheduler.preemptions == 0
    assert engine.peak >= 50


@pytest.mark.parametrize("overlap", [False, True])
def test_traces_that_outgrow_the_estimate_are_preempted_and_resume(overlap):
    engine = Simulation(30, overlap=overlap)
    engine.submit(range(1, 10), SWEEP, 2, max_tokens=60, stop_ids=(99,))
    engine.finish()
    assert engine.scheduler.preemptions > 0
    assert (engine.launched_ahead > 100) == overlap
    assert all(trace.tokens == alone(trace) for trace in engine.traces)


@pytest.mark.parametrize("limit", [{"pages": 10_000, "most_traces": 20}, {"pages": 300}], ids=["places", "pages"])
def test_a_large_sweep_does_not_starve_a_small_request(limit):
    engine = Simulation(**limit)
    engine.submit(range(1, 10), SWEEP, 10, max_tokens=60, stop_ids=(), caller="large")
    for _ in range(20):
        engine.step()
    engine.submit([3, 4], [1.0], 4, max_tokens=20, stop_ids=(), caller="small")
    for _ in range(21):
        engine.step()
    assert [bool(trace.finish_reason) for trace in engine.traces] == [False] * 110 + [True] * 4


def test_memory_follows_the_pages_in_use_over_many_prompts():
    engine = Simulation(10_000, most_idle=8)
    for first in range(50):
        engine.submit([first, *range(30)], [1.0], 2, max_tokens=4)
        engine.finish()
    assert engine.pool.touched <= engine.peak + 9


@pytest.mark.parametrize("max_tokens", [24, 40])
def test_a_trace_may_be_displaced_and_readmitted_while_its_token_is_in_flight(max_tokens):
    engine = Simulation(45, overlap=True)
    engine.submit([1], SWEEP[:3], 1, 40, stop_ids=(), caller="long")
    engine.submit([2], SWEEP[:3], 1, 12, stop_ids=(), caller="short")
    for _ in range(3):
        engine.step()
    engine.submit([3], [1], 1, max_tokens, stop_ids=(), caller="newcomer")
    engine.finish()
    assert engine.scheduler.preemptions > 0
    assert all(trace.tokens == alone(trace) for trace in engine.traces)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_does_not_walk_the_queue(overlap, monkeypatch):
    engine = Simulation(1000, most_traces=4, overlap=overlap)
    for first in range(30):
        engine.submit([first], [1.0], 1, max_tokens=3)
    monkeypatch.setattr(engine.scheduler.waiting, "keep", lambda _: pytest.fail("a long queue would slow every step"))
    engine.finish()
    assert all(trace.tokens == alone(trace) for trace in engine.traces)


def test_a_trace_displaced_while_its_last_token_is_in_flight_leaves_the_queue():
    engine = Simulation(100, most_traces=3, overlap=True)
    engine.submit([1], SWEEP[:3], 1, 4, stop_ids=(), caller="first")
    for _ in range(4):
        engine.step()
    engine.submit([3], [1], 1, 8, stop_ids=(), caller="newcomer")
    engine.step()
    assert engine.scheduler.preemptions == 1
    assert all(trace.finish_reason for trace in engine.traces[:3])
    assert not list(engine.scheduler.waiting)
