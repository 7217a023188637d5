"""`evaluate`: the `eval` command as a function."""

import os
from typing import Any

from thermo_engine.evaluation.experiment import Experiment
from thermo_engine.evaluation.grades import grade_run
from thermo_engine.evaluation.report import Report
from thermo_engine.evaluation.running import Watcher, run_experiment
from thermo_engine.evaluation.sandbox import Sandbox


def evaluate(
    benchmark: str | os.PathLike[str], model: str | os.PathLike[str], *, out: str | os.PathLike[str], **options: Any
) -> Report:
    """Runs or resumes a benchmark, or a file of problems, in the folder `out`, and grades it. It prints nothing.

    The options mirror the flags of `thermo-engine eval`.
    """
    folder = run_experiment(Experiment(benchmark=benchmark, model=model, out=out, **options), Watcher())
    if folder.manifest().task == "code":
        grade_run(folder, Sandbox())
    return Report(folder.path)
