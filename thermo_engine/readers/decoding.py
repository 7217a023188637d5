"""Opens a file or standard input, and works out the encoding of its text."""

import codecs
import io
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from thermo_engine.errors import InputError

Source = str | os.PathLike[str]

MAX_ROW_BYTES = 256 << 20  # `generate` writes about 60 MB for 110 traces of 16,000 tokens with log-probabilities

_CHUNK = 1 << 20
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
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
    """A seekable file: a pipe is copied first, as finding the encoding takes a pass of its own."""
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
    return io.TextIOWrapper(file, _encoding(file, name, may_be_torn), errors="replace")


def whole(text: IO[str], name: str, what: str = "the file") -> str:
    size = 0
    while part := text.read(_CHUNK):  # Measured first, so that a refusal costs no memory.
        if (size := size + len(part)) > MAX_ROW_BYTES:
            raise too_large(name, what)
    text.seek(0)
    return text.read()


def read_text(path: Source) -> str:
    """All of a text file, or of standard input for `-`, in UTF-8, UTF-16, UTF-32 or Windows-1252."""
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


def _encoding(file: IO[bytes], name: str, may_be_torn: bool) -> str:
    head = file.read(4096)
    for start, complaint in _NOT_TEXT.items():
        if head.startswith(start):
            raise InputError(f"{name} {complaint}")
    encoding = next((encoding for mark, encoding in _MARKS if head.startswith(mark)), "utf-8")
    if encoding == "utf-8":
        # With no mark, UTF-16 shows by the zero half of each ASCII character.
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > 4 * min(even, odd) + len(head) // 16:
            encoding = "utf-16-be" if even > odd else "utf-16-le"
    bad_line = _first_bad_line(file, name, encoding)
    if bad_line and encoding == "utf-8" and _looks_western(file, name) and not _first_bad_line(file, name, "cp1252"):
        encoding = "cp1252"
    elif bad_line and _first_bad_line(file, name, encoding, to_the_end=not may_be_torn):
        family = "-".join(encoding.upper().split("-")[:2])
        raise InputError(f"{name}, line {bad_line}: this is not valid {family} text; save the file as UTF-8")
    file.seek(0)
    return encoding


def _first_bad_line(file: IO[bytes], name: str, encoding: str, *, to_the_end: bool = True) -> int | None:
    file.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)("strict"), 1
    try:
        for chunk in _chunks(file, name):
            text, nul, _ = decoder.decode(chunk).partition("\0")
            line += text.count("\n")
            if nul:
                raise InputError(f"{name}, line {line}: there is a NUL byte, so this is not text; save it as UTF-8")
        decoder.decode(b"", final=to_the_end)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None


def _looks_western(file: IO[bytes], name: str) -> bool:
    """Nearly any bytes decode as Windows-1252, so rule out damaged UTF-8 and the long runs of other alphabets."""
    file.seek(0)
    foreign = re.compile(rb"[\xc2-\xcf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x80-\xff]{4}")
    return not any(foreign.search(chunk) for chunk in _chunks(file, name))
