"""A run folder's one writer. However it is stopped, what it leaves can be resumed."""

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, Self

from thermo_engine.errors import InputError, ThermoError
from thermo_engine.evaluation.folder import CUT_OFF, GRADES, MANIFEST, PROBLEMS, TRACES, RunFolder, StoredTrace
from thermo_engine.evaluation.manifest import Manifest
from thermo_engine.evaluation.problems import ProblemSet

_SYNC_SECONDS = 5.0
_BLOCK = 1 << 16


class RunWriter:
    """Holds the folder's lock, which the system frees however the process ends."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._synced = folder, time.monotonic()
        check_usable(folder)
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            self._file = os.open(folder.path / TRACES, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise InputError(f"--out {folder.path} cannot be written: {error.strerror}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(self._file), os.stat(folder.path / TRACES)):
                raise BlockingIOError  # The other writer replaced the file after this one had opened it.
        except OSError as error:
            os.close(self._file)
            if isinstance(error, BlockingIOError):
                raise InputError(f"another eval is writing to {folder.path}; wait, or give another --out") from None
            raise InputError(f"--out {folder.path} cannot be locked ({error.strerror}); use another disk") from None

    def begin(self, manifest: Manifest, problems: ProblemSet) -> None:
        """The manifest comes last: until it is there, the folder is not a run."""
        with self._explained():
            self._drop_torn_line()
            if not (self._folder.exists() and (self._folder.path / PROBLEMS).exists()):
                self._folder.replace(PROBLEMS, [problems.lines])
            self._folder.replace(MANIFEST, [manifest.to_bytes()])

    def set_aside(self, is_cut_short: Callable[[StoredTrace], bool]) -> None:
        """Moves the traces that will be continued to their own file, so that traces.jsonl never mixes two limits.

        They are copied before they are removed, so a kill at any point loses none.
        """
        folder = self._folder
        with self._explained():
            self._drop_torn_line()
            if not (moved := {(trace.row["id"], trace.slot) for trace in folder.traces() if is_cut_short(trace)}):
                return

            def lines(name: str, are_moved: bool) -> Iterator[bytes]:
                traces = folder.traces(name=name) if (folder.path / name).exists() else ()
                return (_line(trace.row) for trace in traces if ((trace.row["id"], trace.slot) in moved) == are_moved)

            folder.replace(CUT_OFF, chain(lines(TRACES, True), lines(CUT_OFF, False)))
            (folder.path / GRADES).unlink(missing_ok=True)  # It gives each trace by its place in the old file.
            self._replace_traces(lines(TRACES, False))

    def finish(self) -> None:
        """For when nothing is missing, and so every trace that was set aside has been continued."""
        with self._explained():
            os.fsync(self._file)
            (self._folder.path / CUT_OFF).unlink(missing_ok=True)

    def append(self, row: dict[str, Any]) -> None:
        line = _line(row)
        with self._explained():
            try:
                while line:
                    line = line[os.write(self._file, line) :]
            except BaseException:
                self._drop_torn_line()
                raise
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file)
                self._synced = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._explained():
            try:
                os.fsync(self._file)
            finally:
                os.close(self._file)

    def _replace_traces(self, lines: Iterator[bytes]) -> None:
        """The lock is on the file, so the new one is locked before it takes the old one's name."""
        partial = self._folder.path / f".{TRACES}.partial"
        new = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
        try:
            fcntl.flock(new, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with open(new, "ab", closefd=False) as file:
                file.writelines(lines)
            os.fsync(new)
            partial.replace(self._folder.path / TRACES)
            os.dup2(new, self._file, inheritable=False)
        finally:
            os.close(new)
            partial.unlink(missing_ok=True)

    def _drop_torn_line(self) -> None:
        end = size = os.fstat(self._file).st_size
        while end:
            start = max(0, end - _BLOCK)
            end = start + os.pread(self._file, end - start, start).rfind(b"\n") + 1
            if end > start:
                break
        if end < size:
            os.ftruncate(self._file, end)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ThermoError(
                f"cannot write to {self._folder.path}: {error.strerror}. "
                "The traces so far are safe; make room, and the same command will resume"
            ) from error


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, separators=(",", ":")).encode() + b"\n"


def check_usable(folder: RunFolder) -> None:
    """A new run needs a folder with nothing in it that it could overwrite or be mixed with."""
    path = folder.path
    if os.path.isfile(path):
        raise InputError(f"--out {path} is a file; name a folder")
    if folder.exists():
        return
    traces = path / TRACES
    if os.path.isfile(traces) and traces.stat().st_size:
        raise InputError(f"--out {path} holds {TRACES} with no {MANIFEST}; give another --out")
    # A start that was cut short leaves problems beside an empty traces.jsonl.
    for name in () if os.path.isfile(traces) else (PROBLEMS, GRADES, CUT_OFF):
        if os.path.exists(path / name):
            raise InputError(f"--out {path} holds a {name} that is not a run's; give another --out")
