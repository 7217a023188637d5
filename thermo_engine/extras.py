"""Turns a missing optional dependency into a message that says how to install it."""

import contextlib
from collections.abc import Iterator

from thermo_engine.errors import InputError


@contextlib.contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Goes around the imports of an extra. The command gives a path, since the project is on no package index."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        raise InputError(f'{purpose} needs {package}; in the checkout, run: pip install ".[{extra}]"') from None
