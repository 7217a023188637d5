"""The tags that reasoning models write around their thinking."""

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


def is_thinking(text: str, before: bool) -> bool:
    """Whether a thinking block is open after `text`, given whether one was before it."""
    opened, closed = text.rfind(THINK_OPEN), text.rfind(THINK_CLOSE)
    return before if opened == closed else opened > closed
