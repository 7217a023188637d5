"""Checks of the files that commands write, so that none destroys what is there unasked."""

import os
from collections.abc import Mapping
from pathlib import Path

from thermo_engine.errors import InputError


def check_output(file: Path, flag: str, *, overwrite: bool) -> None:
    """For before the work starts."""
    if os.path.isdir(file):
        raise InputError(f"{flag} {file} is a folder; name a file")
    if has_content(file) and not overwrite:
        raise InputError(f"{flag} {file} exists; name another file, or add --overwrite")
    if not os.path.isdir(file.parent):
        raise InputError(f"{flag} {file} is in a folder that does not exist; create {file.parent}")
    if not os.access(file if os.path.exists(file) else file.parent, os.W_OK):
        raise InputError(f"{flag} {file} cannot be written: permission denied")


def write_files(contents: Mapping[Path, bytes], *, overwrite: bool) -> None:
    """Writes none of them if one would be lost."""
    try:
        for file, content in contents.items():
            if not overwrite and would_be_lost(file, content):
                raise InputError(f"{file} exists; write somewhere else, or add --overwrite")
        for file, content in contents.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {error.filename or file}: {error.strerror}") from None


def would_be_lost(file: Path, content: bytes) -> bool:
    """A file that already has these very bytes loses nothing."""
    return has_content(file) and (file.stat().st_size != len(content) or file.read_bytes() != content)


def has_content(file: Path) -> bool:
    """A device, a pipe or an empty file has nothing to lose."""
    return os.path.isfile(file) and os.path.getsize(file) > 0
