"""The errors and warnings meant for users. Each message is one line: the cause, then the way out."""

import contextlib
import warnings
from collections.abc import Iterator


class ThermoError(Exception):
    """Something went wrong that the user can act on. The command line exits with status 1."""


class InputError(ThermoError, ValueError):
    """An argument, file or checkpoint cannot be used as given. The command line exits with status 2."""


class PromptTooLong(InputError):
    """Internal: OpenAI's clients tell this refusal from the others."""


class SlowReader(ThermoError):
    """A caller fell too far behind the tokens that were made for it."""


def warn(message: str) -> None:
    """For input that has one reading, which may not be the one meant. The command line prints it as one line."""
    warnings.warn(message, stacklevel=2)


@contextlib.contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Goes around the imports of an extra. The command gives a path, since the project is on no package index."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        raise InputError(f'{purpose} needs {package}; in the checkout, run: pip install ".[{extra}]"') from None
