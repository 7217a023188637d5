"""Plain sampling against the τ sweep on a file of your own: `python evaluate_own_file.py [MODEL]`.

The run is kept in runs/example. Starting this again resumes it, and `thermo-engine report runs/example` shows it all.
"""

import sys
from pathlib import Path

from thermo_engine import evaluate

report = evaluate(
    Path(__file__).with_name("problems.jsonl"),
    sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct",
    out="runs/example",
    methods="rs,ats",
    n=1,
    max_tokens=64,
    seed=0,
)
for row in report.tables["pass_at_k"]:
    print(f"{row['method']}: Pass@1 {row['pass_at_1']:.0%}, Pass@10 {row['pass_at_10']:.0%}")
