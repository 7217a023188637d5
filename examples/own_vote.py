"""A vote with your own extractor and weights: `python own_vote.py [MODEL]`."""

import re
import sys

from thermo_engine import Engine, vote

QUESTION = "Which planet is the largest? Answer in one sentence."
PLANETS = re.compile("Mercury|Venus|Earth|Mars|Jupiter|Saturn|Uranus|Neptune")


def first_planet(text):
    return match[0] if (match := PLANETS.search(text)) else None


def certainty(trace):
    """A trace counts for more, the lower the entropy at its most doubtful token."""
    return 1 / (1 + max(trace.decoding_entropy))


with Engine(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    result = engine.generate(
        QUESTION, n=2, max_tokens=32, seed=0, decoding_entropy=True, task="text", extract=first_planet, weight=certainty
    )

for pool in result.vote.tally:
    print(f"{pool.answer}: {pool.count} traces, {pool.share:.0%} of the weight")
# The same answers can vote again by another rule, with no model.
majority = vote([trace.answer for trace in result.traces], task="text")
print(f"Weighted: {result.vote.answer}. Majority: {majority.answer}.")
