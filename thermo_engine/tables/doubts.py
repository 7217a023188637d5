"""Warns of cells that can be read, but were probably changed on their way into the file."""

import re
from collections.abc import Callable, Iterable, Iterator

from thermo_engine.errors import doubt
from thermo_engine.tables.row import Row

# What JSON makes of a LaTeX command whose one backslash starts a valid escape.
_SWALLOWED = {"\b": "oxed|egin|eta|inom|ar\\{", "\f": "rac|orall", "\t": "imes|heta|ext\\{|frac", "\r": "ight"}
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_CHANGED_ANSWERS = {
    rf"\d\d?-{_MONTH}|{_MONTH}-\d\d": "which may be a fraction that a spreadsheet took for a date",
    r"\d[.,]\d{5}E\+\d\d": "which may be a long number that a spreadsheet rounded",
    r"-?0,\d+": "which is read as a list; a decimal needs a point",
}


def doubting(rows: Iterable[Row], *, of_prompts: bool) -> Iterator[Row]:
    """The same rows. Each kind of doubt is raised once, so that a large file does not fill the screen."""
    checks: list[Callable[[Row], str | None]] = [_swallowed_backslash, _changed_answer]
    if of_prompts:
        checks.append(_two_prompts)
    for row in rows:
        for check in checks[:]:
            if cause := check(row):
                doubt(f"{row.where}: {cause}")
                checks.remove(check)
        yield row


def _swallowed_backslash(row: Row) -> str | None:
    for name, text in row.texts("prompt", "text", "gold", "answer"):
        for control, rests in _SWALLOWED.items():
            if control in text and (found := re.search(f"{control}({rests})", text)):
                command = "bftr"["\b\f\t\r".index(control)] + found[1].rstrip("{")
                return f"`{name}` has a control character where \\{command} may be meant; in JSON, write \\\\{command}"
    return None


def _changed_answer(row: Row) -> str | None:
    for name, text in row.texts("gold", "answer"):
        for pattern, cause in _CHANGED_ANSWERS.items():
            if re.fullmatch(pattern, text) and (row.commas == "plain" or "E" in text or "," not in text):
                return f"`{name}` is {text}, {cause}"
    return None


def _two_prompts(row: Row) -> str | None:
    """A prompt is often its question with an instruction, so only a bare number is suspect."""
    first, *others = [*row.texts("prompt")] or [("", "")]
    if others and first[1].strip().isdecimal():
        return f"`{first[0]}` is used as the prompt, but is only a number; try --column prompt={others[0][0]}"
    return None
