"""`thermo-engine analyze`: its flags, its progress, and an analysis as the terminal shows it."""

from typing import Annotated

import typer
from rich.progress import MofNCompleteColumn, Progress, TaskID
from rich.text import Text

from thermo_engine.api.options import ATTENTION_TOP, Options
from thermo_engine.cli import flags
from thermo_engine.cli.flags import MODEL, SAMPLING, SWEEP, flag
from thermo_engine.cli.terminal import print_json, print_table, safe, stderr, stdout
from thermo_engine.evaluation.analyses import CTS_TEMPERATURES, DEFAULT_LIMIT, TITLES, Analysis, Kind
from thermo_engine.evaluation.experiment import Experiment

ANALYSIS = "Analysis"


@flags.with_engine_flags
def analyze(
    context: typer.Context,
    kind: Annotated[Kind, typer.Argument(help="Which analysis.")],
    source: Annotated[
        str | None, typer.Argument(help="A run's folder, a benchmark, or a file of prompts or traces.")
    ] = None,
    prompt: Annotated[str | None, flag(None, "One prompt, in place of SOURCE.")] = None,
    column: flags.ColumnFlag = None,
    out: Annotated[
        str | None, flag(None, "Where analysis/ is written.", metavar="FOLDER", show_default="the run")
    ] = None,
    overwrite: Annotated[bool, flag(None, "Keep no copy of the last analysis of this kind.", "--overwrite")] = False,
    limit: Annotated[
        int | None, flag(None, "Take this many prompts.", show_default=f"{DEFAULT_LIMIT}, or a whole file")
    ] = None,
    as_json: Annotated[bool, flag(None, "Print JSON.", "--json")] = False,
    attention_top: Annotated[
        int | None,
        flag(
            ANALYSIS,
            "entropy: how many of a head's largest weights count.",
            metavar="K",
            show_default=str(ATTENTION_TOP),
        ),
    ] = None,
    judge: Annotated[
        str | None, flag(ANALYSIS, "quality, cts: a model that labels the traces.", metavar="MODEL")
    ] = None,
    judge_url: Annotated[
        str | None,
        flag(
            ANALYSIS,
            "The OpenAI-compatible endpoint that serves it, with its key in OPENAI_API_KEY.",
            metavar="URL",
            show_default="run it here",
        ),
    ] = None,
    id: Annotated[str | None, flag(ANALYSIS, "fork: whose trace to continue.", show_default="the first prompt")] = None,
    at: Annotated[
        int | None,
        flag(ANALYSIS, "fork: the first token to draw anew.", show_default="the least sure of the first half"),
    ] = None,
    model: Annotated[
        str | None, flag(MODEL, "A Hub id, an alias or a folder.", "--model", "-m", show_default="the run's")
    ] = None,
    tau: Annotated[str | None, flag(SWEEP, "A number, list or range.", show_default="the analysis's own")] = None,
    tau_from: flags.TauFromFlag = str(Experiment.tau_from),
    n: flags.SamplesFlag = 1,
    seed: Annotated[int, flag(SWEEP, "The same seed gives the same traces.")] = 0,
    temperature: Annotated[
        str | None,
        flag(
            SAMPLING,
            "A number. For cts, a list or range to sweep as well as τ.",
            show_default=f"{Options.temperature}; for cts, {CTS_TEMPERATURES}",
        ),
    ] = None,
    top_p: flags.TopPFlag = Options.top_p,
    max_tokens: flags.MaxTokensFlag = None,
    raw: flags.RawFlag = False,
    system: flags.SystemFlag = None,
    think: flags.ThinkFlag = None,
) -> None:
    """See what τ does inside the model: entropies, quality against τ, continuation tendency, or a fork."""
    from thermo_engine.analysis import run_analysis
    from thermo_engine.analysis.context import AnalysisConfig

    config = flags.given(AnalysisConfig, context)
    stages: dict[str, TaskID] = {}
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as progress:

        def watch(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = progress.add_task(stage)
            progress.update(stages[stage], completed=done, total=total)

        analysis = run_analysis(config, watch)
    if as_json:
        print_json(analysis.to_dict())
    else:
        print_analysis(analysis)
    stderr.print(safe(f"Wrote {', '.join(map(str, analysis.files))}", "dim"))


def print_analysis(analysis: Analysis, run: str = "") -> None:
    from thermo_engine.evaluation.report.tables import shown

    stdout.print(Text(TITLES[analysis.kind], "bold") + safe(f" ({run})" if run else "", one_line=True))
    for rows in filter(None, analysis.tables.values()):
        print_table(stdout, *shown(rows))
        stdout.print()
    for sentence in analysis.summary:
        stdout.print(safe(sentence, one_line=True), soft_wrap=not stdout.is_terminal)
