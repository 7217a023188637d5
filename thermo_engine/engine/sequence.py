"""A run of tokens and its pages, shared by all the traces that have not yet parted."""

from array import array
from dataclasses import dataclass, field

from thermo_engine.engine.request import LiveTrace, Request
from thermo_engine.engine.tau import digest


@dataclass(eq=False)
class Sequence:
    """All of a request's traces begin as one sequence. It forks where their τ or their sampled tokens first differ."""

    request: Request
    traces: list[LiveTrace]
    tokens: "array[int]"
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    computed: int = 0  # How many tokens have their keys and values in `pages`.
    _keys: list[bytes] = field(default_factory=list)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def end(self) -> int:
        """How far it can be computed for all its traces at once."""
        first = self.traces[0].tau.key
        if len(self.traces) > 1 and any(trace.tau.key != first for trace in self.traces):
            return min(len(self.tokens), self.request.start)
        return len(self.tokens)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache. One whose logits are wanted has to be computed."""
        return min(self.end, len(self.tokens) - 1) if self.request.logits is None else 0

    def copy_for(self, traces: list[LiveTrace]) -> "Sequence":
        return Sequence(self.request, traces, self.tokens[:], self.pages[:], self.computed, self._keys[:])

    def key(self, page: int, size: int) -> bytes:
        """The identity of a full page before `end`: its tokens and τ, and those of every page before it."""
        tau, start = self.traces[0].tau.key, self.request.start
        while len(self._keys) <= page:
            first = len(self._keys) * size
            felt = b"%d:%b" % (max(start, first), tau) if tau and start < first + size else b""
            before = self._keys[-1] if self._keys else b""
            self._keys.append(digest(before, self.tokens[first : first + size].tobytes(), felt))
        return self._keys[page]
