"""A run folder's one writer. However it is stopped, what it leaves can be resumed."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from thermo_engine.errors import InputError, ThermoError
from thermo_engine.evaluation.folder import GRADES, MANIFEST, PROBLEMS, TRACES, RunFolder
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

    def append(self, row: dict[str, Any]) -> None:
        line = json.dumps(row, separators=(",", ":")).encode() + b"\n"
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
    for name in () if os.path.isfile(traces) else (PROBLEMS, GRADES):
        if os.path.exists(path / name):
            raise InputError(f"--out {path} holds a {name} that is not a run's; give another --out")
