"""A checkpoint's files by name, wherever they live: which hold its weights, and what tells them from others."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thermo_engine.checkpoint.config import one_line
from thermo_engine.errors import InputError, option

MAX_TEXT_BYTES = 256 << 20  # The largest tokenizers have a tenth of that.


@dataclass(frozen=True)
class Source:
    """The files of one checkpoint or adapter, in a folder or on the Hub."""

    name: str
    revision: str | None
    files: frozenset[str]  # The names at the top level.
    fetch: Callable[[str], Path]  # From one of those names to a local file, downloading it if need be.

    def read_text(self, file: str) -> str:
        try:
            if (path := self.fetch(file)).stat().st_size > MAX_TEXT_BYTES:
                raise InputError(f"{self.name}: {file} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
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


_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def has_shards(source: Source) -> bool:
    return not source.files.isdisjoint({_SINGLE, _INDEX})


def find_shards(source: Source) -> list[str]:
    if _SINGLE in source.files:  # As in transformers, this wins over an index left behind by an earlier save.
        return [_SINGLE]
    if _INDEX in source.files:
        return _indexed(source)
    if any(file.endswith(".safetensors") for file in source.files):
        raise InputError(f"{source.name} has neither {_SINGLE} nor {_INDEX}; copy or download the missing file.")
    if any(file.endswith((".bin", ".pt", ".pth", ".ckpt")) for file in source.files):
        raise InputError(
            f"{source.name} has only pickled weights, which can run code when loaded; convert them to safetensors."
        )
    raise InputError(
        f"{source.name} has no {_SINGLE}; download the weights, "
        f"or use {option('random_weights', True)} to run its shape alone."
    )


def _indexed(source: Source) -> list[str]:
    places = source.read_json(_INDEX).get("weight_map")
    if not places or not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise source.damaged(_INDEX, "no `weight_map` from tensors to files")
    shards = sorted(set(places.values()))
    for shard in shards:
        if any(char in shard for char in "/\\:") or not shard.isprintable() or not shard.endswith(".safetensors"):
            raise InputError(
                f"{source.name}: {_INDEX} names '{one_line(shard)}', which is outside its folder or not a safetensors "
                "file; get the checkpoint from a source that you trust."
            )
        if shard not in source.files:
            raise InputError(f"{source.name}: the shard {one_line(shard)} is missing; copy or download it.")
    return shards


# Notes and results that are saved beside a model do not make it another model.
_MODEL_FILE = re.compile(r".*\.safetensors|(?:.*config|tokenizer|chat_template|.*tokens|vocab|merges)(?:_map)?\.\w+")


def folder_hash(folder: Path) -> str | None:
    """A folder has no commit, and training often saves new weights under the old name."""
    if not folder.is_dir():
        return None
    hashed = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if _MODEL_FILE.fullmatch(path.name) and path.is_file():
            try:
                with path.open("rb") as file:
                    hashed.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise InputError(f"cannot read {path}: {error.strerror}") from None
    return f"sha256:{hashed.hexdigest()}"
