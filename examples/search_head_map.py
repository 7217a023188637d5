"""Searches for a τ map by `score`, and judges it on unseen problems: `python search_head_map.py [MODEL ROUNDS]`.

Each round scores a population of maps in one batch, and moves to the mean of the best few.
"""

import sys

import numpy as np

from thermo_engine import Engine

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
rounds = int(sys.argv[2]) if sys.argv[2:] else 6
random = np.random.default_rng(0)
pairs = [divmod(number, 90) for number in random.choice(90 * 90, 48, replace=False)]
problems = [(f"What is {a + 10} + {b + 10}?", f"The answer is {a + b + 20}.") for a, b in pairs]
seen, unseen = problems[:12], problems[12:]


def logprobs(engine, problems, maps):
    """[problems, maps]: the log-probability of each right reply."""
    prompts, replies = zip(*problems, strict=True)
    return np.array([score.sum(dim=1).numpy() for score in engine.score(prompts, replies, tau=maps)])


with Engine(model) as engine:
    plain = best = np.ones((engine.layers, engine.heads))
    for number in range(rounds):
        maps = (best + random.normal(0, 0.1, (16, *best.shape))).clip(0.5, 1.7)
        fitness = logprobs(engine, seen, maps).mean(axis=0)
        best = maps[fitness.argsort()[-4:]].mean(axis=0)
        print(f"round {number}: {fitness.max():.3f} nats on the problems searched")
    found, before = logprobs(engine, unseen, [best, plain]).T

gains = found - before
low, high = np.percentile(random.choice(gains, (10_000, len(gains))).mean(axis=1), [2.5, 97.5])
print(f"On unseen problems it gains {gains.mean():+.3f} nats a reply (95% interval {low:+.3f} to {high:+.3f}).")
np.save("head_map.npy", best)  # For `thermo-engine generate --tau head_map.npy`.
