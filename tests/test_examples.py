"""Every example runs, on a tiny checkpoint in place of its default model."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted(Path(__file__).parents[1].glob("examples/*.py"))
# The arguments after the model, and the whole output.
EXPECTED = {
    "evaluate_own_file": ([], r"rs: Pass@1 \d+%, Pass@10 \d+%\nats: .*\n"),
    "gated_tau": (
        ["10"],
        r"In one trace, the gate let τ act on [1-9]\d* of \d+ tokens\.\nconstant: .*\ngated: .*\n"
        r"gated against constant: [-+][\d.]+ points \(95% interval [-+][\d.]+ to [-+][\d.]+\)\nVerdict: .*\n",
    ),
    "plot_tau": ([], r"Wrote tau\.png\n"),
    "own_vote": ([], r"(\w+: \d+ traces, .*\n)*Weighted: \w+\. Majority: \w+\.\n"),
    "search_head_map": (["2"], r"(round \d: -\d.*\n){2}On unseen problems it gains [-+]\d.*\n"),
    "per_head_tau": ([], r"(head \d: KL (?!0\.0000)\d+\.\d+ .*\n){6}"),
    "sweep_and_vote": ([], r"(τ [01]\.\d\d, sample [01]: (?s:.*?) tokens\)\n){22}Answer: .*\n"),
}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs(example, tiny, tmp_path, monkeypatch, capsys):
    arguments, output = EXPECTED[example.stem]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(example), str(tiny("llama")), *arguments])
    runpy.run_path(str(example), run_name="__main__")
    assert re.fullmatch(output, capsys.readouterr().out)
