"""No command lets text steer the terminal, or destroys a file unasked."""

import json
import re

import pytest

from tests.evaluation.conftest import command  # noqa: F401
from tests.evaluation.simulated import sums, write_run
from tests.scripted import script_replies

# Clears the screen, sets the title, writes the clipboard, and rubs out or reorders what is shown.
HOSTILE = "x\x1b[2J\x1b]0;t\x07\x9b2J\x1b]52;c;eA==\x1b\\\x08\r\u202ey"
REPLY = f"{HOSTILE} \\boxed{{{HOSTILE}}}"
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


@pytest.fixture
def run(command, tiny, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    script_replies(monkeypatch, lambda _: REPLY)
    row = {"prompt": HOSTILE, "text": REPLY, "gold": HOSTILE, "tau": 1, "level": HOSTILE, "method": HOSTILE}
    (tmp_path / "rows.json").write_text(json.dumps([row | {"id": HOSTILE}, row | {"id": "2"}]))
    (tmp_path / "one.json").write_text(json.dumps(row | {"id": HOSTILE}))
    (tmp_path / "bad.json").write_text(json.dumps({HOSTILE: 1}))
    problems = [p | {"id": HOSTILE + p["id"], "prompt": HOSTILE, "level": HOSTILE} for p in sums(2)]
    write_run(tmp_path / HOSTILE, problems, lambda *_: REPLY, taus=[0.9, 1.1])
    names = {"MODEL": tiny("llama"), "HOSTILE": HOSTILE, "--HOSTILE": f"--{HOSTILE}", "ID": problems[0]["id"]}
    return lambda line: command(*(names.get(word, word) for word in line.split()))


@pytest.mark.parametrize(
    "line",
    [
        "generate -m MODEL --input rows.json --tau 1,1.1 --prefix HOSTILE",
        "generate -m HOSTILE Hi",
        "generate Hi --tau HOSTILE",
        "generate Hi HOSTILE",
        "generate --HOSTILE",
        "--HOSTILE",
        "HOSTILE",
        "vote rows.json --task text",
        "vote one.json",
        "vote bad.json",
        "vote HOSTILE",
        "grade rows.json",
        "report HOSTILE",
        "report HOSTILE --problem ID",
        "eval HOSTILE --dry-run",
        "analyze fork one.json -m MODEL --out HOSTILE --at 1 --tau 1,1.1",
        "check -m HOSTILE",
        "serve --tau HOSTILE",
    ],
)
def test_control_characters_are_written_out(run, line):
    _, out, errors = run(line)
    assert "\\x1b" in out + errors
    assert not CONTROL.search(out + errors)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("generate Hi -m MODEL --tau 1 --output out", "out"),
        ("report HOSTILE --html out", "out"),
        ("report HOSTILE --export out", "out/votes.md"),
        ("analyze cts rows.json --out out", "out/analysis/cts.png"),
    ],
)
def test_a_file_is_replaced_only_when_asked(run, tmp_path, monkeypatch, line, file):
    monkeypatch.setattr("thermo_engine.evaluation.report.charts._CHARTS", {})  # Charts are slow.
    (path := tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("precious")
    before = set(tmp_path.glob("out/**/*"))
    status, _, errors = run(line)
    assert (status, "--overwrite" in errors, path.read_text()) == (2, True, "precious")
    assert set(tmp_path.glob("out/**/*")) == before
    assert run(f"{line} --overwrite")[0] == 0
    assert path.read_bytes() != b"precious"
    if line.startswith("report"):  # Writing the same bytes again loses nothing.
        assert run(line)[0] == 0
        current = path.read_bytes()
        for edition in (b"first", b"second"):  # A script may report a growing run to one place again and again.
            path.write_bytes(current + edition)
            assert (run(line)[0], path.read_bytes()) == (0, current)
        kept = sorted(path.parent.glob(f"{path.name}.*"))
        assert [file.read_bytes() for file in kept] == [current + b"first", current + b"second"]


def test_exported_tables_hold_no_control_characters(run, tmp_path):
    run("report HOSTILE --export out")
    exported = "".join(file.read_text() for file in tmp_path.glob("out/*") if file.suffix != ".pdf")
    assert ("\\x1b" in exported, "\x1b" in exported) == (True, False)


def test_an_earlier_analysis_is_set_aside_unless_it_is_the_same(run, tmp_path):
    def prompts(pattern):
        return [json.loads(file.read_text())["settings"]["prompts"] for file in tmp_path.glob(pattern)]

    assert [run(f"analyze cts rows.json --out out --limit {limit}")[0] for limit in (1, 2, 2)] == [0, 0, 0]
    assert (prompts("out/analysis/cts.json"), prompts("out/analysis/earlier/*/cts.json")) == ([2], [1])


@pytest.mark.parametrize("start", ["generate --input", "eval --out run", "analyze entropy --out run"])
def test_a_bad_row_is_reported_before_the_model_is_looked_for(run, tmp_path, start):
    (tmp_path / "late.csv").write_text("id,prompt,answer\n1,a,1\n2,,2\n")
    status, _, errors = run(f"{start} late.csv -m /no/such/model")
    assert (status, "late.csv, line 3: `prompt` is empty" in errors) == (2, True)


def test_a_prompt_that_the_model_cannot_take_is_named_by_its_line(run, tmp_path):
    (tmp_path / "long.txt").write_text("Hi\n" + "a " * 9000)
    assert "long.txt, line 2: the prompt has" in run("generate -m MODEL --input long.txt")[2]


def test_a_report_never_replaces_its_run(run, tmp_path):
    write_run(tmp_path / "kept", sums(2), lambda *_: "2", taus=[0.9, 1.1])
    before = (tmp_path / "kept/traces.jsonl").read_bytes()
    status, _, errors = run("report kept --html kept/traces.jsonl --overwrite")
    assert (status, "part of a run" in errors, (tmp_path / "kept/traces.jsonl").read_bytes()) == (2, True, before)
