"""Admission and early-stop launching, driven by known lengths and answers."""

from dataclasses import replace

import pytest

from bench.scheduling import MODEL, card, read_recordings, simulate
from bench.simulation import Device, SimulatedLoop
from thermo_engine.checkpoint import open_checkpoint
from thermo_engine.voting import Equivalence

CHECKPOINT = open_checkpoint(MODEL, random_weights=True)
ROOMY = Device(cache_tokens=10_000, weight_tokens=10_000, step_tokens=64, most_traces=256, busy_traces=128)


def run(device, calls, early_stop):
    with Equivalence("math") as equivalence:
        return simulate(SimulatedLoop(device, CHECKPOINT, equivalence), calls, early_stop, 2, equivalence)


def test_the_counts_of_a_sweep_that_fits():
    tally = run(ROOMY, [[[(20, "1")] * 110]], "off").tally
    assert (tally.generated, tally.recomputed, tally.steps) == (2200, 0, 21)


def test_a_cache_that_is_outgrown_shows_as_recomputation():
    tally = run(replace(ROOMY, cache_tokens=100), [[[(20, "1")] * 110]], "off").tally
    assert tally.generated == 2200
    assert tally.recomputed > 0


@pytest.mark.parametrize(("weight_tokens", "launched"), [(10_000, 110), (300, 30), (10, 12)])
def test_spare_traces_launch_only_while_they_are_small_beside_the_weights(weight_tokens, launched):
    figures = run(replace(ROOMY, weight_tokens=weight_tokens), [[[(20, "1")] * 110]], "confident")
    assert (figures.replayed, figures.tally.generated) == (4 * 20, launched * 20)


@pytest.mark.parametrize("gibibytes", [24, 80])
def test_most_of_the_saving_survives_on_recorded_traces(shared, gibibytes):
    recordings = read_recordings(shared / "data/traces/votes_qwen3.jsonl", 512, seed=2)[::3]
    figures = run(card(gibibytes, CHECKPOINT, 512), [[each] for each in recordings], "confident")
    assert figures.tally.recomputed < 0.05 * figures.tally.generated
    assert figures.surviving >= 0.8
