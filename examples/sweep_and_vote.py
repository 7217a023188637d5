"""One question under the paper's 11 attention temperatures, then the vote: `python sweep_and_vote.py [MODEL]`."""

import sys

from thermo_engine import Engine

QUESTION = "What is 12 + 30?"

with Engine(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    result = engine.generate(QUESTION, tau="0.9:1.1:0.02", n=2, max_tokens=96, seed=0)

for trace in result.traces:
    print(f"τ {trace.tau:.2f}, sample {trace.sample}: {trace.answer} ({len(trace.token_ids)} tokens)")
print(f"Answer: {result.vote.answer}. {result.vote.reason}")
