"""The options that several commands share. Their defaults are those of `EngineConfig` and `Options`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any, Literal, TypeVar

import typer

from thermo_engine.answers import Task
from thermo_engine.api.config import EngineConfig, Speculate
from thermo_engine.api.job import MAX_TOKENS, MAX_TOKENS_THINKING
from thermo_engine.api.options import VoteChoice
from thermo_engine.voting import EarlyStop

MODEL, SWEEP, SAMPLING, PROMPT, VOTING = "Model", "Sweep", "Sampling", "Prompt", "Voting"
DEFAULT_MODEL = "Qwen/Qwen3-0.6B"

T = TypeVar("T")


def flag(panel: str | None, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


ModelFlag = Annotated[str, flag(MODEL, "A Hub id, an alias or a folder.", "--model", "-m")]
RevisionFlag = Annotated[str | None, flag(MODEL, "A branch, tag or commit on the Hub.")]
DeviceFlag = Annotated[str, flag(MODEL, "auto, cpu, cuda or cuda:N.")]
BackendFlag = Annotated[str, flag(MODEL, "auto, cpu, cpu:INSTRUCTION_SET, triton, flash or reference.")]
DtypeFlag = Annotated[
    Literal["auto", "float32", "bfloat16"], flag(MODEL, "The weights' precision. auto never rounds a weight.")
]
KvCacheFlag = Annotated[
    str | None, flag(MODEL, "The KV cache's limit, such as 2GiB.", metavar="SIZE", show_default="from free memory")
]
ThreadsFlag = Annotated[int | None, flag(MODEL, "CPU threads.", show_default="one a core")]
RandomWeightsFlag = Annotated[bool, flag(MODEL, "Run the model's shape with no download.", "--random-weights")]
AdapterFlag = Annotated[str | None, flag(MODEL, "A PEFT LoRA adapter to merge into the weights.", metavar="DIR")]
WorkersFlag = Annotated[int | None, flag(MODEL, "Run this many engines through Ray, one a device.", metavar="N")]
RayAddressFlag = Annotated[str | None, flag(MODEL, "The Ray cluster for --workers.", show_default="a private one here")]

TauFlag = Annotated[
    str,
    flag(
        SWEEP,
        "Attention temperature: a number, a list A,B,C, a range FIRST:LAST:STEP, or maps in a .json or .npy file.",
    ),
]
TauFromFlag = Annotated[
    str, flag(SWEEP, "Where τ starts: decode (the last prompt token), prompt (position 0), or generated token N.")
]
TauUntilFlag = Annotated[
    str | None, flag(SWEEP, "End τ after N generated tokens, or with the thinking.", metavar="N|think")
]
TauGainFlag = Annotated[
    str | None,
    flag(
        SWEEP, "Scale τ − 1 for each generated token: a list 1,1,0.5,0 whose last value holds, or a file.", metavar="G"
    ),
]
TauGateFlag = Annotated[
    float | None, flag(SWEEP, "Apply τ only after a token drawn at a decoding entropy above H nats.", metavar="H")
]
SamplesFlag = Annotated[int, flag(SWEEP, "Samples of each variant: each τ at each temperature.", "-n")]
SeedFlag = Annotated[int | None, flag(SWEEP, "The same seed gives the same traces.", show_default="drawn")]
PairedFlag = Annotated[bool, flag(SWEEP, "Give every variant the same random numbers, so only τ differs.", "--paired")]

TemperatureFlag = Annotated[str, flag(SAMPLING, "A number, list or range, as for --tau. 0 is greedy.")]
TopPFlag = Annotated[float, flag(SAMPLING, "Keep the likeliest tokens that together reach this share.")]
TopKFlag = Annotated[int, flag(SAMPLING, "Keep this many tokens; 0 keeps all.")]
MinPFlag = Annotated[float, flag(SAMPLING, "Drop tokens below this share of the likeliest one.")]
RepetitionPenaltyFlag = Annotated[float, flag(SAMPLING, "Above 1, discourages tokens already seen.")]
PresencePenaltyFlag = Annotated[float, flag(SAMPLING, "Taken from the logit of each token already in the reply.")]
FrequencyPenaltyFlag = Annotated[float, flag(SAMPLING, "Taken from a token's logit for each time it is in the reply.")]
MinTokensFlag = Annotated[int, flag(SAMPLING, "No end token or stop text ends a trace within this many tokens.")]
MaxTokensFlag = Annotated[
    int | None,
    flag(SAMPLING, "The longest a trace may be.", show_default=f"{MAX_TOKENS}, or {MAX_TOKENS_THINKING} when thinking"),
]
StopFlag = Annotated[list[str] | None, flag(SAMPLING, "End a trace before this text. May be repeated.", metavar="TEXT")]

RawFlag = Annotated[bool, flag(PROMPT, "Use no chat template.", "--raw")]
SystemFlag = Annotated[str | None, flag(PROMPT, "A system message.")]
ThinkFlag = Annotated[bool | None, flag(PROMPT, "Turn thinking on or off.", show_default="the model's own")]
ThinkingBudgetFlag = Annotated[int | None, flag(PROMPT, "Close the thinking after this many tokens.")]

TaskFlag = Annotated[Task, flag(VOTING, "How answers are read from a trace.", "--task")]
VoteFlag = Annotated[
    VoteChoice,
    flag(VOTING, "How the traces choose one answer. confidence weighs each by exp(mean log-probability).", "--vote"),
]
ThetaFlag = Annotated[
    float, flag(VOTING, "A problem is easy if the top answer's share of the low-τ traces is above this.", "--theta")
]
BetaFlag = Annotated[float, flag(VOTING, "On a hard problem, a trace's vote weighs exp(β·τ).", "--beta")]
LowFlag = Annotated[
    int | None, flag(VOTING, "How many τ count as low.", "--low", metavar="K", show_default="half of them")
]
EarlyStopFlag = Annotated[
    EarlyStop,
    flag(VOTING, "Stop once the answer cannot change (exact), or is unlikely to (confident).", "--early-stop"),
]
EarlyStopConfidenceFlag = Annotated[
    float, flag(VOTING, "How sure --early-stop confident must be that the leader beats the runner-up.", metavar="P")
]
SpeculateFlag = Annotated[
    Speculate, flag(SAMPLING, "Check guessed tokens several at a time where that is faster. No token changes.")
]
AllowCodeFlag = Annotated[
    bool, flag(None, "Let generated code run, under limits, to grade it.", "--allow-code-execution")
]
ColumnFlag = Annotated[
    list[str] | None,
    flag(
        None,
        "Read a role from this column, as in id=meta.uid; ROLE= reads it from none. May be repeated.",
        "--column",
        metavar="ROLE=NAME",
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]

_ENGINE_FLAGS = {
    "revision": RevisionFlag,
    "device": DeviceFlag,
    "backend": BackendFlag,
    "dtype": DtypeFlag,
    "kv_cache": KvCacheFlag,
    "threads": ThreadsFlag,
    "random_weights": RandomWeightsFlag,
    "adapter": AdapterFlag,
}


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags of `EngineConfig` after a command's `model`. The command reads them with `given`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        command(**{name: value for name, value in arguments.items() if name not in _ENGINE_FLAGS})

    own = list(inspect.signature(command).parameters.values())
    at = 1 + [parameter.name for parameter in own].index("model")
    added = [
        own[at - 1].replace(name=n, annotation=kind, default=getattr(EngineConfig, n))
        for n, kind in _ENGINE_FLAGS.items()
    ]
    run.__signature__ = inspect.Signature([*own[:at], *added, *own[at:]])  # type: ignore[attr-defined]
    return run


def was_given(name: str, context: typer.Context) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def given(kind: type[T], context: typer.Context) -> T:
    """A dataclass, filled from the flags that have its fields' names."""
    return kind(**{each.name: context.params[each.name] for each in fields(kind) if each.name in context.params})  # type: ignore[arg-type]
