"""A problem as a run holds it: what the model is sent, and what its traces are marked against."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

from thermo_engine.tables import Row

GradedTask = Literal["math", "choice", "text", "code"]


@dataclass(frozen=True)
class CodeTest:
    """HumanEval's form: the start of a function, and code that defines `check(function)`."""

    stub: str
    test: str
    entry_point: str

    @classmethod
    def from_row(cls, row: Row) -> "CodeTest":
        stub, test, entry_point = (required(row, name) for name in ("prompt", "test", "entry_point"))
        if not entry_point.strip().isidentifier():
            raise row.error(f"`entry_point` must be a function's name, not {entry_point[:40]!r}")
        return cls(stub, test, entry_point.strip())


@dataclass(frozen=True)
class Problem:
    """A row of problems.jsonl. It has a gold answer or a test of code."""

    id: str
    prompt: str | list[Any]  # With the instruction, before the chat template.
    gold: str | None = None
    level: str | None = None
    code: CodeTest | None = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Problem":
        code = CodeTest(**fields["code"]) if fields.get("code") else None
        return cls(fields["id"], fields["prompt"], fields.get("gold"), fields.get("level"), code)


@dataclass(frozen=True)
class ProblemSet:
    """All the problems of a benchmark or a file, whatever the offset and limit."""

    name: str
    task: GradedTask
    source: str
    problems: list[Problem]

    @cached_property
    def lines(self) -> bytes:
        rows = ({name: value for name, value in asdict(p).items() if value is not None} for p in self.problems)
        return "".join(json.dumps(row) + "\n" for row in rows).encode()

    @property
    def sha256(self) -> str:
        """Of the problems and not of their file, so that a copy in another format is the same data."""
        return hashlib.sha256(self.lines).hexdigest()


def required(row: Row, role: str) -> str:
    if (text := row.text(role)) is None:
        raise row.missing(role)
    return text
