import json

import pytest

from thermo_engine import analyze
from thermo_engine.analysis.cts import continuations


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Let x be 2.\n\nThen 2x is 4.\n\nWait, x was 3.\n\nSo 2x is 6.", [True, False, True]),
        ("A is 1.\n\nOkay, but wait: is it?\n\n**Alternatively**, use B.\n\nLet’s double-check.", [False] * 3),
        ("The bill is 9.\n\nWaiters get 1.\n\nButter costs 2.\n\nNo one pays.\n\nLet me add.", [True] * 4),
        ("We have\n\n\\[ x = 1 \\]\n\n$$y$$\n\n---\n\nHmm, so y is 1.", [False]),
        ("<think>One.\n\nTwo.</think>Three.\n\nWait.", [True]),
        ("<think>\n\n</think>One.\nActually, two.", [False]),
        ("It is 3.5 in all. However, not that. So 4.", [False, True]),
        ("先算 x。\n\n等等，不对。\n\n所以 x 是 2。", [False, True]),
        ("One step", []),
        ("", []),
    ],
)
def test_worked_cases(text, expected):
    assert continuations(text) == expected


def test_a_file_of_traces_scores_a_hesitant_one_below_a_plain_one(tmp_path):
    plain = "Let x be the width.\n\nThen 2x + 6 = 14.\n\nSo x is 4."
    hesitant = "<think>2x + 6 = 14.\n\nSo x is 5.\n\nWait, 14 − 6 is 8.\n\nSo x is 4.\n\nLet me check.</think>4"
    (file := tmp_path / "traces.json").write_text(json.dumps([{"id": "a", "text": text} for text in (plain, hesitant)]))
    assert [trace["cts"] for trace in analyze("cts", file, out=tmp_path).data["traces"]] == [1, 0.5]


def test_whole_recorded_traces_turn_far_more_than_plain_solutions(shared, tmp_path):
    def scores(*names):
        rows = [json.loads(line) for name in names for line in (shared / f"data/traces/{name}.jsonl").open()]
        whole = [row for row in rows if not row["cut"] and (row["n_chars"] > 5000 or names == ("math_qwen_8x",))]
        (tmp_path / "whole.json").write_text(json.dumps(whole))
        return [trace["cts"] for trace in analyze("cts", tmp_path / "whole.json", out=tmp_path).data["traces"]]

    thinking, plain = scores("aime2025_r1_qwq", "math500_r1_qwq", "gsm8k_r1_qwq"), scores("math_qwen_8x")
    plain = [score for score in plain if score is not None]
    assert len(thinking) >= 20
    assert all(0 < score < 1 for score in thinking)
    assert sum(thinking) / len(thinking) < sum(plain) / len(plain) - 0.1
