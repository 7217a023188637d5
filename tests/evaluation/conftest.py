import json
import sys

import pytest

from thermo_engine.cli import main


@pytest.fixture
def problems(tmp_path):
    file = tmp_path / "sums.jsonl"
    file.write_text("".join(json.dumps({"question": f"What is {i} + 1?", "answer": i + 1}) + "\n" for i in range(4)))
    return file


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process: its exit status, output and errors."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["thermo-engine", *map(str, args)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run
