"""Who holds which page of the KV cache, and which pages can be found again by their content. No tensors."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from thermo_engine.kernels.step import Indices, SlotArrays


class PagePool:
    """Allocates the pages of the KV cache, and is the prefix cache.

    A page is in use, idle (nobody holds it, but the prefix cache remembers it), free, or never yet touched. Touching a
    page commits its memory, so beyond `max_idle` idle pages the oldest is reused first.
    """

    def __init__(self, capacity: int, page_size: int, max_idle: int | None = None) -> None:
        self.capacity = capacity
        self.page_size = page_size
        self.max_idle = capacity if max_idle is None else max_idle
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
        elif self.touched < self.capacity and len(self._idle) <= self.max_idle:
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
        """Enters a full page in the prefix cache."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def forget(self, page: int) -> None:
        """Takes a page that is about to be written out of the prefix cache, if it is there."""
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]

    def forget_all(self) -> None:
        """Empties the prefix cache."""
        self._free += self._idle
        for table in self._idle, self._page_of, self._key_of:
            table.clear()

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages for as many of the first keys as have one."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages


class PageTables:
    """The pages of each slot. Slots share pages by reference, and a shared page is copied before it is written."""

    def __init__(self, arrays: SlotArrays, pool: PagePool) -> None:
        self.pool = pool
        self.counts = arrays.page_counts
        # A slot can write the positions below this with no call to `make_room`. It is 0 if a page may be shared.
        self.writable = np.zeros_like(self.counts)
        self._arrays = arrays

    def of(self, slot: int, first: int = 0) -> list[int]:
        pages: list[int] = self._arrays.tables[slot, first : self.counts[slot]].tolist()
        return pages

    def make_room(self, slot: int, begin: int, end: int, copies: list[tuple[int, int]]) -> bool:
        """Gives the slot pages of its own for positions [begin, end), or returns False if too few are available."""
        pool, first = self.pool, begin // self.pool.page_size
        pages = self.of(slot, first)
        shared = bool(pages) and pool.holders(pages[0]) > 1
        missing = max(pool.pages_for(end) - first - len(pages), 0)
        if missing + shared > pool.available:
            return False
        if shared:
            copies.append((pages[0], pool.allocate()))
            pool.release(pages[:1])
            pages[0] = copies[-1][1]
        elif pages:
            pool.forget(pages[0])
        pages += [pool.allocate() for _ in range(missing)]
        self._write(slot, first, pages)
        self.writable[slot] = (first + len(pages)) * pool.page_size
        return True

    def extend(self, slots: Indices) -> None:
        """Gives one more page to each of these slots, whose last pages are their own. So many are available."""
        self._arrays.tables[slots, self.counts[slots]] = [self.pool.allocate() for _ in range(len(slots))]
        self.counts[slots] += 1
        self.writable[slots] += self.pool.page_size

    def share(self, source: int, target: int, positions: int) -> None:
        """The target takes the source's pages for its first `positions`."""
        self.replace(target, 0, self.of(source)[: self.pool.pages_for(positions)])
        self.writable[source] = 0

    def replace(self, slot: int, first: int, pages: list[int]) -> None:
        """From place `first` on, the slot holds `pages` instead of what it had."""
        self.pool.hold(pages)
        self.pool.release(self.of(slot, first))
        self._write(slot, first, pages)
        self.writable[slot] = 0

    def _write(self, slot: int, first: int, pages: list[int]) -> None:
        arrays = self._arrays
        arrays.tables[slot, first : first + len(pages)] = pages
        self.counts[slot] = first + len(pages)
        arrays.pages_sent[slot] = min(arrays.pages_sent[slot], first)
