"""Runs a function in a subprocess, under limits on its CPU time and memory.

A formula such as 9^9^9^9, or a chat template that never ends, can be stopped only by ending its process.
"""

import json
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from thermo_engine.errors import ThermoError

START_LIMIT = 120.0
STALL_LIMIT = 60.0  # Seconds by the clock, after which a process that is within its CPU limit is taken to be stuck.
ATTEMPTS = 2

_CHILD = Path(__file__).with_name("child.py")


class _Lost(Exception):
    """The process was killed or stuck, for a reason that need not lie in the request."""


class LimitedProcess:
    """Calls `answer` in the file `program`, which takes and gives JSON values and imports nothing from this package.

    It starts on first use, and again after a request that it did not survive. `seconds` is CPU time for one request.
    Safe to share between threads.
    """

    def __init__(self, program: Path, *, seconds: float, memory: int) -> None:
        self._program, self._seconds, self._memory = program, seconds, memory
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._over_limit: deque[int] = deque(maxlen=256)  # Hashes of requests not worth repeating.
        _ALL.add(self)

    def ask(self, request: object) -> Any:
        """Returns the program's answer, or None if it passed a limit or its process was lost twice in a row."""
        line = json.dumps(request, default=str).encode() + b"\n"
        with self._lock:
            for attempts_left in () if hash(line) in self._over_limit else reversed(range(ATTEMPTS)):
                reply = None
                try:
                    self._start(is_last_attempt=not attempts_left)
                    if (reply := self._ask(line)) is None:
                        self._over_limit.append(hash(line))
                    return reply
                except _Lost:
                    continue
                finally:
                    # After Ctrl-C too: the late reply would otherwise be taken for the next request's.
                    if reply is None:
                        self._stop()
        return None

    def close(self) -> None:
        with self._lock:
            self._stop()

    def __del__(self) -> None:
        self._stop()

    def _start(self, *, is_last_attempt: bool) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self._stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", _CHILD, self._program, *map(str, (os.getpid(), self._seconds, self._memory))],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
            start_new_session=True,  # The terminal's Ctrl-C must not end it, since a vote is still wanted after one.
        )
        try:
            _read_reply(self._process, START_LIMIT)
        except _Lost:
            if is_last_attempt and (self._process.returncode or 0) >= 0:  # It failed by itself, and was not killed.
                raise ThermoError(
                    f"a subprocess did not start; to see why, run {sys.executable} -P {self._program}"
                ) from None
            raise

    def _ask(self, line: bytes) -> Any:
        assert self._process is not None
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            while line:
                line = line[self._process.stdin.write(line) :]
        return _read_reply(self._process, STALL_LIMIT)

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()

    def _disown(self) -> None:
        """Forgets the process and the lock after a fork, since they belong to the parent."""
        self._lock = threading.Lock()
        if self._process is not None:
            self._process.returncode = 0  # Stopping it then only closes this side's copies of the pipes.
            self._stop()


def _read_reply(process: subprocess.Popen[bytes], seconds: float) -> Any:
    """Returns the reply, or None if the process used up its CPU time."""
    assert process.stdout is not None
    deadline, line = time.monotonic() + seconds, bytearray()
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while not line.endswith(b"\n"):
            if not selector.select(deadline - time.monotonic()):
                raise _Lost
            if not (chunk := process.stdout.read(1 << 16)):
                if process.wait() == -signal.SIGPROF:
                    return None
                raise _Lost
            line += chunk
    return json.loads(line)


def _disown_all() -> None:
    for process in _ALL:
        process._disown()


_ALL: weakref.WeakSet[LimitedProcess] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
