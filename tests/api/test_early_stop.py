import random

import pytest

from tests.scripted import script_replies


def generate(engine, **options):
    result = engine.generate("Hi", **options)
    assert engine._client.core.scheduler.pool.in_use == 0
    return result


@pytest.mark.parametrize("early_stop", ["exact", "confident"])
def test_an_easy_problem_never_starts_its_high_traces(engine, monkeypatch, early_stop):
    script_replies(monkeypatch, lambda index: ["\\boxed{0.5}", "\\boxed{\\frac12}"][index % 2])
    full, early = generate(engine, n=10), generate(engine, n=10, early_stop=early_stop)
    assert (early.vote.answer, early.vote.route) == (full.vote.answer, "easy")
    assert early.usage.generated_tokens < full.usage.generated_tokens / 2
    assert all((t.finish_reason, t.token_ids) == ("cancelled", []) for t in early.traces if t.tau > 0.99)


@pytest.mark.parametrize("early_stop", ["exact", "confident"])
def test_running_traces_are_cancelled_once_they_cannot_matter(engine, monkeypatch, early_stop):
    script_replies(monkeypatch, lambda index: "wait " * (0 if index < 5 else 1000) + "\\boxed{7}")
    result = generate(engine, early_stop=early_stop, max_tokens=4000)
    assert result.vote.answer == "7"
    assert all(t.finish_reason == "cancelled" and 0 < len(t.token_ids) < 2000 for t in result.traces[5:])


@pytest.mark.parametrize("seed", range(6))
def test_exact_gives_the_full_vote_whatever_finishes_first(engine, monkeypatch, seed):
    draw = random.Random(seed)
    answers = ["no idea", *(f"\\boxed{{{number}}}" for number in range(2 + seed))]
    replies = ["hm " * draw.randrange(12) + draw.choice(answers) for _ in range(55)]
    script_replies(monkeypatch, replies.__getitem__)
    full = generate(engine, n=5).vote.answer
    assert [r.vote.answer for r in engine.generate_many(["a"] * 20, n=5, early_stop="exact")] == [full] * 20


def test_confident_is_not_swayed_by_short_traces(engine, monkeypatch):
    script_replies(monkeypatch, lambda index: "wait " * 10 + "\\boxed{1}" if index % 10 < 2 else "\\boxed{2}")
    assert generate(engine, n=10, early_stop="confident").vote.answer == "1"


def test_results_come_in_the_order_of_the_prompts(engine):
    prompts = {f"q{i}": [5 + i] * (60 - i) for i in range(40)}
    results = engine.generate_many(prompts, max_tokens=20, seed=0, vote="none")
    assert [(result.id, result.prompt, result.vote) for result in results] == [
        (*item, None) for item in prompts.items()
    ]
