"""The tags that reasoning models write around their thinking."""

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
