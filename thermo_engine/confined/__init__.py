"""Runs a function in a subprocess, under limits on its time and memory.

A formula such as 9^9^9^9, or a chat template that never ends, can be stopped only by ending its process.
"""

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
from typing import Any

from thermo_engine.errors import ThermoError

START_LIMIT = 120.0

_CHILD = Path(__file__).with_name("child.py")


class Confined:
    """Calls `answer` in the file `program`, which takes and gives JSON values and imports nothing from this package.

    It starts on first use, and again after a request that it did not survive. Safe to share between threads.
    """

    def __init__(self, program: Path, *, seconds: float, memory: int) -> None:
        self._program, self._seconds, self._memory = program, seconds, memory
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._hopeless: deque[int] = deque(maxlen=256)  # Hashes of requests.
        _ALL.add(self)

    def ask(self, request: object) -> Any:
        """None if it passed a limit."""
        line, reply = json.dumps(request, default=str).encode() + b"\n", None
        with self._lock:
            if hash(line) not in self._hopeless:
                try:
                    reply = self._ask(line)
                finally:
                    # After Ctrl-C too: the late reply would otherwise be taken for the next request's.
                    if reply is None:
                        self._stop()
                if reply is None:
                    self._hopeless.append(hash(line))
        return reply

    def close(self) -> None:
        with self._lock:
            self._stop()

    def __del__(self) -> None:
        self._stop()

    def _ask(self, line: bytes) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", _CHILD, self._program, *map(str, (os.getpid(), self._seconds, self._memory))],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C, after which a vote is still wanted
            )
            if _read_reply(self._process, START_LIMIT) is None:
                raise ThermoError(f"a subprocess did not start; to see why, run {sys.executable} -P {self._program}")
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            while line:
                line = line[self._process.stdin.write(line) :]
        return _read_reply(self._process, self._seconds)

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


def _read_reply(process: subprocess.Popen[bytes], seconds: float) -> Any:
    assert process.stdout is not None
    deadline, line = time.monotonic() + seconds, bytearray()
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while not line.endswith(b"\n"):
            if not selector.select(deadline - time.monotonic()) or not (chunk := process.stdout.read(1 << 16)):
                return None
            line += chunk
    return json.loads(line)


def _disown_all() -> None:
    for confined in _ALL:
        confined._disown()


_ALL: weakref.WeakSet[Confined] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
