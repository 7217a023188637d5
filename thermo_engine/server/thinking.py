"""Parts a reply's thinking from its answer, as the text arrives."""

from typing import Literal

from thermo_engine.tags import THINK_CLOSE, THINK_OPEN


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
