"""A checkpoint's files by name, wherever they live."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thermo_engine.checkpoint.fields import one_line
from thermo_engine.errors import InputError

MOST_TEXT_BYTES = 256 << 20  # The largest tokenizers have a tenth of that.


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None
    files: frozenset[str]  # The names at the top level.
    fetch: Callable[[str], Path]  # From one of those names to a local file, downloading it if need be.

    def read_text(self, file: str) -> str:
        try:
            if (path := self.fetch(file)).stat().st_size > MOST_TEXT_BYTES:
                raise InputError(f"{self.name}: {file} is larger than the limit of {MOST_TEXT_BYTES >> 20} MiB.")
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise self.damaged(file, error) from error

    def read_json(self, file: str) -> dict[str, Any]:
        """The object in a file, or an empty one if the checkpoint has no such file."""
        if file not in self.files:
            return {}
        text = self.read_text(file)
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(file, error) from error
        if not isinstance(value, dict):
            raise self.damaged(file, "not a JSON object")
        return value

    def damaged(self, file: str, cause: object) -> InputError:
        way_out = "copy or download it again"
        if self.revision:
            way_out = f"run `hf download {self.name} {one_line(file)} --revision {self.revision} --force-download`"
        return InputError(
            f"{self.name}: {one_line(file)} is truncated, damaged or unreadable ({one_line(cause)}); {way_out}."
        )


def folder_source(folder: Path) -> Source:
    try:
        return Source(str(folder), None, files_in(folder), folder.absolute().joinpath)
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be read ({error.strerror}); check its permissions.") from error


def files_in(folder: Path) -> frozenset[str]:
    # Links are followed: a snapshot in the Hub's cache consists of nothing else.
    return frozenset(path.name for path in folder.iterdir() if path.is_file())
