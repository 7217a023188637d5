"""The replay of recorded traces counts what a drafter could really have known."""

import gzip
import json
import random

import pytest

from bench import drafting


def random_tokens(seed, count=400):
    return random.Random(seed).sample(range(100_000), count)


def test_siblings_in_lock_step_cannot_copy_each_others_future():
    trace = random_tokens(0)
    assert drafting.replay_drafter([[trace] * 8], floor=0).tokens_per_step == 1


def test_a_sibling_that_is_behind_is_drafted_from_the_one_ahead_in_its_own_problem_only():
    ahead = random_tokens(0)
    behind = [*range(100_000, 100_050), *ahead[:50]]
    assert drafting.replay_drafter([[ahead], [behind]], floor=0).tokens_per_step == 1
    steps = 500 / drafting.replay_drafter([[ahead, behind]], floor=0).tokens_per_step
    # The 50 copied tokens take one step to begin, and then 49 / 8 at the least.
    assert 400 + 50 + 8 <= round(steps) <= 400 + 50 + 10


def test_vllms_rule_on_a_worked_example():
    # After 1 2 3 4 1 2, it finds "1 2" and drafts 3 4 1. Two are accepted, and 9 is drawn: 7 steps and 10 rows.
    assert drafting.replay_vllm([[[1, 2, 3, 4, 1, 2, 3, 4, 9]]], 2, 5, 3) == pytest.approx((9 / 7, 10 / 7))


def test_the_command_keeps_within_the_rows_that_it_is_given(tmp_path, monkeypatch, capsys):
    phrases, draw = [random_tokens(seed, 6) for seed in range(12)], random.Random(0)
    rows = [{"id": "p", "token_ids": [token for each in draw.choices(phrases, k=80) for token in each]} for _ in "abc"]
    (file := tmp_path / "traces.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))

    def run(max_rows):
        monkeypatch.setattr("sys.argv", ["drafting", str(file), "--json", "--rows", str(max_rows)])
        drafting.main()
        return json.loads(capsys.readouterr().out)

    few, many = run(3), run(8)
    assert 1 < few["tokens_per_step"] <= few["rows_per_step"] <= 3 < many["rows_per_step"] <= 8
    assert few["tokens_per_step"] < many["tokens_per_step"]
    assert all(rule["rows_per_step"] <= 3 for rule in few["vllm_ngram"].values())
