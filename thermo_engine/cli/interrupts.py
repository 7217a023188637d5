"""Ctrl-C and SIGTERM, which a job scheduler sends before it kills. Long commands take them alike."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


def sigterm_interrupts() -> contextlib.AbstractContextManager[object]:
    """Makes SIGTERM raise `KeyboardInterrupt`, so that files are closed and workers stopped."""
    return _handling([signal.SIGTERM], signal.default_int_handler)


@contextlib.contextmanager
def on_interrupt(cancel: Callable[[], None]) -> Iterator[threading.Event]:
    """The first of either signal calls `cancel`. A second one raises `KeyboardInterrupt`."""
    interrupted = threading.Event()

    def handle(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()
        cancel()

    with _handling([signal.SIGINT, signal.SIGTERM], handle):
        yield interrupted


@contextlib.contextmanager
def _handling(numbers: list[signal.Signals], handler: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield
