"""Parts a reply's thinking from its answer, as the text arrives."""

import re
from typing import Literal

from thermo_engine.tags import THINK_CLOSE, THINK_OPEN

_ANSWER_OPEN, _ANSWER_CLOSE = "<answer>", "</answer>"
_ANSWER_TAG = re.compile(f"({_ANSWER_OPEN}|{_ANSWER_CLOSE})")


class ThinkingSplitter:
    """Thinking is a block that opens the reply. Its tags, and the line breaks around them, belong to neither part.

    The parts do not depend on where the text was cut into pieces.
    """

    def __init__(self, starts_in_thinking: bool) -> None:
        self._state: Literal["unknown", "thinking", "answer"] = "thinking" if starts_in_thinking else "unknown"
        self._after_tag = starts_in_thinking
        self._held = ""  # What may yet turn out to be a tag, or the line breaks before one.

    def push(self, text: str, *, last: bool) -> tuple[str, str]:
        """What is now certain of the thinking, and of the answer."""
        text, self._held, thinking = self._held + text, "", ""
        if self._state == "unknown":
            if text.lstrip().startswith(THINK_OPEN):
                text, self._state, self._after_tag = text.lstrip().removeprefix(THINK_OPEN), "thinking", True
            elif THINK_OPEN.startswith(text.lstrip()) and not last:
                text, self._held = "", text
            else:
                self._state = "answer"
        if self._state == "thinking":
            thinking, closed, text = self._trimmed(text).partition(THINK_CLOSE)
            if closed:
                thinking, self._state, self._after_tag = thinking.rstrip("\n"), "answer", True
            elif not last:
                begun = max(size for size in range(len(THINK_CLOSE)) if thinking.endswith(THINK_CLOSE[:size]))
                certain = len(thinking[: len(thinking) - begun].rstrip("\n"))
                thinking, self._held = thinking[:certain], thinking[certain:]
        return thinking, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text


class AnswerUnwrapper:
    """Drops the tags that Hunyuan writes around every answer, and the line breaks inside them, as the text arrives."""

    def __init__(self) -> None:
        self._after_tag = False
        self._held = ""  # What may yet turn out to be a tag, or the line breaks before one.

    def push(self, text: str, *, last: bool) -> str:
        parts, certain = _ANSWER_TAG.split(self._held + text), ""
        for before, tag in zip(parts[:-1:2], parts[1::2], strict=True):
            before = before.lstrip("\n") if self._after_tag else before
            certain += before.rstrip("\n") if tag == _ANSWER_CLOSE else before
            self._after_tag = True
        rest = parts[-1].lstrip("\n") if self._after_tag else parts[-1]
        tags = (_ANSWER_OPEN, _ANSWER_CLOSE)
        begun = max(size for tag in tags for size in range(len(tag)) if rest.endswith(tag[:size]))
        end = len(rest) if last else len(rest[: len(rest) - begun].rstrip("\n"))
        self._after_tag, self._held = self._after_tag and not end, rest[end:]
        return certain + rest[:end]
