"""How much an engine can hold."""

from typing import NamedTuple


class Capacity(NamedTuple):
    pages: int
    page_size: int  # Tokens.
    page_bytes: int
    most_traces: int  # In one batch.

    @property
    def tokens(self) -> int:
        return self.pages * self.page_size

    def size_for(self, tokens: int) -> str:
        """The `--kv-cache` that would hold so many."""
        pages = -(-tokens // self.page_size)
        return f"{-(-pages * self.page_bytes // 2**20)}MiB"
