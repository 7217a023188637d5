"""Text to token ids and back, with a checkpoint's special tokens and chat template."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import dropwhile

import numpy as np
from numpy.typing import NDArray

from thermo_engine.checkpoint.chat import ChatTemplate, Ending, Messages
from thermo_engine.checkpoint.fields import one_line
from thermo_engine.checkpoint.stream import TextStream
from thermo_engine.checkpoint.vocabulary import Vocabulary
from thermo_engine.errors import InputError
from thermo_engine.tags import THINK_CLOSE, THINK_OPEN

# Answers are read by these, so they stay in the text even where a checkpoint marks them special.
_THINKING_TAGS = (THINK_OPEN, THINK_CLOSE, "<answer>", "</answer>")


class Tokenizer:
    """A vocabulary together with the special tokens and the chat template that the model was trained with."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        special_tokens: Mapping[str, str],
        template: ChatTemplate | None,
        *,
        add_bos: bool,
        size: int,
    ) -> None:
        """`special_tokens` maps `bos_token` and its kin to their text. `size` is the model's number of ids."""
        named = {key: vocabulary.find(text) for key, text in special_tokens.items()}
        bos = named.get("bos_token")
        self.bos_id = (vocabulary.default_bos if bos is None else bos) if add_bos else None
        self.eos_id = named.get("eos_token")
        self.template = template
        self._vocabulary = vocabulary
        self._size = size
        self._endings: dict[str, NDArray[np.bool_]] = {}
        hidden = {
            token_id
            for token_id, token in vocabulary.added.items()
            if (token.special or token_id in named.values()) and token.text not in _THINKING_TAGS
        }

        @cache
        def piece(token_id: int) -> bytes:
            return vocabulary.piece(int(token_id)) if 0 <= token_id < size and token_id not in hidden else b""

        self._piece = piece

    def encode(self, text: str) -> list[int]:
        """The text's own tokens, with nothing added. Special tokens written in it become their ids."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text is not valid Unicode (a lone surrogate at character {error.start + 1}); save it as UTF-8."
            ) from None
        try:
            ids = self._vocabulary.encode(text)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # A panic in `tokenizers` is no Exception.
            raise InputError(
                f"The model's tokenizer failed on this text ({one_line(error)}); check its files."
            ) from None
        if (largest := max(ids, default=0)) >= self._size:
            raise InputError(
                f"The tokenizer gave id {largest}, but the model has only {self._size}; use the model's own tokenizer."
            )
        return ids

    def encode_raw(self, text: str) -> list[int]:
        """A prompt with no chat template: it opens with exactly one BOS if the model uses one."""
        ids = self.encode(text)
        return ids if self.bos_id is None else [self.bos_id, *dropwhile(lambda i: i == self.bos_id, ids)]

    def render_chat(self, messages: Messages, *, think: bool | None = None, ending: Ending = "reply") -> str:
        """The text to `encode`, up to where the reply starts. `think=None` leaves the model's own default."""
        if self.template is None:
            raise InputError("This model has no chat template; use --raw to send the prompt as plain text.")
        return self.template.render(messages, think=think, ending=ending)

    def end_of_turn_id(self) -> int | None:
        """The first added token that the template writes after an assistant's reply, if there is one."""
        try:
            ids = self.encode(self.template.after_reply()) if self.template else []
        except InputError:  # A chat prompt will meet the same error and report it; a raw prompt may still work.
            return None
        added = self._vocabulary.added
        return next((i for i in ids if i in added and added[i].text.strip() not in ("", *_THINKING_TAGS)), None)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens or an unfinished last character. Thinking tags are kept."""
        return "".join(map(self.stream(()).push, ids))

    def tokens_that_may_end(self, tag: str) -> NDArray[np.bool_]:
        """By id: whether the token's text could complete the tag, alone or after other tokens."""
        if tag not in self._endings:
            whole = tag.encode()
            ends = tuple(whole[at:] for at in range(len(whole)))
            pieces = map(self._vocabulary.piece, range(self._size))
            self._endings[tag] = np.array([piece.startswith(ends) or whole in piece for piece in pieces])
        return self._endings[tag]

    def decode_all(self, ids: Iterable[int]) -> str:
        """Like `decode`, but with the special tokens."""
        return TextStream(self.spell, (), dummy_space=self._vocabulary.dummy_space).extend(ids)

    def spell(self, token_id: int) -> bytes:
        """One token's bytes, even a special token's. Empty for an id that stands for nothing."""
        return self._vocabulary.piece(token_id)

    def stream(self, prompt_ids: Sequence[int]) -> TextStream:
        """Its pieces join to what `decode` gives for the prompt and the reply together, less the prompt's text."""
        return TextStream(self._piece, prompt_ids, dummy_space=self._vocabulary.dummy_space)
