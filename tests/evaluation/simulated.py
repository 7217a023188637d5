"""Run folders with made-up traces, written as the format's documentation says and not by the product.

`python -m tests.evaluation.simulated FOLDER` makes the large one on which the report is timed.
"""

import json
import random
import sys
from pathlib import Path

TAUS = [round(0.9 + 0.02 * step, 2) for step in range(11)]


def write_run(folder, problems, reply, *, methods=("rs", "ats"), n=1, taus=TAUS, task="math"):
    """`reply(problem, method, tau, sample)` gives a trace's text, or a dict of its fields."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    swept = [{"tau": tau, "temperature": 0.8} for tau in taus]
    variants = {method: [{"tau": 1.0, "temperature": 0.8}] if method == "rs" else swept for method in methods}
    settings = {"seed": 0, "tau_from": "prompt", "max_tokens": 4096, "ats_taus": taus}
    manifest = {"format_version": 1, "model": "made/up", "revision": None, "random_weights": False, "backend": "cpu"}
    manifest |= {"dtype": "float32", "benchmark": "sums", "task": task, "data_source": "sums.csv", "data_sha256": ""}
    manifest |= {"settings": settings, "n": n, "limit": len(problems), "methods": variants, "created_by": "a test"}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "problems.jsonl").write_text("".join(json.dumps(problem) + "\n" for problem in problems))
    with (folder / "traces.jsonl").open("w") as file:
        for problem in problems:
            for method, own in variants.items():
                for index, variant in enumerate(own):
                    for sample in range(n * len(taus) // len(own)):
                        made = reply(problem, method, variant["tau"], sample)
                        row = {"id": problem["id"], "method": method, "variant": index, "sample": sample, **variant}
                        row |= {"finish_reason": "stop", "n_tokens": 10}
                        print(json.dumps(row | ({"text": made} if isinstance(made, str) else made)), file=file)
    return folder


def sums(count):
    return [{"id": f"p{i}", "prompt": f"{i} + 0?", "gold": str(i), "level": str(i % 5 + 1)} for i in range(count)]


def noisy(seed, words=0):
    """Replies with a few rival answers, spelt in two ways, of which some are cut off. Harder levels miss more."""
    generator = random.Random(seed)
    vocabulary = ["".join(generator.choices("etaoinshrdlu", k=generator.randint(1, 7))) for _ in range(3000)]

    def reply(problem, method, tau, sample):
        wrong = generator.random() < 0.18 * int(problem["level"])
        answer = int(problem["gold"]) + (generator.choice([1, 1, 2, generator.randint(3, 40)]) if wrong else 0)
        tokens = int((words or 100) * tau * generator.uniform(0.5, 1.5))
        text = " ".join(generator.choices(vocabulary, k=tokens if words else 0))
        fields = {"n_tokens": tokens, "token_ids": list(range(10_000, 10_000 + (tokens if words else 0)))}
        if generator.random() < 0.08:
            return fields | {"text": text, "finish_reason": "length"}
        return fields | {"text": f"{text} \\boxed{{{answer}{generator.choice(['', '.0'])}}}"}

    return reply


if __name__ == "__main__":
    write_run(sys.argv[1], sums(1319), noisy(0, words=1000), methods=["ats"], n=10)
