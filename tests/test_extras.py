"""The core starts without its extras, and says how to get each."""

import subprocess
import sys

import pytest

# An entry of None makes the import fail as if the package were not installed.
WITHOUT = "import sys; sys.modules.update(dict.fromkeys({})); from thermo_engine.cli import main; main()"


def run_without(packages, *args):
    command = [sys.executable, "-c", WITHOUT.format(packages), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_help_needs_no_heavy_package():
    done = run_without(["torch", "fastapi", "uvicorn", "ray"], "serve", "--help")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("extra", "package", "args"), [("serve", "uvicorn", "serve"), ("ray", "ray", "generate --input {} --workers 2")]
)
def test_a_missing_extra_names_its_install_command(extra, package, args, tiny, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi")
    done = run_without([package], *(arg.format(tmp_path / "prompts.txt") for arg in args.split()), "-m", tiny("llama"))
    assert done.returncode == 2
    assert done.stderr.endswith(f'needs {package}; in the checkout, run: pip install ".[{extra}]"\n')
