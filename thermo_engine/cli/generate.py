"""`thermo-engine generate`: its flags, and the checks that come before a model is loaded."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from thermo_engine.api.config import EngineConfig
from thermo_engine.cli import flags
from thermo_engine.cli.flags import PROMPT, SAMPLING, flag
from thermo_engine.cli.terminal import sigterm_interrupts
from thermo_engine.errors import InputError
from thermo_engine.outputs import check_output
from thermo_engine.readers import PromptRow, implied_task, read_prompts, read_text, refuse_column_flags
from thermo_engine.voting import VoteRule


@flags.with_setup
def generate(
    context: typer.Context,
    prompt: Annotated[str | None, typer.Argument(help="Sent as typed; - reads standard input.")] = None,
    input: Annotated[
        Path | None,
        flag(None, "Prompts in JSON Lines, JSON, CSV, TSV, Parquet, or a .txt with one a line.", metavar="FILE"),
    ] = None,
    column: flags.ColumnFlag = None,
    output: Annotated[Path | None, flag(None, "Also write the results here, as JSON Lines.", metavar="FILE")] = None,
    overwrite: Annotated[bool, flag(None, "Replace --output if it exists.", "--overwrite")] = False,
    resume: Annotated[bool, flag(None, "Keep the results in --output, and make the rest.", "--resume")] = False,
    as_json: flags.JsonFlag = False,
    model: flags.ModelFlag = flags.DEFAULT_MODEL,
    workers: flags.WorkersFlag = None,
    ray_address: flags.RayAddressFlag = None,
    tau: flags.TauFlag = "0.9:1.1:0.02",
    tau_from: flags.TauFromFlag = "decode",
    tau_until: flags.TauUntilFlag = None,
    tau_gain: flags.TauGainFlag = None,
    tau_gate: flags.TauGateFlag = None,
    n: flags.SamplesFlag = 1,
    seed: flags.SeedFlag = None,
    paired: flags.PairedFlag = False,
    temperature: flags.TemperatureFlag = "0.8",
    top_p: flags.TopPFlag = 0.95,
    top_k: flags.TopKFlag = 0,
    min_p: flags.MinPFlag = 0.0,
    repetition_penalty: flags.RepetitionPenaltyFlag = 1.0,
    presence_penalty: flags.PresencePenaltyFlag = 0.0,
    frequency_penalty: flags.FrequencyPenaltyFlag = 0.0,
    max_tokens: flags.MaxTokensFlag = None,
    min_tokens: flags.MinTokensFlag = 0,
    stop: flags.StopFlag = None,
    ignore_eos: Annotated[bool, flag(SAMPLING, "Go on past the model's end token.", "--ignore-eos")] = False,
    logprobs: Annotated[bool, flag(SAMPLING, "Add each token's log-probability to the JSON.", "--logprobs")] = False,
    top_logprobs: Annotated[int, flag(SAMPLING, "Add this many likeliest tokens at each step to the JSON.")] = 0,
    entropy: Annotated[bool, flag(SAMPLING, "Add decoding and attention entropy to the JSON.", "--entropy")] = False,
    decoding_entropy: Annotated[
        bool, flag(SAMPLING, "Add only the decoding entropy, which is nearly free.", "--decoding-entropy")
    ] = False,
    raw: flags.RawFlag = False,
    system: flags.SystemFlag = None,
    think: flags.ThinkFlag = None,
    thinking_budget: flags.ThinkingBudgetFlag = None,
    prefix: Annotated[str, flag(PROMPT, "The start of the reply.", show_default=False)] = "",
    task: flags.TaskFlag = "math",
    vote: flags.VoteFlag = "difficulty",
    theta: flags.ThetaFlag = VoteRule.theta,
    beta: flags.BetaFlag = VoteRule.beta,
    low: flags.LowFlag = None,
    early_stop: flags.EarlyStopFlag = "off",
    early_stop_confidence: flags.EarlyStopConfidenceFlag = VoteRule.stop_confidence,
    speculate: flags.SpeculateFlag = "auto",
) -> None:
    """Answer a prompt under many attention temperatures in one batch, and vote."""
    context.with_resource(sigterm_interrupts())
    # Whatever can be refused is refused before the slow imports, and before the weights are fetched.
    from thermo_engine.api.job import make_jobs, reseed_repeats
    from thermo_engine.api.options import Options, warn_of_option_columns
    from thermo_engine.cli.result_file import ResultFile, is_stream, stored_settings
    from thermo_engine.cli.sweeping import run_jobs
    from thermo_engine.workers import open_engines

    options, setup = flags.given(Options, context), flags.given(EngineConfig, context)
    prompts, rows = _prompts(prompt, input, column)
    if rows and not flags.was_given("task", context):
        options = replace(options, task=implied_task(rows), seed=seed)
    warn_of_option_columns((row.row for row in rows), 'put it in an `overrides` column, as in {"max_tokens": 64}')
    if workers is not None and input is None:
        raise InputError("--workers shares out the prompts of --input FILE; one prompt runs on one engine")
    if resume and (output is None or overwrite or is_stream(output)):
        raise InputError("--resume completes a file; give it as --output FILE, and leave out --overwrite")
    if output:
        check_output(output, "--output", overwrite=overwrite or resume, other_way=", or --resume to complete it")
    if output and resume and (stored := stored_settings(output)):
        # What the command leaves open is settled as it was before.
        left_open: dict[str, Any] = {
            n: stored.get(n, "auto") for n in ("backend", "dtype") if getattr(setup, n) == "auto"
        }
        setup = replace(setup, **left_open)
    checkpoint = setup.open_checkpoint(model)
    jobs = make_jobs(checkpoint, prompts, options, {row.id: row.where for row in rows}, _overrides(rows))
    unseeded = {job.id for job in jobs if job.options.seed_was_drawn}
    stored = stored_settings(output, unseeded) if output and resume else {}
    jobs = reseed_repeats(jobs, (stored["id"], stored["seed"]) if type(stored.get("seed")) is int else None)
    file = context.with_resource(closing(ResultFile(output, list(prompts), overwrite=overwrite))) if output else None
    with open_engines(checkpoint, setup, workers, ray_address) as engine:
        run_jobs(engine, jobs, output=file, resume=resume, as_json=as_json, titled=input is not None)


def _overrides(rows: list[PromptRow]) -> dict[str, Any]:
    """In Parquet each row has every field that any row sets, so a field with no value sets nothing."""
    cells = {row.id: row.row.structure("overrides") for row in rows}
    return {
        id: {name: value for name, value in cell.items() if value is not None} if isinstance(cell, dict) else cell
        for id, cell in cells.items()
    }


def _prompts(prompt: str | None, file: Path | None, column: list[str] | None) -> tuple[dict[str, Any], list[PromptRow]]:
    """The prompts by id, and their rows in the file."""
    if prompt is not None and file is not None:
        raise InputError("give a PROMPT or --input FILE, not both")
    if file is not None:
        rows = read_prompts(file, column)
        return {row.id: row.prompt for row in rows}, rows
    if prompt is None:
        raise InputError("give a PROMPT, - to read one from standard input, or --input FILE")
    refuse_column_flags(column, "a PROMPT")
    return {"0": read_text(Path("-")).removesuffix("\n").removesuffix("\r") if prompt == "-" else prompt}, []
