"""`thermo-engine generate`: its flags, and the checks that come before a model is loaded."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from thermo_engine.cli.flags import BetaFlag, EarlyStopFlag, JsonFlag, LowFlag, TaskFlag, ThetaFlag, VoteFlag
from thermo_engine.errors import InputError
from thermo_engine.tables import read_prompts, read_text
from thermo_engine.voting import VoteRule

MODEL, SWEEP, SAMPLING, PROMPT = "Model", "Sweep", "Sampling", "Prompt"


def _flag(panel: str | None, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


# fmt: off
def generate(
    context: typer.Context,
    prompt: Annotated[str | None, typer.Argument(help="Sent as typed; - reads standard input.")] = None,
    input: Annotated[Path | None, _flag(
        None, "Prompts in JSON Lines, JSON, CSV, TSV, Parquet, or a .txt with one a line.", metavar="FILE")] = None,
    output: Annotated[Path | None, _flag(None, "Also write the results here, as JSON Lines.", metavar="FILE")] = None,
    overwrite: Annotated[bool, _flag(None, "Replace --output if it exists.", "--overwrite")] = False,
    as_json: JsonFlag = False,

    model: Annotated[str, _flag(MODEL, "A Hub id, an alias or a folder.", "--model", "-m")] = "Qwen/Qwen3-0.6B",
    revision: Annotated[str | None, _flag(MODEL, "A branch, tag or commit on the Hub.")] = None,
    device: Annotated[str, _flag(MODEL, "auto, cpu, cuda or cuda:N.")] = "auto",
    backend: Annotated[str, _flag(MODEL, "auto, cpu, cpu:INSTRUCTION_SET or reference.")] = "auto",
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], _flag(MODEL, "Of weights and KV cache.")] = "auto",
    kv_cache: Annotated[str | None, _flag(
        MODEL, "The most that the KV cache may take, such as 2GiB.", metavar="SIZE", show_default="half of free memory",
    )] = None,
    threads: Annotated[int | None, _flag(MODEL, "CPU threads.", show_default="one a core")] = None,
    random_weights: Annotated[bool, _flag(MODEL, "Run the model's shape, no download.", "--random-weights")] = False,

    tau: Annotated[str, _flag(
        SWEEP, "Attention temperature: 1.05, 0.9,1,1.1, FIRST:LAST:STEP, or maps in a .json or .npy file.",
    )] = "0.9:1.1:0.02",
    tau_from: Annotated[str, _flag(
        SWEEP, "Where τ starts: decode (the last prompt token), prompt (position 0), or generated token N.",
    )] = "decode",
    n: Annotated[int, _flag(SWEEP, "Samples of each variant.", "-n")] = 1,
    seed: Annotated[int | None, _flag(SWEEP, "The same seed gives the same traces.", show_default="drawn")] = None,
    paired: Annotated[bool, _flag(SWEEP, "Give every variant the same random numbers.", "--paired")] = False,

    temperature: Annotated[str, _flag(SAMPLING, "A number, list or range, as for --tau. 0 is greedy.")] = "0.8",
    top_p: Annotated[float, _flag(SAMPLING, "Keep the likeliest tokens that together reach this share.")] = 0.95,
    top_k: Annotated[int, _flag(SAMPLING, "Keep this many tokens; 0 keeps all.")] = 0,
    min_p: Annotated[float, _flag(SAMPLING, "Drop tokens below this share of the likeliest one.")] = 0.0,
    repetition_penalty: Annotated[float, _flag(SAMPLING, "Above 1, discourages tokens already seen.")] = 1.0,
    max_tokens: Annotated[int | None, _flag(
        SAMPLING, "The longest a trace may be.", show_default="1024, or 32768 when thinking")] = None,
    stop: Annotated[list[str] | None, _flag(SAMPLING, "End a trace before this text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, _flag(SAMPLING, "Go on past the model's end token.", "--ignore-eos")] = False,
    logprobs: Annotated[bool, _flag(SAMPLING, "Add each token's log-probability to the JSON.", "--logprobs")] = False,
    entropy: Annotated[bool, _flag(SAMPLING, "Add decoding and attention entropy to the JSON.", "--entropy")] = False,

    raw: Annotated[bool, _flag(PROMPT, "Use no chat template.", "--raw")] = False,
    system: Annotated[str | None, _flag(PROMPT, "A system message.")] = None,
    think: Annotated[bool | None, _flag(PROMPT, "Turn thinking on or off.", show_default="the model's own")] = None,
    thinking_budget: Annotated[int | None, _flag(PROMPT, "Close the thinking after this many tokens.")] = None,
    prefix: Annotated[str, _flag(PROMPT, "The start of the reply.", show_default=False)] = "",

    task: TaskFlag = "math",
    vote: VoteFlag = "difficulty",
    theta: ThetaFlag = VoteRule.theta,
    beta: BetaFlag = VoteRule.beta,
    low: LowFlag = None,
    early_stop: EarlyStopFlag = "off",
) -> None:
    """Answer a prompt under many attention temperatures in one batch, and vote."""
    # Whatever can be refused is refused before the slow imports, and before the weights are fetched.
    from thermo_engine.api.job import make_jobs
    from thermo_engine.api.options import Options
    from thermo_engine.checkpoint import open_checkpoint
    from thermo_engine.cli.sweeping import run_jobs

    options = Options(**{field.name: context.params[field.name] for field in fields(Options) if field.init})
    prompts = _prompts(prompt, input)
    if output:
        _check_output(output, overwrite)
    checkpoint = open_checkpoint(model, revision=revision, random_weights=random_weights)
    jobs = make_jobs(checkpoint, prompts, options)

    from thermo_engine import Engine

    with Engine(checkpoint, device=device, backend=backend, dtype=dtype, kv_cache=kv_cache, threads=threads) as engine:
        run_jobs(engine, jobs, output=output, as_json=as_json, titled=input is not None)
# fmt: on


def _prompts(prompt: str | None, file: Path | None) -> dict[str, Any]:
    if prompt is not None and file is not None:
        raise InputError("give a PROMPT or --input FILE, not both")
    if file is not None:
        return {row.id: row.prompt for row in read_prompts(file)}
    if prompt is None:
        raise InputError("give a PROMPT, - to read one from standard input, or --input FILE")
    return {"0": read_text(Path("-")).removesuffix("\n").removesuffix("\r") if prompt == "-" else prompt}


def _check_output(file: Path, overwrite: bool) -> None:
    if file.is_dir():
        raise InputError(f"--output {file} is a folder; name a file")
    if file.is_file() and file.stat().st_size and not overwrite:
        raise InputError(f"--output {file} exists; name another file, or add --overwrite")
    if not file.parent.is_dir():
        raise InputError(f"--output {file} is in a folder that does not exist; create {file.parent}")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise InputError(f"--output {file} cannot be written: permission denied")
