"""`thermo-engine eval`: its flags, its progress and the dry run."""

import time
from typing import TYPE_CHECKING, Annotated, Self

import typer
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from thermo_engine.api.options import Options
from thermo_engine.api.results import Piece
from thermo_engine.cli import flags
from thermo_engine.cli.flags import PROMPT, SWEEP, VOTING, flag
from thermo_engine.cli.terminal import print_json, print_warning, safe, sigterm_interrupts, stderr, stdout
from thermo_engine.errors import counted
from thermo_engine.evaluation.experiment import DTS_TEMPERATURES, METHODS, Experiment
from thermo_engine.evaluation.manifest import GradedTask
from thermo_engine.voting.rules import NamedMethod

if TYPE_CHECKING:
    from thermo_engine.evaluation.planning import Forecast, MissingTraces, RunPlan

PROBLEMS = "Problems"


@flags.with_engine_flags
def evaluate(
    context: typer.Context,
    benchmark: Annotated[
        str,
        typer.Argument(
            metavar="BENCHMARK|FILE",
            help="gsm8k, math500, aime24, aime25, hmmt, gpqa, humaneval, or a file with problem and answer columns.",
        ),
    ],
    out: Annotated[str | None, flag(None, "The run's folder. The same command resumes it.", metavar="RUN")] = None,
    dry_run: Annotated[bool, flag(None, "Show the traces, tokens and memory needed, and stop.", "--dry-run")] = False,
    as_json: Annotated[bool, flag(None, "Print the report, or the dry run, as JSON.", "--json")] = False,
    data: Annotated[str | None, flag(PROBLEMS, "A local copy of the benchmark.", metavar="FILE")] = None,
    column: flags.ColumnFlag = None,
    offset: Annotated[int, flag(PROBLEMS, "Skip the first so many problems.")] = 0,
    limit: Annotated[int | None, flag(PROBLEMS, "Take only so many problems.")] = None,
    task: Annotated[
        GradedTask | None, flag(PROBLEMS, "How your own file is graded.", show_default="math, or choice")
    ] = None,
    allow_code_execution: flags.AllowCodeFlag = False,
    model: flags.ModelFlag = flags.DEFAULT_MODEL,
    workers: flags.WorkersFlag = None,
    ray_address: flags.RayAddressFlag = None,
    methods: Annotated[
        str,
        flag(
            SWEEP,
            f"Any of {', '.join(f'{name} ({meaning})' for name, meaning in METHODS.items())}, and FILE.toml, "
            "with a table of options for each method of your own. Each gets as many traces.",
        ),
    ] = str(Experiment.methods),
    n: Annotated[int, flag(SWEEP, "Samples of each variant; rs gets as many as a whole sweep.", "-n")] = Experiment.n,
    tau: Annotated[
        str | None, flag(SWEEP, "What ats sweeps: a list, a range or a file of maps.", show_default=Options.tau)
    ] = None,
    temperature: Annotated[
        str | None,
        flag(
            SWEEP,
            "A list or range for dts to sweep, or a number for the others.",
            show_default=f"{DTS_TEMPERATURES} and {Options.temperature}",
        ),
    ] = None,
    tau_from: flags.TauFromFlag = str(Experiment.tau_from),
    tau_until: flags.TauUntilFlag = None,
    tau_gain: flags.TauGainFlag = None,
    tau_gate: flags.TauGateFlag = None,
    seed: flags.SeedFlag = None,
    paired: flags.PairedFlag = False,
    top_p: flags.TopPFlag = Experiment.top_p,
    top_k: flags.TopKFlag = Experiment.top_k,
    min_p: flags.MinPFlag = Experiment.min_p,
    repetition_penalty: flags.RepetitionPenaltyFlag = Experiment.repetition_penalty,
    presence_penalty: flags.PresencePenaltyFlag = Experiment.presence_penalty,
    frequency_penalty: flags.FrequencyPenaltyFlag = Experiment.frequency_penalty,
    max_tokens: flags.MaxTokensFlag = None,
    min_tokens: flags.MinTokensFlag = Experiment.min_tokens,
    stop: flags.StopFlag = None,
    speculate: flags.SpeculateFlag = Experiment.speculate,
    instruction: Annotated[
        str | None, flag(PROMPT, "Text to follow each problem.", show_default="the benchmark's; none for a file")
    ] = None,
    raw: flags.RawFlag = False,
    system: flags.SystemFlag = None,
    think: flags.ThinkFlag = None,
    thinking_budget: flags.ThinkingBudgetFlag = None,
    logprobs: Annotated[bool, flag(None, "Store each token's log-probability.", "--logprobs")] = False,
    entropy: Annotated[bool, flag(None, "Store each token's decoding and attention entropy.", "--entropy")] = False,
    decoding_entropy: Annotated[
        bool, flag(None, "Store only the decoding entropy, which is nearly free.", "--decoding-entropy")
    ] = False,
    vote: Annotated[
        NamedMethod,
        flag(VOTING, "The report always has the first two; confidence adds itself, and implies --logprobs.", "--vote"),
    ] = Experiment.vote,
    early_stop_confidence: flags.EarlyStopConfidenceFlag = Experiment.early_stop_confidence,
) -> None:
    """Compare sampling methods on a benchmark or your own problems, in a run that can be resumed."""
    context.with_resource(sigterm_interrupts())
    from thermo_engine.cli.grade import grade_folder
    from thermo_engine.cli.report import print_report
    from thermo_engine.evaluation.evaluate import run_experiment
    from thermo_engine.evaluation.planning import forecast, make_plan
    from thermo_engine.evaluation.report import Report

    experiment = flags.given(Experiment, context)
    if dry_run:
        _print_forecast(forecast(make_plan(experiment)), as_json)
        return
    try:
        with EvalProgress() as progress:
            folder = run_experiment(experiment, progress)
        grade_folder(folder, allow_code_execution)
    except KeyboardInterrupt:
        print_warning("interrupted; the traces that had ended are kept, and the same command resumes")
        raise
    print_report(Report(folder.path), as_json)


def _print_forecast(forecast: "Forecast", as_json: bool) -> None:
    if as_json:
        print_json(forecast.to_dict())
        return
    stdout.print(
        f"Traces:   {forecast.traces:,} ({counted(forecast.problems, 'problem')}, each with "
        f"{forecast.traces // forecast.problems:,} over "
        f"{', '.join(forecast.methods)}); {forecast.traces_to_make:,} still to make\n"
        f"Tokens:   at most {forecast.token_limit:,}\n"
        f"Memory:   {_size(forecast.weights_bytes)} of weights, in {forecast.dtype}\n"
        f"KV cache: at least {_size(forecast.kv_bytes_per_trace)}, for the longest trace; "
        f"at most {_size(forecast.kv_bytes_per_problem)} for a whole problem at once"
    )


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


_LOG_SECONDS, _BAR_SECONDS = 60.0, 0.25


class EvalProgress:
    """Counts traces and tokens as they are made, and shows the time left: as a bar, or in a log once a minute."""

    def __init__(self) -> None:
        self._bar = Progress(
            BarColumn(20), TextColumn("{task.description}"), console=stderr, transient=True, redirect_stdout=False
        )
        self._task = self._bar.add_task("reading the first prompts")
        self._pause = _BAR_SECONDS if stderr.is_terminal else _LOG_SECONDS
        self._total = self._ended = self._tokens = self._ended_tokens = self._ended_kept = 0
        self._running: set[tuple[str, int]] = set()
        self._kept: dict[tuple[str, int], int] = {}  # How many tokens each continued trace had before this run.
        self._began = self._shown = time.monotonic()

    def started(self, plan: "RunPlan", work: "list[MissingTraces]") -> None:
        manifest, wanted = plan.manifest, len(plan.ids) * len(plan.slots)
        self._total = sum(len(item.slots) for item in work)
        self._began = self._shown = time.monotonic()
        self._kept = {
            (item.job.id, index): len(reply) for item in work for index, reply in item.job.replies_so_far.items()
        }
        headline = (
            f"Making {self._total:,} of {counted(wanted, 'trace')}"
            if work
            else f"All {wanted:,} traces are there already"
        )
        if continued := len(self._kept):
            headline = f"Continuing {counted(continued, 'cut-off trace')}, and making {self._total - continued:,} more"
        stderr.print(
            safe(f"{headline} ({manifest.backend}, {manifest.dtype}, seed {manifest.settings['seed']})", "dim")
        )
        if work and stderr.is_terminal:
            self._bar.start()

    def advanced(self, piece: Piece) -> None:
        self._tokens += piece.token_id is not None
        self._running.add((piece.id, piece.index))
        if piece.trace:
            self._running.remove((piece.id, piece.index))
            self._ended, self._ended_tokens = self._ended + 1, self._ended_tokens + len(piece.trace.token_ids)
            self._ended_kept += self._kept.get((piece.id, piece.index), 0)
        if (now := time.monotonic()) - self._shown >= self._pause:
            self._shown = now
            if stderr.is_terminal:
                self._bar.update(self._task, completed=self._ended, total=self._total, description=self._status(now))
            else:
                stderr.print(self._status(now))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        if self._ended:
            seconds, tokens = time.monotonic() - self._began, self._ended_tokens - self._ended_kept
            made = f"Made {counted(self._ended, 'trace')}, {counted(tokens, 'token')}, in {_duration(seconds)}"
            stderr.print(Text(made, "dim"))

    def _status(self, now: float) -> str:
        rate = self._tokens / (now - self._began)
        status = f"{self._ended:,} of {self._total:,} traces, {rate:,.0f} tokens/s"
        if not self._ended_tokens:
            return status
        # Short traces end first, so the running ones are taken to be half done, if that makes traces longer.
        length = max(self._ended_tokens / self._ended, self._tokens / (self._ended + len(self._running) / 2))
        return f"{status}, about {_duration((length * self._total - self._tokens) / rate)} left"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.0f} s"
