"""A run folder's files. Any number of readers may look on while its one writer appends."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from thermo_engine.errors import InputError, doubt
from thermo_engine.evaluation.manifest import Manifest, Slot
from thermo_engine.evaluation.problems import Problem
from thermo_engine.tables import Row, TraceRow
from thermo_engine.tables.decoding import MAX_ROW_BYTES

MANIFEST, PROBLEMS, TRACES, GRADES = "manifest.json", "problems.jsonl", "traces.jsonl", "grades.jsonl"
CUT_OFF = "cut_off.jsonl"  # The traces that are being continued under a larger limit, as they were.

_FIELDS = {"id": str, "method": str, "variant": int, "sample": int, "text": str, "finish_reason": str, "n_tokens": int}
_BLOCK = 1 << 16


class StoredTrace(NamedTuple):
    """A row of traces.jsonl, and where it is in the file."""

    row: dict[str, Any]
    start: int  # Its line's bytes in traces.jsonl.
    end: int

    @property
    def slot(self) -> Slot:
        return Slot(self.row["method"], self.row["variant"], self.row["sample"])

    @property
    def trace(self) -> TraceRow:
        """It as the reader of all recorded traces sees it, so that every command finds the same answer."""
        return TraceRow(Row(f"{TRACES}, byte {self.start}", ({"thinking": False} | self.row).items()))


class RunFolder:
    """Reads the files of the run at `path`, which need not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def exists(self) -> bool:
        return os.path.isfile(self.path / MANIFEST)

    def manifest(self) -> Manifest:
        if not self.exists():
            raise InputError(f"{self.path} is not a run: it has no {MANIFEST}; give the folder that was eval's --out")
        return Manifest.read(self.path / MANIFEST)

    def problems(self) -> dict[str, Problem]:
        path = self.path / PROBLEMS
        try:
            problems = [Problem.from_dict(json.loads(line)) for line in path.read_bytes().splitlines() if line.strip()]
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is missing or damaged; delete it and repeat the eval command") from error
        return {problem.id: problem for problem in problems}

    def traces(self, start: int = 0, name: str = TRACES) -> Iterator[StoredTrace]:
        """From byte `start`. A last line with no end is still being written, or never will be, and is not a trace."""
        path = self.path / name
        try:
            with path.open("rb") as file:
                file.seek(start)
                while line := file.readline(MAX_ROW_BYTES + 1):
                    if len(line) > MAX_ROW_BYTES:
                        raise self.damage(start, f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB", name)
                    if not line.endswith(b"\n"):
                        doubt(f"{self._place(start, name)}: the last line is cut short; the rows before it are used")
                        return
                    if not line.isspace():
                        yield StoredTrace(self._parse(line, start, name), start, start + len(line))
                    start += len(line)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None

    def damage(self, offset: int, cause: str, name: str = TRACES) -> InputError:
        place = self._place(offset, name)
        return InputError(f"{place}: {cause}; delete that line, and eval will make whatever is missing")

    def replace(self, name: str, chunks: Iterable[bytes]) -> None:
        """A reader, or a crash, meets the old file or the new one."""
        partial = self.path / f".{name}.{os.getpid()}.partial"
        try:
            with partial.open("wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        finally:
            with suppress(OSError):
                partial.unlink()

    def _place(self, offset: int, name: str) -> str:
        path, number = self.path / name, 1
        with path.open("rb") as file:
            while offset > 0 and (block := file.read(min(offset, _BLOCK))):
                number, offset = number + block.count(b"\n"), offset - len(block)
        return f"{path}, line {number}"

    def _parse(self, line: bytes, offset: int, name: str) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            row = json.loads(line)
            if isinstance(row, dict) and all(isinstance(row.get(key), kind) for key, kind in _FIELDS.items()):
                return row
        raise self.damage(offset, "not a whole trace", name)
