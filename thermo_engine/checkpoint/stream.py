"""Turns token ids into text as they arrive."""

import codecs
from collections.abc import Callable, Iterable, Sequence

_LONGEST_CHARACTER = 4  # Bytes of UTF-8.


class TextStream:
    """The text that tokens add to a prompt.

    It works on each token's bytes and holds back only an unfinished character, so a token costs the same however
    long or malformed the text is.
    """

    def __init__(self, piece: Callable[[int], bytes], prompt_ids: Sequence[int], *, dummy_space: bool) -> None:
        self._piece = piece
        tail = b""
        for token_id in reversed(prompt_ids):
            tail = piece(token_id) + tail
            if len(tail) >= _LONGEST_CHARACTER:
                break
        # SentencePiece puts a space before the whole text. After any other text, a leading space is a real one.
        self._drop_space = dummy_space and not tail
        self._held = b""
        self._decode(tail)

    def push(self, token_id: int) -> str:
        return self.extend([token_id])

    def extend(self, token_ids: Iterable[int]) -> str:
        """The same text as from pushing each in turn. A character that is still unfinished at the end is dropped."""
        data = b"".join(map(self._piece, token_ids))
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._decode(data)

    def _decode(self, piece: bytes) -> str:
        data = self._held + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text
