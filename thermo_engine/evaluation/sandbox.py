"""Runs untrusted Python in a process of its own, under bubblewrap where that works."""

import marshal
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from thermo_engine.errors import ThermoError

CPU_SECONDS = 3  # Counted apart from the clock, so that a busy machine fails no solution.
CLOCK_SECONDS = 30  # For a program that waits. One that is only short of a processor gets `CLOCK_PERIODS` of these.
CLOCK_PERIODS = 10
ATTEMPTS = 2
MEMORY_BYTES = 1 << 30
FILE_BYTES = 1 << 20
SCRATCH_BYTES = 16 << 20

_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_HARNESS = Path(__file__).with_name("harness.py")
_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")


class Sandbox:
    """Runs programs under limits, from any thread. `isolation` names how far it can shut them in on this machine."""

    def __init__(self) -> None:
        python = os.path.realpath(sys.executable)
        self._python = [python, "-S", "-s", "-P", "-B", "-c", _HARNESS.read_text(encoding="utf-8")]
        # Bubblewrap may be there and yet be denied namespaces, as in most containers. Older ones lack --size.
        for self._wrapper in [*_bubblewraps(python), []]:
            if self.passes(["import math, hashlib"]):
                self.isolation = "bubblewrap" if self._wrapper else "process"
                return
        raise ThermoError(f"code cannot be graded here: {python} fails to run an empty program under limits")

    def passes(self, sources: Sequence[str]) -> bool | None:
        """Whether they all run to their end, in one namespace. None if every attempt was killed or starved."""
        attempts = (self._attempt(sources) for _ in range(ATTEMPTS))
        return next((passed for passed in attempts if passed is not None), None)

    def _attempt(self, sources: Sequence[str]) -> bool | None:
        token = secrets.token_hex(16)  # No exit status can show that the test ran to its end, so this does.
        limits = {"RLIMIT_CPU": CPU_SECONDS, "RLIMIT_AS": MEMORY_BYTES, "RLIMIT_FSIZE": FILE_BYTES}
        limits |= {"RLIMIT_NPROC": 0, "RLIMIT_CORE": 0, "RLIMIT_NOFILE": 64}
        seconds = CLOCK_SECONDS * (CLOCK_PERIODS + 1)
        request = marshal.dumps({"sources": list(sources), "token": token, "limits": limits, "seconds": seconds})
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, tempfile.TemporaryFile() as reply:
                was_fair = self._run(request, scratch, reply.fileno())
                reply.seek(0)
                return reply.read(len(token)) == token.encode() or (False if was_fair else None)
        except OSError as error:
            raise ThermoError(f"a process for generated code could not be started: {error.strerror}") from error

    def _run(self, request: bytes, scratch: str, reply: int) -> bool:
        """Whether the program had its chance: it ended by itself, passed a limit, or slept through its time."""
        with subprocess.Popen(
            [*self._wrapper, *self._python],
            stdin=subprocess.PIPE,
            stdout=reply,
            stderr=subprocess.DEVNULL,
            cwd=scratch,
            env={"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "HOME": ".", "TMPDIR": "."},
            start_new_session=True,
        ) as process:
            # A wait with a time-out polls, and would take as long again as most programs do.
            ended, slept = threading.Event(), threading.Event()
            try:
                threading.Thread(target=_watch_clock, args=(process.pid, ended, slept), daemon=True).start()
                process.communicate(request)
            finally:
                ended.set()
                _kill_group(process.pid)
        # Bubblewrap reports its program's signal as a shell would.
        number = process.returncode - 128 if self._wrapper and process.returncode > 0 else -process.returncode
        return slept.is_set() or number not in _OUTSIDE_SIGNALS


def _watch_clock(leader: int, ended: threading.Event, slept: threading.Event) -> None:
    """Ends a program whose time is up, unless it is ready to run and only waits for a processor or a disk."""
    for _ in range(CLOCK_PERIODS):
        if ended.wait(CLOCK_SECONDS):
            return
        with suppress(psutil.Error):
            family = [psutil.Process(leader), *psutil.Process(leader).children(recursive=True)]
            states = {process.status() for process in family}
            if states == {psutil.STATUS_SLEEPING}:
                slept.set()
            if not states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP}:
                break
    _kill_group(leader)


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _bubblewraps(python: str) -> list[list[str]]:
    """The ways to call bubblewrap.

    Each shows no network, no other process, and no file but Python and the libraries.
    """
    if (program := shutil.which("bwrap")) is None:
        return []
    command = [program, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--dev", "/dev"]
    for path in (*_SYSTEM, python, f"{sys.base_prefix}/lib", f"{sys.base_prefix}/lib64"):
        for spelling in dict.fromkeys([path, os.path.realpath(path)]):
            command += ["--ro-bind-try", spelling, spelling]
    scratch = ["--tmpfs", "/scratch", "--chdir", "/scratch", "--remount-ro", "/dev", "--remount-ro", "/"]
    return [[*command, "--size", str(SCRATCH_BYTES), *scratch], [*command, *scratch]]
