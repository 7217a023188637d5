"""The `thermo-engine` command. Commands import torch only when they run, so that the others, and --help, are quick."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.text import Text
from typer.core import TyperGroup

from thermo_engine.cli import analyze, bench, check, eval, generate, grade, report, serve, vote
from thermo_engine.cli.terminal import NoteHandler, discard, print_warning, safe, stderr
from thermo_engine.errors import InputError, Message, ThermoError, as_flag


class _Commands(TyperGroup):
    """The group of commands. It escapes control characters in Typer's errors, which repeat what was typed."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _made_safe():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _made_safe():
            return super().invoke(ctx)


@contextmanager
def _made_safe() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(message := getattr(error, "message", None), str):
            vars(error)["message"] = safe(message).plain
        raise


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate.generate)
app.command()(vote.vote)
app.command()(grade.grade)
app.command()(check.check)
app.command()(bench.bench)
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
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed before the command started.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: print_warning(_with_flags(message))
    log = logging.getLogger("thermo_engine")
    log.handlers, log.propagate = [NoteHandler()], False
    log.setLevel(logging.INFO)
    try:
        try:
            app(prog_name="thermo-engine")
        finally:
            sys.stdout.flush()  # here, where a closed pipe can still be handled
    except ThermoError as error:
        _fail(_with_flags(error), 2 if isinstance(error, InputError) else 1)
    except MemoryError:
        _fail("there is not enough memory; ask for less at once, or lower --kv-cache", 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        # Python flushes once more as it exits, and would complain.
        discard(sys.stdout)
        sys.exit(1) if isinstance(error, BrokenPipeError) else _fail(str(error), 1)


def _with_flags(message: object) -> str:
    return message.spelled(as_flag) if isinstance(message, Message) else str(message)


def _fail(message: str, status: int) -> None:
    stderr.print(Text.assemble(("error: ", "bold red"), safe(" ".join(message.splitlines()))))
    sys.exit(status)
