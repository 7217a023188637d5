"""A run of tokens and its pages, shared by all the traces that have not yet parted."""

from array import array
from dataclasses import dataclass, field

from thermo_engine.engine.pages import PagePool
from thermo_engine.engine.request import LiveTrace, Request
from thermo_engine.engine.tau import digest

UNKNOWN = -1  # Stands for a last token that the device has drawn and the host has not yet seen.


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

    def copy_for(self, traces: list[LiveTrace]) -> "Sequence":
        """The caller holds the pages once more."""
        return Sequence(self.request, traces, self.tokens[:], self.pages[:], self.computed, self._keys[:])

    def release(self, pool: PagePool) -> None:
        pool.release(self.pages)
        del self.pages[:]
        self.computed = 0

    def keys_ahead(self, size: int) -> list[bytes]:
        """Of the pages that it could yet take from the prefix cache: none with a token whose logits are wanted."""
        reusable = 0 if self.request.reader else min(self.end, len(self.tokens) - 1)
        return [self._key(page, size) for page in range(self.computed // size, reusable // size)]

    def reuse_cached_pages(self, pool: PagePool) -> None:
        found = array("i")
        for key in self.keys_ahead(pool.page_size):
            if (page := pool.find(key)) is None:
                break
            found.append(page)
        if found:
            full = self.computed // pool.page_size
            pool.hold(found)
            pool.release(self.pages[full:])
            self.pages[full:] = found
            self.computed = len(self.pages) * pool.page_size

    def offer_pages(self, pool: PagePool, begin: int, end: int) -> None:
        """Gives the prefix cache the pages that tokens [begin, end) have filled."""
        for page in range(begin // pool.page_size, end // pool.page_size):
            pool.remember(self._key(page, pool.page_size), self.pages[page])

    def _key(self, page: int, size: int) -> bytes:
        """The identity of a full page before `end`: its tokens and τ, and those of every page before it."""
        tau, start = self.traces[0].tau.key, self.request.start
        while len(self._keys) <= page:
            first = len(self._keys) * size
            felt = b"%d:%b" % (max(start, first), tau) if tau and start < first + size else b""
            before = self._keys[-1] if self._keys else b""
            self._keys.append(digest(before, self.tokens[first : first + size].tobytes(), felt))
        return self._keys[page]
