"""Renders chat messages through a checkpoint's Jinja template, in a sandbox and with transformers' conventions."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from thermo_engine.checkpoint.families import Thinking
from thermo_engine.checkpoint.fields import one_line
from thermo_engine.errors import InputError
from thermo_engine.tags import THINK_OPEN

Messages = Sequence[Mapping[str, Any]]

# Templates skip a role that they do not know without a word, so no other is let through.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_PROBE = [{"role": "user", "content": "Hello"}]


class ChatTemplate:
    def __init__(self, text: str, special_tokens: Mapping[str, str]) -> None:
        self._text = text
        self._special_tokens = special_tokens

    def render(self, messages: Messages, *, think: bool | None) -> str:
        variables = {"messages": _checked(messages), "add_generation_prompt": True, "tools": None, "documents": None}
        if think is not None:  # Templates disagree on what a null means, and agree on an undefined name.
            variables["enable_thinking"] = think
        try:
            return self._compiled.render({**self._special_tokens, **variables})
        except Exception as error:  # A template is a foreign program, and may fail in any way.
            raise InputError(
                f"The model's chat template failed ({one_line(error)}); change the messages, or use --raw."
            ) from error

    def thinking(self) -> Thinking:
        """Judged by what it writes: templates of models that never think also mention the tags."""
        on, off = self._probe(think=True), self._probe(think=False)
        if on != off and "think>" in on + off:
            return "optional"
        return "always" if on.rstrip().endswith(THINK_OPEN) else "never"

    def writes_bos(self) -> bool:
        """Whether it opens with the `bos_token` variable, rather than with a turn marker that happens to be BOS."""
        marked = ChatTemplate(self._text, {**self._special_tokens, "bos_token": "\0"})
        return marked._probe(think=None).startswith("\0")

    def _probe(self, *, think: bool | None) -> str:
        try:
            return self.render(_PROBE, think=think)
        except InputError:
            return ""  # A broken template must not stand in the way of raw prompts.

    @cached_property
    def _compiled(self) -> Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
        return sandbox.from_string(self._text)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML.


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _checked(messages: object) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError('A chat needs a list of messages, such as [{"role": "user", "content": "Hello"}].')
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise InputError(f"Message {number} has no known `role`; use one of {', '.join(_ROLES)}.")
        role = "system" if message["role"] == "developer" else message["role"]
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
