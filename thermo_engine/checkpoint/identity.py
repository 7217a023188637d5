"""Tells one model in a folder from another."""

import hashlib
import re
from pathlib import Path

from thermo_engine.errors import InputError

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
