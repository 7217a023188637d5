"""Past a limit, the refusal is quick and clear, in a process whose memory and CPU time are capped."""

import subprocess
import sys

import pytest

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
"""
COMMAND = [sys.executable, "-c", CAPPED + "from thermo_engine.cli import main; main()"]
MODEL = ["-m", "smollm2-135m", "--random-weights"]

API = """
import numpy as np
from thermo_engine import InputError
from thermo_engine.api.job import make_jobs
from thermo_engine.api.options import Options
from thermo_engine.checkpoint import open_checkpoint

checkpoint, huge, long = open_checkpoint("smollm2-135m", random_weights=True), np.broadcast_to(1, 10**10), "a" * 10**7
holds_itself = []
holds_itself.append(holds_itself)
taus = [huge, range(1, 10**30), [[1.0] * 10**5] * 4000, [[[1.0] * 4000] * 4000] * 4000, "1," * 10**7, holds_itself]
options = [{"tau": tau} for tau in [*taus, [long, *["1"] * 4000]]] + [{"temperature": huge}, {"task": huge}]
options += [{name: 10**5000} for name in ("n", "tau", "tau_from", "seed", "top_p", "stop")]
options += [{"prefix": long}, {"system": long}]
prompts = [huge, long, [1] * 10**7]
prompts += [[{"role": "user", "content": long}] * 1000, [{"role": "user", "content": ""}] * 10**7]
for prompt, given in [*(("Hi", given) for given in options), *((prompt, {}) for prompt in prompts)]:
    try:
        make_jobs(checkpoint, {"0": prompt}, Options(**given))
        print("accepted")
    except InputError as error:
        print("refused" if len(str(error)) < 300 else "too wordy")
"""


def run(command, **more):
    environment = {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": ":".join(sys.path)}
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment, **more)


def assert_refused(done, message):
    complaints = [line for line in done.stderr.splitlines() if not line.startswith("Columns of ")]
    assert (done.returncode, done.stdout, len(complaints)) == (2, "", 1), done.stderr
    assert message in done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("generate Hi --tau 0.1:2:1e-12", "more than 4,096 values"),
        ("generate Hi -n 1000000000", "from 1 to 100,000"),
        ("eval sums.csv --out run -n 9000", "the limit is 20,000,000"),
    ],
)
def test_a_command_that_asks_for_too_much(tmp_path, args, message):
    (tmp_path / "sums.csv").write_text("problem,answer\n" + "1 + 1?,2\n" * 100)
    assert_refused(run([*COMMAND, *args.split(), *MODEL], cwd=tmp_path), message)


def test_a_line_that_never_ends():
    endless = [sys.executable, "-c", "import os\nwhile True: os.write(1, b'a' * 2**20)"]
    with subprocess.Popen(endless, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as source:
        assert_refused(run([*COMMAND, "vote", "-"], stdin=source.stdout), "line 1: the row is larger than the limit")
        source.kill()


def test_the_python_api():
    done = run([sys.executable, "-c", CAPPED + API])
    assert (done.stdout.splitlines(), done.stderr) == (["refused"] * 22, "")
