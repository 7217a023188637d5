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

from thermo_engine.errors import ThermoError

CPU_SECONDS = 3  # Counted apart from the clock, so that a busy machine fails no solution.
CLOCK_SECONDS = 30
MEMORY_BYTES = 1 << 30
FILE_BYTES = 1 << 20
SCRATCH_BYTES = 16 << 20

_HARNESS = Path(__file__).with_name("harness.py")
_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")


class Sandbox:
    """Usable from several threads. `isolation` names what it can do on this machine."""

    def __init__(self) -> None:
        python = os.path.realpath(sys.executable)
        self._python = [python, "-S", "-s", "-P", "-B", "-c", _HARNESS.read_text(encoding="utf-8")]
        # Bubblewrap may be there and yet be denied namespaces, as in most containers. Older ones lack --size.
        for self._wrapper in [*_bubblewraps(python), []]:
            if self.passes(["import math, hashlib"]):
                self.isolation = "bubblewrap" if self._wrapper else "process"
                return
        raise ThermoError(f"code cannot be graded here: {python} fails to run an empty program under limits")

    def passes(self, sources: Sequence[str]) -> bool:
        """Whether they all run to their end, in one namespace. No exit status can stand for that, so a token does."""
        token = secrets.token_hex(16)
        limits = {"RLIMIT_CPU": CPU_SECONDS, "RLIMIT_AS": MEMORY_BYTES, "RLIMIT_FSIZE": FILE_BYTES}
        limits |= {"RLIMIT_NPROC": 0, "RLIMIT_CORE": 0, "RLIMIT_NOFILE": 64}
        order = marshal.dumps({"sources": list(sources), "token": token, "limits": limits, "seconds": CLOCK_SECONDS})
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, tempfile.TemporaryFile() as reply:
                self._run(order, scratch, reply.fileno())
                reply.seek(0)
                return reply.read(len(token)) == token.encode()
        except OSError as error:
            raise ThermoError(f"a process for generated code could not be started: {error.strerror}") from error

    def _run(self, order: bytes, scratch: str, reply: int) -> None:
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
            timer = threading.Timer(CLOCK_SECONDS, _kill_group, [process.pid])
            try:
                timer.start()
                process.communicate(order)
            finally:
                timer.cancel()
                _kill_group(process.pid)


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _bubblewraps(python: str) -> list[list[str]]:
    """No network, no other process in sight, and no file but the interpreter and the libraries."""
    if (program := shutil.which("bwrap")) is None:
        return []
    command = [program, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--dev", "/dev"]
    for path in (*_SYSTEM, python, f"{sys.base_prefix}/lib", f"{sys.base_prefix}/lib64"):
        for spelling in dict.fromkeys([path, os.path.realpath(path)]):
            command += ["--ro-bind-try", spelling, spelling]
    scratch = ["--tmpfs", "/scratch", "--chdir", "/scratch", "--remount-ro", "/dev", "--remount-ro", "/"]
    return [[*command, "--size", str(SCRATCH_BYTES), *scratch], [*command, *scratch]]
