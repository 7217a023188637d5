"""A grader's subprocess that is killed or starved must not turn a right answer into a wrong one unnoticed."""

import json

import pytest

from tests.evaluation.simulated import sums, write_run
from thermo_engine import limited_process
from thermo_engine.evaluation import sandbox as limits
from thermo_engine.evaluation.sandbox import Sandbox
from thermo_engine.limited_process import LimitedProcess

PROGRAM = """
import os, signal, time

def answer(request):
    with open(request["log"], "a+") as log:
        log.write("x")
        attempt = log.tell()
    if attempt <= request["faults"]:
        os.kill(os.getpid(), getattr(signal, request["signal"]))
    time.sleep(request["sleep"])
    while request["spin"]:
        pass
    return "done"
"""


@pytest.mark.parametrize(
    ("fault", "reply", "attempts"),
    [
        ({"sleep": 0.5}, "done", 1),
        ({"spin": True}, None, 1),
        ({"faults": 1}, "done", 2),
        ({"faults": 1, "signal": "SIGSTOP"}, "done", 2),
        ({"faults": 2}, None, 2),
    ],
    ids=["starved", "endless", "killed", "stuck", "killed twice"],
)
def test_a_confined_process_is_limited_by_cpu_time_and_tried_again(tmp_path, monkeypatch, fault, reply, attempts):
    monkeypatch.setattr(limited_process, "STALL_LIMIT", 1.0 if "signal" in fault else 60.0)
    (program := tmp_path / "program.py").write_text(PROGRAM)
    request = {"log": str(tmp_path / "log"), "faults": 0, "signal": "SIGKILL", "sleep": 0, "spin": False} | fault
    worker = LimitedProcess(program, seconds=0.2, memory=1 << 30)
    assert (worker.ask(request), len((tmp_path / "log").read_text())) == (reply, attempts)
    worker.close()


@pytest.mark.parametrize(("faults", "passed"), [(1, True), (2, None)])
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_a_program_that_is_killed_or_stopped_runs_once_more(tmp_path, monkeypatch, name, faults, passed):
    monkeypatch.setenv("PATH", "")  # Under bubblewrap it could not count its attempts in a file.
    sandbox = Sandbox()
    monkeypatch.setattr(limits, "CLOCK_SECONDS", 1)
    program = f"import signal\nlog = open({str(tmp_path / 'log')!r}, 'a')\nlog.write('x')\nlog.flush()\n"
    assert sandbox.passes([program + f"if log.tell() <= {faults}: signal.raise_signal(signal.{name})"]) is passed


def test_the_clock_spares_a_program_that_runs_and_the_cpu_limit_does_not(monkeypatch):
    sandbox = Sandbox()
    monkeypatch.setattr(limits, "CLOCK_SECONDS", 1)
    monkeypatch.setattr(limits, "CPU_SECONDS", 2)
    assert sandbox.passes(["import time\nwhile time.process_time() < 1.2: pass"]) is True
    monkeypatch.setattr(limits, "CPU_SECONDS", 1)
    assert sandbox.passes(["while True: pass"]) is False


def test_what_could_not_be_graded_is_counted_and_can_be_graded_again(command, tmp_path, monkeypatch):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"gold": "8", "generations": ["2^3", "8", "7"]}))
    problem = sums(1)[0] | {"gold": "8"}
    write_run(tmp_path / "run", [problem], lambda *_: r"\boxed{2^3}", taus=[0.9, 1.1])
    with monkeypatch.context() as patch:
        patch.setattr(LimitedProcess, "ask", lambda *_: None)
        assert "could not be evaluated" in command("vote", file)[2]
        _, out, errors = command("grade", file, "--json")
        verdicts = [(row["correct"], row.get("ungraded")) for row in map(json.loads, out.splitlines())]
        assert verdicts == [(False, True), (True, None), (False, None)]
        assert "1 of 3 traces could not be graded" in errors
        assert "could not be graded" in command("grade", tmp_path / "run")[2]
    assert "could not be graded" in command("report", tmp_path / "run")[1]
    assert "(100.0%)" in command("grade", tmp_path / "run")[1]
    assert "could not be graded" not in command("report", tmp_path / "run")[1]
