"""Who holds which page of the KV cache, and which pages can be found again by their content. No tensors."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PagePool:
    """A page is in use, idle (nobody holds it, but the prefix cache remembers it), free, or never yet touched.

    Touching a page commits its memory, so beyond `most_idle` idle pages the oldest is reused first.
    """

    def __init__(self, capacity: int, page_size: int, most_idle: int | None = None) -> None:
        self.capacity = capacity
        self.page_size = page_size
        self._most_idle = capacity if most_idle is None else most_idle
        self._holders: list[int] = []  # For each page touched so far.
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # Oldest first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def touched(self) -> int:
        return len(self._holders)

    @property
    def in_use(self) -> int:
        return self.touched - len(self._free) - len(self._idle)

    @property
    def available(self) -> int:
        return self.capacity - self.in_use

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def allocate(self) -> int:
        """The caller has made sure that one is available."""
        if self._free:
            page = self._free.pop()
        elif self.touched < self.capacity and len(self._idle) <= self._most_idle:
            page = self.touched
            self._holders.append(0)
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._holders[page]:
                del self._idle[page]
            self._holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        """Last page first, so that a prefix is forgotten from its end and what is left of it stays useful."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def remember(self, key: bytes, page: int) -> None:
        """The page is full, and will never be written again."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)
