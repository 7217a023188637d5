"""Works out which traces an experiment still lacks. It needs no weights, so bad input is refused early."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

from thermo_engine.api.checks import one_of, whole_number
from thermo_engine.api.job import Job, Variant, make_jobs, tau_maps, wanted_tokens
from thermo_engine.api.options import Options
from thermo_engine.api.sweeps import parse_taus
from thermo_engine.checkpoint import Checkpoint
from thermo_engine.checkpoint.identity import folder_hash
from thermo_engine.errors import InputError, doubt
from thermo_engine.evaluation.benchmarks import load_problems
from thermo_engine.evaluation.experiment import Experiment
from thermo_engine.evaluation.folder import RunFolder
from thermo_engine.evaluation.manifest import Manifest, Slot
from thermo_engine.evaluation.methods import Grid, parse_methods
from thermo_engine.evaluation.problems import GradedTask, ProblemSet
from thermo_engine.evaluation.writer import check_usable

MOST_RUN_TRACES = 20_000_000  # The paper's largest run has 435,270.

# The options that shape a trace, besides its variant.
_SETTINGS = """seed tau_from paired top_p top_k min_p repetition_penalty max_tokens stop raw system think
    thinking_budget""".split()  # noqa: SIM905
_END_OF_FUNCTION = ("\ndef ", "\nclass ", "\nif ", "\nprint(", "\nassert ", "\n#")


@dataclass(frozen=True)
class Work:
    """One problem's missing traces, of every method: they share its prompt. `slots` is in the job's own order."""

    job: Job
    slots: list[Slot]


@dataclass(frozen=True)
class Plan:
    folder: RunFolder | None
    checkpoint: Checkpoint
    problems: ProblemSet
    manifest: Manifest  # With what earlier commands put in the folder.
    jobs: list[Job]  # One for each problem asked for, with no variants yet.
    slots: list[Slot]  # What each of them should end up with.

    def missing(self) -> list[Work]:
        done: dict[str, set[Slot]] = defaultdict(set)
        wanted = {slot: slot for slot in self.slots}  # So that all problems share one copy of each slot.
        for trace in self.folder.traces() if self.folder and self.folder.exists() else ():
            if slot := wanted.get(trace.slot):
                done[trace.row["id"]].add(slot)
        bare = {place: self._variant(*place) for place in {slot[:2] for slot in self.slots}}
        variants = {slot: replace(bare[slot[:2]], samples=range(slot.sample, slot.sample + 1)) for slot in self.slots}
        lacking = ((job, [slot for slot in self.slots if slot not in done[job.id]]) for job in self.jobs)
        return [Work(replace(job, variants=[variants[s] for s in slots]), slots) for job, slots in lacking if slots]

    def _variant(self, method: str, index: int) -> Variant:
        stored = self.manifest.methods[method][index]
        (tau,) = tau_maps(parse_taus(stored.get("tau_map", stored["tau"])), self.checkpoint.config)
        return Variant(tau, stored["tau"], None, stored["temperature"], range(0))


def _problems(experiment: Experiment, seed: int, raw: bool, earlier: Manifest | None) -> ProblemSet:
    """A run that began with the options left out of its prompts, as they were in version 0.1, goes on that way."""
    given: dict[str, Any] = {name: getattr(experiment, name) for name in ("data", "task", "instruction")}
    load = partial(load_problems, experiment.benchmark, seed=seed, raw=raw, **given)
    problems = load(column=experiment.column)
    if earlier and earlier.data_sha256 != problems.sha256 and not experiment.column:
        with suppress(InputError):
            if (without_options := load(column="options=")).sha256 == earlier.data_sha256:
                doubt(f"the prompts of {experiment.out} lack their options; to letter them in, give another --out")
                return without_options
    return problems


def make_plan(experiment: Experiment) -> Plan:
    methods, grid = parse_methods(experiment.methods), Grid.parse(experiment.tau, experiment.temperature)
    limit = None if experiment.limit is None else whole_number(experiment.limit, "--limit", 1)
    one_of(experiment.task or "math", "--task", get_args(GradedTask))
    folder = None if experiment.out is None else RunFolder(experiment.out)
    if folder:
        check_usable(folder)
    earlier = folder.manifest() if folder and folder.exists() else None

    given: dict[str, Any] = {name: getattr(experiment, name) for name in _SETTINGS}
    if earlier and experiment.seed is None:
        given["seed"] = earlier.settings["seed"]
    options = Options(**given, tau=grid.taus, n=experiment.n, vote="none", speculate=experiment.speculate)
    seed = options.seed
    assert seed is not None
    problems = _problems(experiment, seed, options.raw, earlier)
    if problems.task != "code":
        options = replace(options, task=problems.task)
    elif options.raw and not options.stop:
        options = replace(options, stop=_END_OF_FUNCTION)

    checkpoint = experiment.open_checkpoint(experiment.model)
    jobs = make_jobs(checkpoint, {problem.id: problem.prompt for problem in problems.problems[:limit]}, options)
    config = checkpoint.config
    manifest = Manifest(
        model=checkpoint.name,
        revision=checkpoint.revision or folder_hash(Path(checkpoint.name)),
        random_weights=checkpoint.random_weights,
        backend=None,
        dtype=None if experiment.dtype == "auto" else experiment.dtype,
        benchmark=problems.name,
        task=problems.task,
        data_source=problems.source,
        data_sha256=problems.sha256,
        settings={name: getattr(options, name) for name in _SETTINGS}
        | {
            "max_tokens": wanted_tokens(checkpoint, options, jobs[0].opens_thinking),
            "stop": list(options.stop),
            "temperature": grid.temperature,
            "ats_taus": grid.taus,
            "dts_temperatures": grid.temperatures,
        },
        n=options.n,
        limit=len(jobs),
        methods={method: grid.variants(method, seed, config.layers, config.heads) for method in methods},
        created_by=f"thermo-engine {version('thermo-engine')}",
    )
    if folder and earlier:
        manifest = earlier.extended(manifest, folder.path)
    if (traces := len(jobs) * len(methods) * options.traces) > MOST_RUN_TRACES:
        raise InputError(f"this run has {traces:,} traces, and the limit is {MOST_RUN_TRACES:,}; lower -n or --limit")
    slots = [slot for method in methods for slot in manifest.slots(method, options.n)]
    return Plan(folder, checkpoint, problems, manifest, jobs, slots)
