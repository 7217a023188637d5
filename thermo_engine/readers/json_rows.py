"""Reads JSON Lines a line at a time, and JSON documents: a list of rows, or rows printed over several lines."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Any

from thermo_engine.errors import InputError
from thermo_engine.readers.text_files import CutShort, Source, name_of, read_text, whole

MAX_DEPTH = 64

_CONTAINERS = (dict, list)
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # Joining files leaves byte-order marks between rows.


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    merged = dict(pairs)
    if len(merged) < len(pairs) and (repeated := [key for key, value in pairs if merged[key] not in (value,)]):
        raise ValueError(f"the key {repeated[0]!r} appears twice with different values")
    return merged


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


# In JSON and in Python, the one backslash of \frac or \times starts an escape, and leaves a control character.
_ESCAPES = {"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_SURE_COMMAND = (
    r"\x08[a-z]+|\f(?:rac|orall|box|lat)|\r(?:ight(?:arrow)?|angle|floor|ceil|ho|m)|\n(?:abla|otin|ewline)"
    r"|\t(?:imes|heta|frac|herefore|ext(?:bf|it|rm)?(?=\{)|ilde(?=\{)|riangle(?= [A-Z]{3}))"
    # These could also be a line break or a tab before a word, but not between such neighbours.
    r"|\neq(?<=[\w)} ]\neq)(?= ?(?:[-\\\f]|\d+(?![:.)]\s|\d)|[a-z]\b))"
    r"|\t(?<![\n\t]\t)(?:anh?(?= ?[(^\\\t\d]| [a-zA-Z]\b)|o(?= ?(?:\\|\d)))"
)
_SHORT_COMMAND = r"(?:\n(?:eq?(?![.):])|u|ot|eg|mid)|\t(?:anh?|au|op?|riangle))(?![A-Za-z])"
_SWALLOWED = re.compile(rf"(?:{_SURE_COMMAND})(?![A-Za-z])")
_IN_LINE = rf"(?:[^$\n\t]|{_SHORT_COMMAND}){{1,200}}?"
# As in Pandoc, a dollar sign before a digit begins a price, and never ends a formula.
_FORMULA = re.compile(rf"(?<!\$)\${_IN_LINE}\$(?!\d)|\\\({_IN_LINE}\\\)|\\boxed\{{{_IN_LINE}\}}")


def with_backslashes(text: str) -> str:
    """The text with its LaTeX commands as they were meant. The shortest count only in a formula within one line."""
    text = _SWALLOWED.sub(lambda command: _ESCAPES[command[0][0]] + command[0][1:], text)
    if not re.search(_SHORT_COMMAND, text):
        return text
    return _FORMULA.sub(lambda formula: formula[0].translate(str.maketrans(_ESCAPES)), text)


def json_values(text: IO[str], name: str) -> Iterator[tuple[str, object]]:
    """Each row's place and value."""
    first = next((line.strip("\ufeff \t\n") for line in text if not _SPACE.fullmatch(line)), "")
    text.seek(0)
    if first.startswith("{") and first.rstrip(",").endswith("}"):
        for number, line in enumerate(text, 1):
            try:
                yield from _values(line.rstrip("\n"), name, number)
            except InputError as error:
                if _ends_too_soon(line.rstrip("\n")) and all(map(_SPACE.fullmatch, text)):
                    raise CutShort(error.template, f"{name}, line {number}") from None
                raise
    else:
        yield from _values(
            whole(text, name, "a JSON document, unlike JSON Lines, is read whole, and this one"), name, 1
        )


def read_json(path: Source) -> object:
    """The one value in a file."""
    name, text = name_of(path), read_text(path).rstrip("\x1a \t\n")
    if (start := len(text) - len(text.lstrip("\ufeff \t\n"))) == len(text):
        raise InputError(f"{name} is empty")
    value, end = _decode(text, start, name, 1 + text.count("\n", 0, start))
    if rest := text[end:].lstrip():
        line = 1 + text.count("\n", 0, len(text) - len(rest))
        raise InputError(f"{name}, line {line}: there is more after the end of the JSON; put all rows in one list")
    return value


def parse_cell(text: str, where: str) -> object:
    """The JSON held in one cell of a table."""
    value, end = _decode(text.strip(), 0, where, None)
    if end < len(text.strip()):
        raise InputError(f"{where}: not valid JSON: there is text after the end")
    return value


def _values(text: str, name: str, line: int) -> Iterator[tuple[str, object]]:
    """The values in `text`, which starts on `line`. An outer list is stepped through, to know each row's line."""
    at, counted, in_list = 0, 0, False
    while True:
        space = _SPACE.match(text, at)
        assert space is not None
        at = space.end()
        line, counted = line + text.count("\n", counted, at), at
        if at == len(text):
            break
        if text[at] in (",]" if in_list else ",["):
            in_list ^= text[at] != ","
            at += 1
        else:
            value, at = _decode(text, at, name, line)
            yield f"{name}, line {line}", value
    if in_list:
        raise InputError(f"{name}, line {line}: the list never closes; is the file cut short?")


def _decode(text: str, at: int, name: str, line: int | None) -> tuple[object, int]:
    def place(lines_on: int = 0) -> str:
        return name if line is None else f"{name}, line {line + lines_on}"

    try:
        value, end = _DECODER.raw_decode(text, at)
    except json.JSONDecodeError as error:
        where = place(text.count("\n", at, error.pos))
        raise InputError(
            f"{where}: not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}{_hint(error)}"
        ) from None
    except ValueError as error:
        raise InputError(f"{place()}: {error}") from None
    except RecursionError:
        pass
    else:
        if _depth(value) <= MAX_DEPTH:
            return value, end
    raise InputError(f"{place()}: nested deeper than the limit of {MAX_DEPTH} levels")


def _ends_too_soon(line: str) -> bool:
    """Whether the line is the start of a valid object, and not one with a mistake in it."""
    try:
        _DECODER.decode(line.lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        in_last_value = re.fullmatch(r'[^,:{}\[\]"]*', error.doc[error.pos :]) and "Extra" not in error.msg
        return error.doc.lstrip().startswith("{") and bool(in_last_value or "Unterminated" in error.msg)
    except (ValueError, RecursionError):
        pass
    return False


def _hint(error: json.JSONDecodeError) -> str:
    """The usual causes, in text that was typed by hand, printed by Python or pasted from a chat."""
    before, after = error.doc[max(error.pos - 80, 0) : error.pos].rstrip(), error.doc[error.pos : error.pos + 8]
    causes = {
        "a backslash is written \\\\": "escape" in error.msg,
        "remove the Markdown fence": after.startswith("```"),
        "JSON has no comments": after.startswith(("//", "/*", "#")),
        'text goes in straight double quotes (")': after.startswith(tuple("'‘’“”„")),
        "write true, false and null, in lower case": after.startswith(("True", "False", "None")),
        "remove the comma before the closing bracket": before.endswith(",") and after.startswith(("]", "}")),
        "the text ends too soon; is the file cut short?": not after or "Unterminated" in error.msg,
    }
    return next((f"; {cause}" for cause, applies in causes.items() if applies), "")


def _depth(value: object) -> int:
    depth = 0
    level: Iterable[Any] = [value]
    while containers := [item for item in level if type(item) in _CONTAINERS]:
        depth += 1
        level = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in containers)
    return depth
