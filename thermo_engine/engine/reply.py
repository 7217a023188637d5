"""A trace's text as it grows, and the rules that need text: stop strings and the thinking budget."""

from dataclasses import dataclass

from thermo_engine.checkpoint import TextStream
from thermo_engine.engine.request import LiveTrace
from thermo_engine.tags import THINK_CLOSE, THINK_OPEN


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    closing: list[int]  # What is forced once they are spent.


def is_thinking(text: str, before: bool) -> bool:
    """Whether a thinking block is open after `text`, given whether one was before it."""
    opened, closed = text.rfind(THINK_OPEN), text.rfind(THINK_CLOSE)
    return before if opened == closed else opened > closed


class Reply:
    def __init__(
        self,
        trace: LiveTrace,
        stream: TextStream,
        stops: tuple[str, ...],
        budget: ThinkingBudget | None,
        thinking: bool,
    ) -> None:
        self._trace = trace
        self._stream = stream
        self._stops = stops
        self._budget = budget
        self._thinking = thinking
        self._held = ""  # The end of the text, while it may be the start of a stop string.
        self._recent = ""  # Enough of the end to complete a thinking tag.
        self._read = 0
        self._enforce_budget("")

    def catch_up(self) -> str:
        """Reads the trace's new tokens, and returns the text that is now certain. It may end or steer the trace."""
        trace, text = self._trace, ""
        for token in trace.tokens[self._read :]:
            if token not in trace.request.stop_ids:
                text += self._stream.push(token)
        self._read = len(trace.tokens)
        if trace.finish_reason:
            text += self._stream.flush()
        self._enforce_budget(text)
        return self._cut_at_stop(self._held + text) if self._stops else text

    def _enforce_budget(self, text: str) -> None:
        if self._budget is None:
            return
        text = self._recent + text
        self._thinking, self._recent = is_thinking(text, self._thinking), text[-len(THINK_CLOSE) :]
        spent = self._thinking and self._read >= self._budget.tokens
        if spent:
            self._trace.forced += self._budget.closing
        if spent or THINK_CLOSE in text:
            self._budget = None
        # A token early, since the next one may be under way already.
        self._trace.steered = self._budget is not None and self._read + 2 >= self._budget.tokens

    def _cut_at_stop(self, text: str) -> str:
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._trace.finish_reason = "stop"
            return text[: min(found)]
        certain = len(text)
        if not self._trace.finish_reason:
            starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
            certain = next(starts, certain)
        self._held = text[certain:]
        return text[:certain]
