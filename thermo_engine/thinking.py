"""The tags that reasoning models write around their thinking and their answer, and how to follow them in a reply."""

import re
from typing import Literal

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
ANSWER_OPEN, ANSWER_CLOSE = "<answer>", "</answer>"

_ANSWER_TAG = re.compile(f"({ANSWER_OPEN}|{ANSWER_CLOSE})")


def is_thinking(text: str, before: bool) -> bool:
    """Whether a thinking block is open after `text`, given whether one was before it."""
    opened, closed = text.rfind(THINK_OPEN), text.rfind(THINK_CLOSE)
    return before if opened == closed else opened > closed


def _certain_length(text: str, *tags: str) -> int:
    """How much of a growing text is certain: all but an end that may begin a tag, and the line breaks before that."""
    begun = max(size for tag in tags for size in range(len(tag)) if text.endswith(tag[:size]))
    return len(text[: len(text) - begun].rstrip("\n"))


class AnswerFinder:
    """Finds where the answer starts in a growing reply: after the thinking, and after the white space that follows it.

    For a model that `wraps_answer` in tags, the opening tag and the white space after that also come before it.
    """

    def __init__(self, starts_in_thinking: bool, wraps_answer: bool) -> None:
        self._in_thinking, self._after_tag = starts_in_thinking, False
        self._tags = (THINK_CLOSE, ANSWER_OPEN) if wraps_answer else (THINK_CLOSE,)
        self._recent = ""  # Enough of the end of the text to complete a tag.

    def push(self, text: str) -> int:
        """Returns how many characters at the start of this new text come before the answer."""
        seen = self._recent + text
        self._in_thinking = is_thinking(seen, self._in_thinking)
        tag_end = max((seen.rindex(tag) + len(tag) for tag in self._tags if tag in seen), default=0)
        start = max(tag_end - len(self._recent), 0)
        self._after_tag |= tag_end > 0
        self._recent = seen[tag_end:][1 - max(map(len, self._tags)) :]
        if self._in_thinking:
            return len(text)
        if not self._after_tag:
            return 0
        answer = text[start:].lstrip()
        self._after_tag = not answer
        return len(text) - len(answer)


class ThinkingSplitter:
    """Splits a growing reply into the thinking block that opens it, if there is one, and the answer.

    The tags, and the line breaks around them, belong to neither part. The parts do not depend on where the text was
    cut into pieces.
    """

    def __init__(self, starts_in_thinking: bool) -> None:
        self._state: Literal["unknown", "thinking", "answer"] = "thinking" if starts_in_thinking else "unknown"
        self._after_tag = starts_in_thinking
        self._held = ""  # What may yet turn out to be a tag, or the line breaks before one.

    def push(self, text: str, *, last: bool) -> tuple[str, str]:
        """Returns the new thinking and the new answer, less any text that may be the start of a tag."""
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
                certain = _certain_length(thinking, THINK_CLOSE)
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
            certain += before.rstrip("\n") if tag == ANSWER_CLOSE else before
            self._after_tag = True
        rest = parts[-1].lstrip("\n") if self._after_tag else parts[-1]
        end = len(rest) if last else _certain_length(rest, ANSWER_OPEN, ANSWER_CLOSE)
        self._after_tag, self._held = self._after_tag and not end, rest[end:]
        return certain + rest[:end]
