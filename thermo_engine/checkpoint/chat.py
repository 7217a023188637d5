"""Renders chat messages through a checkpoint's template. That is a foreign program, so it runs confined."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from thermo_engine.checkpoint.families import Thinking
from thermo_engine.checkpoint.fields import one_line
from thermo_engine.confined import Confined
from thermo_engine.errors import InputError
from thermo_engine.tags import THINK_OPEN

Messages = Sequence[Mapping[str, Any]]

# Templates skip a role that they do not know without a word, so no other is let through.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_PROBE = [{"role": "user", "content": "Hello"}]

TEMPLATE_SECONDS, TEMPLATE_BYTES = 5.0, 512 << 20
_RENDERER = Confined(Path(__file__).with_name("renderer.py"), seconds=TEMPLATE_SECONDS, memory=TEMPLATE_BYTES)


class ChatTemplate:
    def __init__(self, text: str, special_tokens: Mapping[str, str]) -> None:
        self._text = text
        self._special_tokens = special_tokens
        self._runs_away = False  # Even on the probe, so that it is not waited for again.

    def render(self, messages: Messages, *, think: bool | None) -> str:
        messages = _checked(messages)
        try:
            reply = self._ask(messages, think)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"The messages are not plain JSON values ({one_line(error)}).") from None
        if reply and "text" in reply:
            return reply["text"]
        limits = f"it needs more than {TEMPLATE_SECONDS:g} s or {TEMPLATE_BYTES >> 20} MiB"
        cause = one_line(reply["error"]) if reply else limits
        raise InputError(f"The model's chat template failed ({cause}); change the messages, or use --raw.")

    def thinking(self) -> Thinking:
        """Judged by what it writes: templates of models that never think also mention the tags."""
        on, off = self._probe(think=True), self._probe(think=False)
        if on != off and "think>" in on + off:
            return "optional"
        return "always" if on.rstrip().endswith(THINK_OPEN) else "never"

    def writes_bos(self) -> bool:
        """Whether it opens with the `bos_token` variable, rather than with a turn marker that happens to be BOS."""
        return self._probe(think=None, bos_token="\0").startswith("\0")

    def _probe(self, *, think: bool | None, **tokens: str) -> str:
        """Empty if it fails: a broken template must not stand in the way of raw prompts."""
        reply = self._ask(_PROBE, think, **tokens)
        self._runs_away = reply is None
        return reply.get("text", "") if reply else ""

    def _ask(self, messages: Messages, think: bool | None, **tokens: str) -> dict[str, str] | None:
        variables = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        if think is not None:  # Templates disagree on what a null means, and agree on an undefined name.
            variables["enable_thinking"] = think
        request = {"template": self._text, "variables": {**self._special_tokens, **tokens, **variables}}
        return None if self._runs_away else _RENDERER.ask(request)


def _checked(messages: object) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError('A chat needs a list of messages, such as [{"role": "user", "content": "Hello"}].')
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str) or role not in _ROLES:
            raise InputError(f"Message {number} has no known `role`; use one of {', '.join(_ROLES)}.")
        role = "system" if role == "developer" else role
        others = {key: value for key, value in message.items() if value is not None}
        checked.append(others | {"role": role, "content": _content(message, number)})
    return checked


def _content(message: Mapping[str, Any], number: int) -> str | None:
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return content
    if isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise InputError(
        f'Message {number} has no text `content`; give a string or a list of {{"type": "text", "text": ...}} parts.'
    )
