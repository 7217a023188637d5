"""Runs `fingerprint.py` in a subprocess: a computation such as 9^9^9^9 can be stopped only by ending its process."""

import json
import os
import selectors
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path

from thermo_engine.errors import ThermoError

MEMORY_LIMIT = 2 << 30
START_LIMIT = 120.0

_PROGRAM = Path(__file__).with_name("fingerprint.py")


class Worker:
    """Starts on first use, and again after a request that it did not survive. Safe to share between threads."""

    def __init__(self, time_limit: float) -> None:
        self._time_limit = time_limit
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._hopeless: deque[list[str]] = deque(maxlen=256)
        _WORKERS.add(self)

    def fingerprints(self, formulas: list[str]) -> list[str | None]:
        """One for each formula; all None if together they pass the time or memory limit."""
        with self._lock:
            reply = None
            if formulas not in self._hopeless:
                try:
                    reply = self._ask(formulas)
                finally:
                    # After Ctrl-C too: the late reply would otherwise be taken for the next request's.
                    if reply is None:
                        self._stop()
                if reply is None:
                    self._hopeless.append(formulas)
            return [None] * len(formulas) if reply is None else reply

    def close(self) -> None:
        with self._lock:
            self._stop()

    def __del__(self) -> None:
        self._stop()

    def _ask(self, formulas: list[str]) -> list[str | None] | None:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", _PROGRAM, str(os.getpid()), str(self._time_limit), str(MEMORY_LIMIT)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C, after which a vote is still wanted
            )
            if _read_reply(self._process, START_LIMIT) is None:
                raise ThermoError(
                    f"the maths worker did not start; to see why, run {sys.executable} -c 'import math_verify'"
                )
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(formulas).encode() + b"\n")
        return _read_reply(self._process, self._time_limit)

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()

    def _disown(self) -> None:
        """In a forked child, the process and whoever held the lock belong to the parent."""
        self._lock = threading.Lock()
        if self._process is not None:
            self._process.returncode = 0  # so that stopping it only closes this side's copies of the pipes
            self._stop()


def _read_reply(process: subprocess.Popen[bytes], seconds: float) -> list[str | None] | None:
    assert process.stdout is not None
    deadline, line = time.monotonic() + seconds, b""
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while not line.endswith(b"\n"):
            if not selector.select(deadline - time.monotonic()) or not (chunk := process.stdout.read(1 << 16)):
                return None
            line += chunk
    reply: list[str | None] = json.loads(line)
    return reply


def _disown_all() -> None:
    for worker in _WORKERS:
        worker._disown()


_WORKERS: weakref.WeakSet[Worker] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
