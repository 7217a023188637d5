"""Builds a tokenizer from a checkpoint's files.

`tokenizer_class`, `clean_up_tokenization_spaces` and `model_max_length` are ignored: real checkpoints get them wrong.
"""

from collections.abc import Mapping
from typing import Any

from thermo_engine.checkpoint.chat import ChatTemplate
from thermo_engine.checkpoint.source import Source
from thermo_engine.checkpoint.tokenizer import Tokenizer
from thermo_engine.checkpoint.vocabulary import (
    AddedToken,
    ByteVocabulary,
    JsonVocabulary,
    SentencePieceVocabulary,
    Vocabulary,
)
from thermo_engine.errors import InputError

_SETTINGS = "tokenizer_config.json"
_SPECIAL_KEYS = ("bos_token", "eos_token", "pad_token", "unk_token")
_STAND_IN_TEMPLATE = (
    "{% for message in messages %}{{ bos_token + message.role }}\n{{ message.content + eos_token }}\n{% endfor %}"
    "{{ bos_token }}assistant\n\n"
)


def has_tokenizer(source: Source) -> bool:
    return not source.files.isdisjoint({"tokenizer.json", "tokenizer.model"})


def stand_in_tokenizer(size: int) -> Tokenizer:
    special = {"bos_token": ByteVocabulary.START, "eos_token": ByteVocabulary.END}
    return Tokenizer(ByteVocabulary(), special, ChatTemplate(_STAND_IN_TEMPLATE, special), add_bos=False, size=size)


def load_tokenizer(source: Source, size: int, empty_thinking: str | None = None) -> Tokenizer:
    if not has_tokenizer(source):
        raise InputError(f"{source.name} has no tokenizer.json or tokenizer.model; copy one from the original model.")
    settings = source.read_json(_SETTINGS)
    if not {"bos_token", "eos_token"} <= settings.keys():
        settings = source.read_json("special_tokens_map.json") | settings
    vocabulary = _vocabulary(source, settings)
    special = {key: text for key in _SPECIAL_KEYS if (text := _token_text(settings.get(key)))}
    if isinstance(vocabulary, SentencePieceVocabulary):
        special = {"bos_token": "<s>", "eos_token": "</s>"} | special
    text = _template_text(source, settings)
    template = ChatTemplate(text, special, empty_thinking) if text else None
    add_bos = settings.get("add_bos_token")
    if add_bos is None:  # transformers 5 drops the key when it saves. Having a `bos_token` says nothing.
        add_bos = vocabulary.default_bos is not None or (template is not None and template.writes_bos())
    elif isinstance(vocabulary, JsonVocabulary):  # A BOS that tokenizer.json adds cannot be switched off.
        add_bos = add_bos or vocabulary.default_bos is not None
    return Tokenizer(vocabulary, special, template, add_bos=bool(add_bos), size=size)


def _vocabulary(source: Source, settings: Mapping[str, Any]) -> Vocabulary:
    file = "tokenizer.json" if "tokenizer.json" in source.files else "tokenizer.model"
    path, listed = source.fetch(file), _listed_tokens(source, settings)
    text = source.read_text(file) if file == "tokenizer.json" else None
    try:
        if text is not None:
            return JsonVocabulary(text, listed)
        return SentencePieceVocabulary(path, listed, legacy=settings.get("legacy") is not False)
    except InputError as error:
        raise InputError(f"{source.name}, {file}: {error}") from None
    except ImportError as error:
        raise InputError(f"{source.name} has only {file}; run `pip install sentencepiece` to read it.") from error
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # `tokenizers` raises a plain Exception, and its Rust panics are not even that.
        raise source.damaged(file, error) from error


def _listed_tokens(source: Source, settings: Mapping[str, Any]) -> dict[int, AddedToken]:
    """Added tokens that are recorded beside the vocabulary's own file."""
    entries = settings.get("added_tokens_decoder")
    older = source.read_json("added_tokens.json") if not entries and "tokenizer.json" not in source.files else {}
    try:
        listed = {int(i): AddedToken(text, False) for text, i in older.items()}
        listed |= {int(i): AddedToken(t["content"], bool(t.get("special"))) for i, t in (entries or {}).items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise source.damaged("added_tokens.json" if older else _SETTINGS, "malformed added tokens") from error
    return {token_id: token for token_id, token in listed.items() if _token_text(token.text)}


def _token_text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _template_text(source: Source, settings: Mapping[str, Any]) -> str | None:
    if "chat_template.jinja" in source.files:
        return source.read_text("chat_template.jinja")
    text = settings.get("chat_template")
    if isinstance(text, list):
        text = next((t.get("template") for t in text if isinstance(t, dict) and t.get("name") == "default"), None)
    return text if isinstance(text, str) else None
