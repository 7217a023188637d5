"""Reads a file of prompts, checking every row before any is run."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from thermo_engine.tables.decoding import Source
from thermo_engine.tables.doubts import PROMPT_TEXTS
from thermo_engine.tables.formats import read_rows
from thermo_engine.tables.json_rows import parse_cell
from thermo_engine.tables.row import Row, column_key

Prompt = str | list[dict[str, Any]] | list[int]

PROMPT_COLUMNS = (*PROMPT_TEXTS, "messages")


@dataclass(frozen=True)
class PromptRow:
    """`prompt` is text, chat messages or token ids. The other cells of `row` are checked only when they are read."""

    id: str
    prompt: Prompt
    row: Row

    @property
    def where(self) -> str:
        return self.row.where

    @property
    def gold(self) -> str | None:
        value = self.row.value("gold", "answer")
        if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
            return ", ".join(map(str, value)) or None
        return self.row.answer("gold", "answer")


def read_prompts(path: Source) -> list[PromptRow]:
    return prompts_in(read_rows(path, [*PROMPT_COLUMNS, "id", "gold", "answer", "level"], lines_are="prompt"))


def prompts_in(rows: Iterable[Row]) -> list[PromptRow]:
    """A row with no `id` gets its place among the rows, counted from 0."""
    prompts: dict[str, PromptRow] = {}
    for row in rows:
        id_ = (row.text("id") or str(len(prompts))).strip()
        if id_ in prompts:
            raise row.error(f"the id {id_!r} is already taken by {prompts[id_].where}; give each row its own")
        if (prompt := prompt_of(row)) is None:
            raise row.missing(*PROMPT_COLUMNS)
        prompts[id_] = PromptRow(id_, prompt, row)
    return list(prompts.values())


def prompt_of(row: Row) -> Prompt | None:
    column = next((name for name in PROMPT_COLUMNS if row.value(name) is not None), None)
    if column is None:
        return None
    value = row.value(column)
    if column == "messages" and isinstance(value, str):
        value = parse_cell(value, f"{row.where}, `messages`")
    if column != "messages" and not isinstance(value, list):
        return _encodable(row, row.text(column) or "")
    if isinstance(value, list) and value:
        if all(type(item) in (int, float) for item in value):
            return row.token_ids(column)
        if all(isinstance(item, dict) for item in value):
            return [_message(row, number, item) for number, item in enumerate(value, 1)]
    raise row.error(f"`{column}` must be a list of messages, each with a role and content, or of token ids")


def _message(row: Row, number: int, fields: dict[str, Any]) -> dict[str, Any]:
    message = Row(f"{row.where}, message {number}", fields.items())
    if (role := message.text("role")) is None:
        raise message.missing("role")
    if not message.has("content"):
        raise message.missing("content")
    others = {key: value for key, value in fields.items() if column_key(key) not in ("role", "content")}
    content = message.value("content")  # A list is OpenAI's parts, which the chat template checks.
    if not isinstance(content, list):
        content = _encodable(message, message.text("content") or "")
    return {"role": role.strip().lower(), "content": content, **others}


def _encodable(row: Row, text: str) -> str:
    if half := re.search("[\ud800-\udfff]", text):
        raise row.error(f"the prompt holds {half[0]!a}, which is only half of a character")
    return text
