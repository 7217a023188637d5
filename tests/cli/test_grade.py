import json

import pytest
from typer.testing import CliRunner

from thermo_engine.cli import app
from thermo_engine.errors import InputError


def grade(rows, *flags):
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    return CliRunner().invoke(app, ["grade", "-", *flags], input=lines)


def test_json_has_a_line_per_row():
    rows = [{"text": r"\boxed{25}", "gold": "025"}, {"id": "b", "text": "It is 3.", "gold": 4}, {"text": "", "gold": 0}]
    assert [json.loads(line) for line in grade(rows, "--json").stdout.splitlines()] == [
        {"answer": "25", "correct": True},
        {"id": "b", "answer": "3", "correct": False},
        {"answer": None, "correct": False},
    ]
    assert grade(rows).stdout.endswith("1 of 3 correct (33.3%); 1 with no answer.\n")


def test_choice():
    run = grade([{"text": "A molecule is polar, so the answer is C", "gold": "(c)"}], "--task", "choice", "--json")
    assert json.loads(run.stdout) == {"answer": "C", "correct": True}


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({}, "5"),
        ({"text": r"<think>\boxed{5}"}, None),
        ({"finish_reason": "length"}, None),
        ({"finish_reason": "length", "thinking": False}, "5"),
        ({"finish_reason": "length", "text": r"</think>\boxed{5}, as 2 +"}, "5"),
        ({"thinking": True}, None),
        ({"prompt": "Assistant: <think>\n"}, None),
        ({"think_closed": False}, None),
        ({"think_closed": True, "text": r"<think>Well [...] \boxed{5}"}, "5"),
    ],
)
def test_thinking_that_never_closed_has_no_answer(row, answer):
    run = grade([{"text": r"maybe \boxed{5}", "gold": "5", **row}], "--json")
    assert json.loads(run.stdout)["answer"] == answer


def test_bad_row_is_reported_before_any_result():
    run = grade([{"text": "1", "gold": "1"}, {"text": "2", "gold": None}], "--json")
    assert isinstance(run.exception, InputError)
    assert (str(run.exception), run.stdout) == ("standard input, line 2: `gold` is empty", "")
