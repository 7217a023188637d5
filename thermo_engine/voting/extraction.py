"""Finds the final answer in a trace's text.

Patterns that scan the whole text repeat only a bounded number of times, and the others see only a short passage, so
time is linear in the text's length.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Literal, get_args

from thermo_engine.errors import InputError
from thermo_engine.tags import THINK_CLOSE, THINK_OPEN

Task = Literal["math", "choice", "text"]
TASKS: tuple[Task, ...] = get_args(Task)


_PASSAGE = 600  # characters read after "the answer is", and the longest reply that can be a bare answer
_ATTEMPTS = 8  # how many of the last boxes or markers are tried

_COLOUR = re.compile(r"(?:\x1b\[|\x9b)[0-9;:]{0,64}[mK]|\x1b\(B")
_BOX_TOKEN = re.compile(r"\\(?:boxed|fbox|framebox)\s{0,8}\{|\\boxed {1,8}(?P<bare>[^\s${}]{1,80})|\\.|[{}]", re.S)
_BOX_JOINER = re.compile(
    r"(?:[\s$]|\\[()\[\], ]|\\q?quad)*+(,? ?(?:\\text\{ ?)?(?:and|or)(?: ?\})?|,)"
    r"(?:[\s$]|\\[()\[\], ]|\\q?quad)*+(?:[a-z] ?= ?)?"
)
_MARKER = re.compile(
    r"\banswer(?: to (?:the|this|your) (?:question|problem))?[*_ ]{0,4}"
    r"(?:(?:is|would be|should be|must be|will be)\b[*_ ]{0,4}:?|[:=：]|(?<=\*\*)(?=\n))"
    r"|^[#* ]{0,8}final answer[* ]{0,4}$"
    r"|答案\s?[是为:：]{1,2}"
    r"|(?P<terse>^ {0,4}(?-i:A):|####)",
    re.I | re.M,
)
_CHOICE_MARKER = re.compile(
    r"\b(?:correct|best|right) (?:option|choice)[* ]{0,4}(?:is\b:?|:)"
    r"|\bI(?: would|'d|'ll| will)? (?:choose|pick|select|go with)\b"
    r"|\banswer[\"'] ?:|\banswer [-–—] |(?:答案|故|应)选"
    r"|\banswer(?: choice)? is(?: (?:most|likely|probably|clearly|definitely|therefore|thus|indeed)\b){0,2}"
    r"|\b(?:therefore|thus|hence|so),? (?=\**\(?(?-i:[A-J])\)?\** is (?:the )?(?:correct|right|best)\b)"
    r"|(?=\b(?:option|choice) \(?(?-i:[A-J])\)?\*{0,2} is (?:the )?(?:correct|right|best)\b)",
    re.I,
)
_SPAN = r"\$\$(?P<a>[^$]+)\$\$|\\\[(?P<b>.+?)\\\]|\\\((?P<c>.+?)\\\)|(?<!\\)\$(?P<d>[^$\n]+)(?<!\\)\$(?!\d)"
_NUMBER = (
    r"(?:(?<![\w)])[-−](?:\\?\$)?)?"
    r"(?:\\[dt]?frac\{\d+\}\{\d+\}|\d+ \d+/\d+|(?<![A-Za-z_\d])(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:e[-+]?\d+)?"
    r"(?:[/:^]\d+)?|(?<![\w.])\.\d+)(?:\\?%| (?:thousand|million|billion|trillion)\b)?"
)
_VALUE = re.compile(f"{_SPAN}|{_NUMBER}", re.S)
_BOLD_MARK = re.compile(r"(?<=[\s=])\*\*(?=\S)|(?<=\S)\*\*(?=\s)")  # but not the powers 2**3 and 2 ** 3
# The words before a value say whether it is the result, or only a circumstance such as "after 3 weeks".
_BEFORE_BOLD = re.compile(r"(?<=\w) \*\*\\?\$?\Z")
_BEFORE_RESULT = re.compile(r"\b(?:is|are|was|be|equals) \\?\$?\Z")
_BEFORE_CIRCUMSTANCE = re.compile(r"\b(?:after|in|for|on|over|with|at|from|the|all|each) \\?\$?\Z", re.I)
_NOT_PROSE = re.compile(
    r"\\(?:text\w*|mathrm|mbox|operatorname|begin|end) ?\{[^{}]*\}|\\[A-Za-z]+"
    r"|\b(?:and|or|sqrt|sin|cos|tan|cot|log|ln|exp|mod|pi|inf)\b"
    r"|(?:^|(?<=[,;] ))[A-Za-z]+ ?[:=](?=.*[,;])|(?<=[,;] )[A-Za-z]+ ?[:=]"
)
_PROSE = re.compile(r"[^\W\d_]{4}|(?<![\w^+*/={(-])(?:[^\W\d_]{3}|is|so|it|we|of|to|in|be|I) |[一-鿿]", re.I)
_LETTER = re.compile(
    r"(?:[\s*_$:{\"'`]|\\[(\[]|\\[a-z]+\{|(?i:option|choice|letter)\b)*+"
    r"(?:[(\[]\**(?P<a>[A-Ja-j])\**[)\]]|(?P<b>[a-j])(?=[\s.)*}$]*\Z)"
    # "A molecule" and "I think" open sentences, and "B or C" picks nothing.
    r"|(?P<c>[A-J])(?![\w'’-])(?! (?:or|and) [A-J]\b)(?!(?<=[AI]) (?!because|since|as\b|is\b|which)[a-z]))"
)
_SET_OFF_LETTER = re.compile(
    r"(?<!\w)\(([A-J])\)|\*\*([A-J])(?:\*\*|[.):])|\b(?:is|[Oo]ption|[Cc]hoice) ([A-J])[.)]?\s*\Z"
)


def check_task(task: str) -> None:
    if task not in TASKS:
        raise InputError(f"--task must be math, choice or text, not {task!r}")


def extract_answer(text: str, task: Task, *, thinking: bool = False, truncated: bool = False) -> str | None:
    """The answer that `text` ends on, or None.

    `thinking` says that the prompt opened a thinking block, so that the text is inside it until `</think>`.
    `truncated` says that the text was cut off: then only an explicit answer outside thinking counts.
    """
    check_task(task)
    thoughts, closed, reply = without_colours(text).rpartition(THINK_CLOSE)
    if thinking and not closed:
        return None
    reply, reopened, _ = reply.partition(THINK_OPEN)
    truncated = truncated or bool(reopened)
    if "<answer>" in reply:
        reply, ended, _ = reply.rpartition("<answer>")[2].partition("</answer>")
        truncated = truncated and not ended

    answer = _boxed(reply, task) or _announced(reply, task, truncated)
    if answer or truncated:
        return answer
    return _implied(reply.strip(), task) or _boxed(thoughts, task)


def without_colours(text: str) -> str:
    """Text that was captured from a terminal, without the codes that coloured it."""
    return _COLOUR.sub("", text)


def boxed_answer(text: str) -> str | None:
    """The content of the last box, or of the last few if they are parts of one answer."""
    return _boxed(text, "math")


def choice_letter(passage: str) -> str | None:
    """The option that `passage` opens with: C for `(c)`, `\\text{C}` or `**C.** Neon`."""
    match = _LETTER.match(passage[:_PASSAGE])
    return (match["a"] or match["b"] or match["c"]).upper() if match else None


def _boxes(text: str) -> Iterator[tuple[int, int, slice]]:
    """Start, end and content of each complete box, in the order in which they close."""
    opened: list[tuple[int, re.Match[str]]] = []
    depth = 0
    for token in _BOX_TOKEN.finditer(text):
        if token["bare"]:
            yield token.start(), token.end(), slice(*token.span("bare"))
        elif token[0] == "}":
            depth -= 1
            if opened and opened[-1][0] == depth:
                box = opened.pop()[1]
                yield box.start(), token.end(), slice(box.end(), token.start())
        elif token[0] == "{":
            depth += 1
        elif len(token[0]) > 2:
            opened.append((depth, token))
            depth += 1


def _boxed(text: str, task: Task) -> str | None:
    # An empty box is the prompt's instruction, repeated.
    boxes = [box for box in deque(_boxes(text), _ATTEMPTS) if text[box[2]].strip(" \n.")]
    if not boxes:
        return None
    start, _, content = boxes.pop()
    answer = text[content].strip()
    if task == "choice":
        return choice_letter(answer)
    # Boxes with only a comma, "and" or "or" between them are parts of one answer. Anything else is a correction.
    parts = {answer}
    for earlier_start, end, content in reversed(boxes):
        joiner = _BOX_JOINER.fullmatch(text, end, start) if 0 < start - end < 40 else None
        if not joiner:
            break
        part, start = text[content].strip(), earlier_start
        if part not in parts:
            parts.add(part)
            answer = part + (r" \text{ or } " if "or" in joiner[1] else ", ") + answer
    return answer


def _announced(reply: str, task: Task, truncated: bool) -> str | None:
    """What follows the last "the answer is", "Answer:" or GSM8K's "####"."""
    markers = deque(_MARKER.finditer(reply), _ATTEMPTS)
    if task == "choice":
        markers = deque(sorted([*markers, *deque(_CHOICE_MARKER.finditer(reply), _ATTEMPTS)], key=re.Match.end))
    for marker in reversed(markers):
        passage = reply[marker.end() : marker.end() + _PASSAGE].lstrip(" \t\r\n*:")
        display = _VALUE.match(passage) if passage.startswith(("$$", r"\[")) else None
        sentence, *rest = (
            [display[0], ""] if display else re.split(r"(?<!\.[a-z])\.\**(?:\s|\Z)|\n|。", passage, maxsplit=1)
        )
        sentence = sentence.strip(" \r*")
        if truncated and not rest and not sentence.endswith(("$", ")", "}")):
            continue  # "the answer is 12" may be the start of 125
        if marker.lastgroup == "terse":
            # These also open Markdown headings and list items, so the rest of the line must be the answer alone.
            line = passage.partition("\n")[0].strip()
            answer = _bare(line) if task == "math" else None
        elif task == "choice":
            answer = choice_letter(sentence)
        else:
            answer = sentence if task == "text" else _stated(sentence)
        if answer:
            return answer
    return None


def _stated(sentence: str) -> str | None:
    """The value that a sentence opens with or states, or the result of the sum that it opens with."""
    if bare := _bare(sentence):
        return bare
    clause = re.split(r",? (?:because|since|which|as|when|so|but)\b| \((?=[a-z]{2})", sentence, maxsplit=1)[0]
    if bare := _bare(clause):
        return bare
    start = 0 if "$" in clause or "\\" in clause else clause.rfind("=") + 1
    if values := list(_VALUE.finditer(clause, start)):
        if re.search(r"\w", clause[start : values[0].start()]):
            circumstances = _after(_BEFORE_CIRCUMSTANCE, values)
            plain = [value for value in values if value not in circumstances]
            values = _after(_BEFORE_BOLD, values)[-1:] or _after(_BEFORE_RESULT, values) or plain or values
        return _content(values[0])
    return clause if re.fullmatch(r"(?!not? \w+ing|not )[^\W\d]+(?: [^\W\d]+)?", clause) else None


def _after(words: re.Pattern[str], values: list[re.Match[str]]) -> list[re.Match[str]]:
    return [value for value in values if words.search(value.string, max(value.start() - 12, 0), value.start())]


def _implied(reply: str, task: Task) -> str | None:
    """The best guess for a finished reply that never announces its answer."""
    if task == "text":
        return reply or None
    ending = reply[-_PASSAGE:]
    if task == "choice":
        last_line = ending.rpartition("\n")[2]
        listed = len(re.findall(r"^\W{0,4}[A-J][.):]", ending, re.M)) > 1
        if not listed and (letter := choice_letter(reply) or choice_letter(last_line)):
            return letter
        letters = {"".join(groups) for groups in _SET_OFF_LETTER.findall(last_line)}
        return letters.pop() if len(letters) == 1 and not (listed and choice_letter(last_line)) else None
    if len(reply) <= _PASSAGE and ("\n" not in reply or reply.startswith(("$$", "\\"))):
        if bare := _bare(reply):
            return bare
        if re.fullmatch(r"[^\W\d]+\.?", reply):
            return reply.rstrip(".")
    # A lone variable, as in "so 5 is the value of $x$", is not a result.
    values = [value for value in _VALUE.finditer(ending) if not re.fullmatch(r"[A-Za-z]?", _content(value))]
    bold = [value for value in _after(_BEFORE_BOLD, values) if not re.search(r"\n|\. |=", ending[value.end() :])]
    return _content(bold[0] if len(bold) == 1 else values[-1]) if values else None


def _bare(passage: str) -> str | None:
    """`passage` itself, if it is mathematics with no prose around it."""
    passage = _BOLD_MARK.sub("", passage.strip().rstrip(".").strip("* "))
    if not re.search(r"\w", passage) or _PROSE.search(_NOT_PROSE.sub("#", passage)):
        return None
    whole = _VALUE.match(passage)
    return _content(whole) if whole and whole.end() == len(passage) else _result(passage)


def _content(value: re.Match[str]) -> str:
    return _result((value["a"] or value["b"] or value["c"] or value["d"] or value[0]).strip().rstrip("."))


def _result(formula: str) -> str:
    """7 for `3 + 4 = 7`. An equation with unknowns is an answer as it stands."""
    working, _, result = formula.rpartition("=")
    return formula if re.search(r"[A-Za-z<>]", re.sub(r"\\[A-Za-z]+| x ", "", working)) else result.strip()
