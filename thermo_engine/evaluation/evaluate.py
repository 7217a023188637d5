"""`evaluate`: the `eval` command as a function."""

import inspect
import os
from typing import TYPE_CHECKING, Any

from thermo_engine.evaluation.benchmarks import Problems
from thermo_engine.evaluation.experiment import Experiment
from thermo_engine.evaluation.grades import grade_run
from thermo_engine.evaluation.report import Report
from thermo_engine.evaluation.running import Watcher, run_experiment
from thermo_engine.evaluation.sandbox import Sandbox

if TYPE_CHECKING:
    from thermo_engine.api.engine import Engine


def evaluate(
    benchmark: Problems, model: "str | os.PathLike[str] | Engine", *, out: str | os.PathLike[str], **options: Any
) -> Report:
    """Runs or resumes an experiment in the folder `out`, and grades it. It prints nothing.

    `benchmark` is a benchmark's name, a file of problems, or a list of rows such as {"problem": ..., "answer": ...}.
    `model` may be a loaded `Engine`, which is left open. The options mirror the flags of `thermo-engine eval`, and
    `methods` may also be a mapping from names to options.
    """
    experiment = Experiment.from_keywords({"benchmark": benchmark, "model": model, "out": out, **options})
    folder = run_experiment(experiment, Watcher())
    if folder.manifest().task == "code":
        grade_run(folder, Sandbox())
    return Report(folder.path)


# Spells out `**options`, for `help` and for completion in a notebook.
_signature = inspect.signature(evaluate)
_parameters = {**_signature.parameters}
del _parameters["options"]
_parameters |= {
    name: each for name, each in inspect.signature(Experiment).parameters.items() if name not in _parameters
}
evaluate.__signature__ = _signature.replace(parameters=[*_parameters.values()])  # type: ignore[attr-defined]
