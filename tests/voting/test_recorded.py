"""The figures of docs/voting.md, on other people's recorded model outputs."""

import pytest

from bench.voting import SHUFFLES, WORKED_SOLUTIONS, agreement, savings, vote_sets


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "data" / "traces"


@pytest.fixture(scope="module")
def math500(folder, maths):
    return savings(vote_sets(folder)["MATH-500"], maths, [None])


def test_grading_agrees_with_the_labels_of_worked_solutions(folder, maths):
    found = agreement(folder, WORKED_SOLUTIONS, maths)
    assert found.rows == 3835
    assert found.agreed / found.rows >= 0.995


def test_grading_beats_math_verify_on_awkward_pairs(folder, maths):
    found = agreement(folder, ["answer_pairs"], maths)
    assert found.agreed > 240
    assert found.false_matches <= 2


def test_early_stop_on_aime_and_hmmt(folder, maths):
    found = savings(vote_sets(folder)["Qwen3-1.7B"], maths, range(SHUFFLES))
    assert found["exact"].same_answer == found["exact"].votes == 54 * SHUFFLES
    assert found["exact"].factor >= 1.5
    assert found["confident"].same_answer > 0.98 * found["confident"].votes
    assert found["confident"].factor >= 2.5


def test_early_stop_on_math500(math500):
    assert math500["exact"].same_answer == 900
    assert math500["exact"].factor >= 3.5
    assert math500["confident"].same_answer > 0.98 * 900
    assert math500["confident"].factor == pytest.approx(11.9, abs=0.05)


@pytest.mark.xfail(strict=True, reason="the saving is 11.9×, just short of the goal")
def test_confident_saves_twelvefold_on_math500(math500):
    assert math500["confident"].factor >= 12
