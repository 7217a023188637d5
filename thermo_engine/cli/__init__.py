"""The `thermo-engine` command. Commands import torch only when they run, so that the others, and --help, are quick."""

import io
import os
import sys
from typing import Annotated

import typer
from rich.text import Text

from thermo_engine.cli import analyze, check, eval, generate, grade, report, serve, vote
from thermo_engine.cli.terminal import safe, stderr
from thermo_engine.errors import InputError, ThermoError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate.generate)
app.command()(vote.vote)
app.command()(grade.grade)
app.command()(check.check)
app.command("eval")(eval.evaluate)
app.command()(report.report)
app.command()(analyze.analyze)
app.command()(serve.serve)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"thermo-engine {version('thermo-engine')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Run a language model under many attention temperatures (τ) in one batch, and vote on the answer."""


def main() -> None:
    """Exit status: 0 done, 2 bad input, 1 failure, 130 interrupted."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="thermo-engine")
        finally:
            sys.stdout.flush()  # here, where a closed pipe can still be handled
    except ThermoError as error:
        stderr.print(Text.assemble(("error: ", "bold red"), safe(" ".join(str(error).splitlines()))))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
