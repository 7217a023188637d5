import json

from bench import answers
from tests.scripted import script_replies


def test_answers_are_graded_for_each_early_stop_and_a_run_goes_on(tiny, tmp_path, monkeypatch, capsys):
    script_replies(monkeypatch, lambda index: "\\boxed{7}")
    data, out = tmp_path / "gsm8k.jsonl", tmp_path / "answers.json"
    data.write_text('{"question": "a", "answer": "#### 7"}\n{"question": "b", "answer": "#### 8"}\n')
    flags = ["--data", str(data), "--out", str(out), "--model", str(tiny("qwen3")), "-n", "3", "--threads", "1"]
    answers.main([*flags, "--problems", "1"])
    first = json.loads(out.read_text())["answers"]["0"]
    assert first["confident"]["tokens"] < first["off"]["tokens"]
    answers.main(flags)
    assert json.loads(out.read_text())["answers"]["0"] == first
    assert capsys.readouterr().out.count("| 1 of 2 | 2 |") == 3
