"""The three kinds of vocabulary behind one interface: `tokenizer.json`, SentencePiece, and plain bytes."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import tokenizers

from thermo_engine.errors import InputError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# `normalizer_spec { add_dummy_prefix: false }` as a protocol buffer. Appended to a model, it overrides that one field.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}


class AddedToken(NamedTuple):
    """A token that is matched whole in a text. A special one is left out of replies."""

    text: str
    special: bool


class Vocabulary(Protocol):
    """What `Tokenizer` needs of a vocabulary, whichever library reads its file."""

    added: dict[int, AddedToken]  # The tokens that are matched whole in a text.
    default_bos: int | None  # What its own library puts before a text.
    dummy_space: bool  # Whether encoding puts a space before a text, for decoding to take away.

    def encode(self, text: str) -> list[int]: ...

    def find(self, token: str) -> int | None: ...

    def piece(self, token_id: int) -> bytes:
        """The bytes that a token stands for; none for an id with no token."""


class JsonVocabulary:
    """The vocabulary of a `tokenizer.json`, read by the `tokenizers` library."""

    def __init__(self, text: str, listed: Mapping[int, AddedToken]) -> None:
        self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(text)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        for _, token in sorted(listed.items()):
            if tokenizer.token_to_id(token.text) is None:
                tokenizer.add_tokens([tokenizers.AddedToken(token.text, special=token.special, normalized=False)])
        self.added = {i: AddedToken(t.content, t.special) for i, t in tokenizer.get_added_tokens_decoder().items()}
        probe = tokenizer.encode("a", add_special_tokens=True)
        self.default_bos: int | None = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None
        self._to_bytes, self.dummy_space = _spelling(tokenizer.decoder)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def find(self, token: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(token)
        return token_id

    def piece(self, token_id: int) -> bytes:
        if token_id in self.added and self._to_bytes is _from_byte_level:
            return self.added[token_id].text.encode()  # Added tokens are stored as plain text.
        return self._to_bytes(self._tokenizer.id_to_token(token_id) or "")


class SentencePieceVocabulary:
    """The vocabulary of a `tokenizer.model`, with the added tokens that are listed beside it."""

    def __init__(self, path: Path, listed: Mapping[int, AddedToken], *, legacy: bool) -> None:
        from sentencepiece import SentencePieceProcessor

        self._model = model = SentencePieceProcessor(model_file=str(path))
        # Text that follows a special token gets the dummy space again only in the `legacy` convention.
        self._later = model
        if not legacy:
            self._later = SentencePieceProcessor(model_proto=path.read_bytes() + _NO_DUMMY_PREFIX)
        self._size: int = model.get_piece_size()
        controls = (i for i in range(self._size) if model.is_control(i) or model.is_unknown(i))
        self.added = {i: AddedToken(model.id_to_piece(i), True) for i in controls} | dict(listed)
        self.default_bos: int | None = model.bos_id() if model.bos_id() >= 0 else None
        self.dummy_space: bool = model.encode("a", out_type=str)[0].startswith("▁")

    def encode(self, text: str) -> list[int]:
        return _encode_around(self.added, text, lambda run, first: (self._model if first else self._later).encode(run))

    def find(self, token: str) -> int | None:
        token_id: int = self._model.piece_to_id(token)
        return token_id if self._model.id_to_piece(token_id) == token else _find_added(self.added, token)

    def piece(self, token_id: int) -> bytes:
        if token_id in self.added:
            return _from_sentencepiece(self.added[token_id].text)
        return _from_sentencepiece(self._model.id_to_piece(token_id)) if token_id < self._size else b""


class ByteVocabulary:
    """Stands in when random weights have no tokenizer: 256 bytes, two markers, then a made-up word for each id."""

    START, END = "<|start|>", "<|end|>"

    def __init__(self) -> None:
        self.added = {256: AddedToken(self.START, True), 257: AddedToken(self.END, True)}
        self.default_bos: int | None = None
        self.dummy_space = False

    def encode(self, text: str) -> list[int]:
        return _encode_around(self.added, text, lambda run, _: list(run.encode()))

    def find(self, token: str) -> int | None:
        return _find_added(self.added, token)

    def piece(self, token_id: int) -> bytes:
        if token_id < 256:
            return bytes([token_id])
        return b" " + bytes(ord("a") + token_id // 26**place % 26 for place in range(4))


def _find_added(added: Mapping[int, AddedToken], text: str) -> int | None:
    return next((token_id for token_id, token in added.items() if token.text == text), None)


def _encode_around(added: Mapping[int, AddedToken], text: str, encode: Callable[[str, bool], list[int]]) -> list[int]:
    """Matches added tokens, longest first. `encode` gets each run between them, and whether it opens the text."""
    ids_of = {token.text: token_id for token_id, token in added.items()}
    pattern = "|".join(map(re.escape, sorted(ids_of, key=len, reverse=True)))
    ids: list[int] = []
    for index, run in enumerate(re.split(f"({pattern})", text)):
        ids += [ids_of[run]] if index % 2 else encode(run, index == 0)
    return ids


def _spelling(decoder: Any) -> tuple[Callable[[str], bytes], bool]:
    """How a `tokenizers` decoder turns a token into bytes, and whether it takes a dummy space away."""
    root = json.loads(decoder.__getstate__()) if decoder else {"type": "none"}
    steps = {step["type"]: step for step in root.get("decoders", [root])}
    if steps.keys() == {"ByteLevel"}:
        return _from_byte_level, False
    if steps.keys() - {"ByteFallback", "Fuse", "Strip"} in ({"Metaspace"}, {"Replace"}):
        strips = steps.get("Strip", {}).get("start", 0) > 0
        return _from_sentencepiece, strips or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
    raise InputError(f"its decoder ({', '.join(steps)}) is not supported; use a byte-level or SentencePiece tokenizer.")


def _from_byte_level(token: str) -> bytes:
    return bytes(_BYTE_OF[char] for char in token) if set(token) <= _BYTE_OF.keys() else token.encode()


def _from_sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
