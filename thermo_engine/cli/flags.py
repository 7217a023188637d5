"""The options that several commands share. Their defaults are those of `VoteRule`."""

from typing import Annotated, Literal

import typer

from thermo_engine.voting import EarlyStop, Task

VOTING = "Voting"

TaskFlag = Annotated[Task, typer.Option("--task", help="How answers are read from a trace.", rich_help_panel=VOTING)]
VoteFlag = Annotated[
    Literal["difficulty", "majority", "none"],
    typer.Option("--vote", help="How the traces choose one answer.", rich_help_panel=VOTING),
]
ThetaFlag = Annotated[
    float,
    typer.Option(
        "--theta",
        help="A problem is easy if the top answer's share of the low-τ traces is above this.",
        rich_help_panel=VOTING,
    ),
]
BetaFlag = Annotated[
    float, typer.Option("--beta", help="On a hard problem, a trace's vote weighs exp(β·τ).", rich_help_panel=VOTING)
]
LowFlag = Annotated[
    int | None,
    typer.Option(
        "--low", metavar="K", help="How many τ count as low.", show_default="half of them", rich_help_panel=VOTING
    ),
]
EarlyStopFlag = Annotated[
    EarlyStop,
    typer.Option(
        "--early-stop",
        help="Stop once the answer cannot change (exact), or is unlikely to (confident).",
        rich_help_panel=VOTING,
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]
