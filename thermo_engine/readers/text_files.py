"""Opens a file or standard input as text, and refuses one that is not text or has a line over the limit."""

import codecs
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from thermo_engine.errors import InputError, warn

Source = str | os.PathLike[str]

MAX_ROW_BYTES = 256 << 20  # `generate` writes about 60 MB for 110 traces of 16,000 tokens with log-probabilities.

_CHUNK = 1 << 20
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# What Windows saves in the West, China, Japan and Korea. With a second one-byte code page to choose from, chardet
# misreads short files: it takes `Café` for Cyrillic.
_CODE_PAGES = ("cp1252", "gb18030", "cp950", "cp932", "cp949")
_NOT_TEXT = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet; save it as CSV",
    b"\x1f\x8b": "is compressed; unpack it, or pipe it in and give - as the file",
}


def name_of(path: Source) -> str:
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


def too_large(where: str, what: str = "the row") -> InputError:
    return InputError(f"{where}: {what} is larger than the limit of {MAX_ROW_BYTES >> 20} MiB")


class CutShort(InputError):
    """The file ends in the middle of its last line, as it does when its writer was killed or the disk was full."""

    def __init__(self, message: str, where: str = "") -> None:
        super().__init__(message)
        self.where = where


@contextmanager
def open_bytes(path: Source) -> Iterator[IO[bytes]]:
    """A seekable file: a pipe is copied first, since a file is checked in one pass and read in another."""
    name = name_of(path)
    with ExitStack() as stack:
        try:
            file = (
                sys.stdin.buffer
                if os.fspath(path) == "-"
                else stack.enter_context(open(os.path.expanduser(path), "rb"))
            )
            if os.fspath(path) == "-" or not file.seekable():
                copy = stack.enter_context(tempfile.TemporaryFile())
                copy.writelines(_chunks(file, name))
                copy.seek(0)
                file = copy
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror or error}") from None
        yield file


def as_text(file: IO[bytes], name: str, *, may_be_torn: bool = False) -> IO[str]:
    """The file's text, with every kind of line end read as a line feed. A torn last character is read as U+FFFD."""
    import chardet  # Loaded here, so that commands which read no file do not wait for it.

    found = chardet.detect(
        _sample(file, name), max_bytes=2 * _CHUNK, include_encodings=_UNICODE + _CODE_PAGES, compat_names=False
    )
    encoding = found["encoding"] or "utf-8"  # chardet names none for text that starts like a binary format.
    _check_text(file, name, encoding, may_be_torn)
    if encoding not in _UNICODE:
        warn(f"{name} is not UTF-8, and is read as {encoding}; if its letters come out wrong, save it as UTF-8")
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors="replace")


def whole(text: IO[str], name: str, what: str = "the file") -> str:
    size = 0
    while part := text.read(_CHUNK):  # Measured first, so that a refusal costs no memory.
        if (size := size + len(part)) > MAX_ROW_BYTES:
            raise too_large(name, what)
    text.seek(0)
    return text.read()


def read_text(path: Source) -> str:
    """All of a text file, or of standard input for `-`."""
    with open_bytes(path) as file, as_text(file, name_of(path)) as text:
        return whole(text, name_of(path))


def _chunks(file: IO[bytes], name: str) -> Iterator[bytes]:
    """The file in pieces, refusing an overlong line without ever holding it."""
    line, length = 1, 0
    while chunk := file.read(_CHUNK):
        ends = [end for end in (chunk.find(b"\n"), chunk.find(b"\r")) if end >= 0]
        length += min(ends, default=len(chunk))
        if length > MAX_ROW_BYTES:
            raise too_large(f"{name}, line {line}")
        if ends:
            line, length = line + chunk.count(b"\n"), len(chunk) - max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) - 1
        yield chunk


def _sample(file: IO[bytes], name: str) -> bytes:
    """The first stretch that is more than plain ASCII, which says nothing of an encoding and may run for gigabytes."""
    chunks = _chunks(file, name)
    return next((chunk + next(chunks, b"") for chunk in chunks if not chunk.isascii() or b"\0" in chunk), b"")


def _check_text(file: IO[bytes], name: str, encoding: str, may_be_torn: bool) -> None:
    file.seek(0)
    if complaint := _NOT_TEXT.get(start := file.read(4)) or _NOT_TEXT.get(start[:2]):
        raise InputError(f"{name} {complaint}")
    file.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)("strict"), 1
    try:
        for chunk in _chunks(file, name):
            text, nul, _ = decoder.decode(chunk).partition("\0")
            line += text.count("\n")
            if nul:
                raise InputError(f"{name}, line {line}: there is a NUL byte, so this is not text; save it as UTF-8")
        decoder.decode(b"", final=not may_be_torn)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        raise InputError(f"{name}, line {line}: this is not valid {encoding.upper()} text; save it as UTF-8") from None
