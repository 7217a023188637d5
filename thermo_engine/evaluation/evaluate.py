"""`evaluate`: makes an experiment's missing traces, and appends each to the run folder as it ends."""

import inspect
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from thermo_engine.api.results import Piece
from thermo_engine.errors import InputError, option
from thermo_engine.evaluation.benchmarks import Problems
from thermo_engine.evaluation.experiment import Experiment
from thermo_engine.evaluation.folder import RunFolder, RunWriter
from thermo_engine.evaluation.grades import grade_run
from thermo_engine.evaluation.planning import MissingTraces, RunPlan, make_plan
from thermo_engine.evaluation.report import Report
from thermo_engine.evaluation.sandbox import Sandbox
from thermo_engine.workers import open_engines

if TYPE_CHECKING:
    from thermo_engine.api.client import EngineClient
    from thermo_engine.api.engine import Engine
    from thermo_engine.workers.pool import WorkerPool

_MEASURES = ("logprobs", "decoding_entropy", "attention_entropy", "gated")  # A row has those that its trace has.


class RunWatcher(Protocol):
    """Is told when a run starts to make traces, and of each piece that it makes."""

    def started(self, plan: RunPlan, work: list[MissingTraces]) -> None: ...

    def advanced(self, piece: Piece) -> None: ...


class _ProgressBar:
    """The bar of `evaluate(progress=True)`. It counts traces, and shows tokens too, since a trace may take minutes."""

    def __init__(self, is_shown: bool) -> None:
        from tqdm.auto import tqdm  # In a notebook, this loads its widgets.

        self._bar, self._tokens = tqdm(unit="trace", miniters=0, disable=not is_shown), 0

    def started(self, plan: RunPlan, work: list[MissingTraces]) -> None:
        self._bar.reset(sum(len(item.slots) for item in work))

    def advanced(self, piece: Piece) -> None:
        self._tokens += piece.token_id is not None
        self._bar.set_postfix_str(f"{self._tokens:,} tokens", refresh=False)
        self._bar.update(piece.trace is not None)

    def close(self) -> None:
        self._bar.close()


def run_experiment(experiment: Experiment, watcher: RunWatcher) -> RunFolder:
    if experiment.out is None:
        raise InputError(f"give {option('out', 'FOLDER')}, in which the run is kept")
    plan = make_plan(experiment)
    if plan.problems.task == "code" and not experiment.allow_code_execution:
        raise InputError(
            f"grading {plan.problems.name} runs code that the model wrote; add {option('allow_code_execution', True)}"
        )
    folder = RunFolder(experiment.out)
    with RunWriter(folder) as writer:
        # Read again under the lock: another writer may have come and gone since the plan was made.
        if folder.exists() and (merged := folder.manifest().extended(plan.manifest, folder.path)) != plan.manifest:
            plan = replace(plan, manifest=merged)
        if work := plan.missing():
            with _open_engines(experiment, plan) as engine:
                _run(engine, plan, work, folder, writer, watcher)
        else:
            writer.begin(plan.manifest, plan.problems)
            watcher.started(plan, work)
        writer.finish()
    return folder


def _open_engines(experiment: Experiment, plan: RunPlan) -> AbstractContextManager["EngineClient | WorkerPool"]:
    if client := experiment.client:
        return nullcontext(client)
    # A resumed run keeps its arithmetic, even where this machine would choose a faster back end.
    backend = (plan.manifest.backend or "auto") if experiment.backend == "auto" else experiment.backend
    config = replace(experiment, backend=backend, dtype=plan.manifest.dtype or "auto")
    return open_engines(plan.checkpoint, config, experiment.workers, experiment.ray_address)


def _run(
    engine: "EngineClient | WorkerPool",
    plan: RunPlan,
    work: list[MissingTraces],
    folder: RunFolder,
    writer: RunWriter,
    watcher: RunWatcher,
) -> None:
    backend, dtype = (str(engine.settings[name]) for name in ("backend", "dtype"))
    manifest = replace(plan.manifest, backend=backend, dtype=dtype)
    if folder.exists():
        manifest = plan.manifest.extended(manifest, folder.path)
    _check_cache(engine, work)
    if any(item.job.replies_so_far for item in work):
        writer.set_aside(plan.is_cut_short)
    writer.begin(manifest, plan.problems)
    watcher.started(replace(plan, manifest=manifest), work)
    for row in make_traces(engine, work, watcher, plan.problems.task == "code"):
        writer.append(row)


def make_traces(
    engine: "EngineClient | WorkerPool", work: list[MissingTraces], watcher: RunWatcher, is_code: bool
) -> Iterator[dict[str, Any]]:
    """The rows of traces.jsonl, as they end. It touches no file, so it can run wherever the engine does."""
    by_id = {item.job.id: item for item in work}
    with engine.run([item.job for item in work]) as stream:
        for piece in stream:
            if not isinstance(piece, Piece):
                continue
            if trace := piece.trace:
                item = by_id[piece.id]
                yield {
                    "id": item.problem,
                    **item.slots[piece.index]._asdict(),
                    "tau": trace.tau,
                    "temperature": trace.temperature,
                    "answer": None if is_code else trace.answer,
                    "finish_reason": trace.finish_reason,
                    "n_tokens": len(trace.token_ids),
                    "thinking": item.job.opens_thinking,
                    "text": trace.text,
                    "token_ids": trace.token_ids,
                } | {name: values for name, values in trace.to_dict().items() if name in _MEASURES}
            watcher.advanced(piece)


def _check_cache(engine: "EngineClient | WorkerPool", work: list[MissingTraces]) -> None:
    """A small cache would cut traces short, and results would then depend on the memory that happened to be free."""
    capacity, longest = engine.capacity, max(len(item.job.tokens) + item.job.max_tokens for item in work)
    if longest > capacity.tokens:
        raise InputError(
            f"a trace may reach {longest:,} tokens with its prompt, and the KV cache holds {capacity.tokens:,}; "
            f"give {option('kv_cache', capacity.size_for(longest))} or more, or lower {option('max_tokens')}"
        )


def evaluate(
    benchmark: Problems,
    model: "str | os.PathLike[str] | Engine",
    *,
    out: str | os.PathLike[str],
    progress: bool = False,
    **options: Any,
) -> Report:
    """Runs or resumes an experiment in the folder `out`, and grades it. It prints only the `progress` bar.

    `benchmark` is a benchmark's name, a file of problems, or a list of rows such as {"problem": ..., "answer": ...}.
    `model` may be a loaded `Engine`, which is left open. The options mirror the flags of `thermo-engine eval`, and
    `methods` may also be a mapping from names to options.
    """
    experiment = Experiment.from_keywords({"benchmark": benchmark, "model": model, "out": out, **options})
    with closing(_ProgressBar(progress)) as bar:
        folder = run_experiment(experiment, bar)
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
