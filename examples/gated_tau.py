"""τ only after uncertain tokens, against the same τ throughout: `python gated_tau.py [MODEL PROBLEMS]`.

The run is kept in runs/gated. Starting this again resumes it, and `thermo-engine report runs/gated` shows it all.
"""

import sys

import numpy as np

from thermo_engine import Engine, evaluate

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
count = int(sys.argv[2]) if sys.argv[2:] else 30  # An interval needs at least 10 problems.
TAU, GATE = 1.3, 1.0  # The gate is a decoding entropy, in nats.

terms = np.random.default_rng(0).integers(10, 50, (count, 2)).tolist()
problems = [{"problem": f"What is {a} + {b}?", "answer": a + b} for a, b in terms]

with Engine(model) as engine:
    # A gate that is always open or always shut would test nothing, so look at one trace first.
    [trace] = engine.generate(problems[0]["problem"], tau=TAU, tau_gate=GATE, max_tokens=32, seed=0).traces
    print(f"In one trace, the gate let τ act on {len(trace.gated)} of {len(trace.token_ids)} tokens.")

    report = evaluate(
        problems,
        engine,
        out="runs/gated",
        methods={"constant": {"tau": TAU}, "gated": {"tau": TAU, "tau_gate": GATE}},
        tau_from="decode",  # Both methods then read the prompt under τ = 1, and differ only in the reply.
        n=4,
        max_tokens=32,
        seed=0,
    )

for row in report.tables["pass_at_k"]:
    print(f"{row['method']}: {row['pass_at_1']:.1%} of the traces are right")
# Both methods met the same problems, so the interval is of each problem's own difference.
row = next(row for row in report.tables["differences"] if row["metric"] == "Pass@1")
points, low, high = (100 * row[key] for key in ("difference", "difference_low", "difference_high"))
print(f"{row['method']} against {row['baseline']}: {points:+.1f} points (95% interval {low:+.1f} to {high:+.1f})")
print(f"Verdict: {row['verdict']}")
