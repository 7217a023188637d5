"""Renders chat templates inside a limited process: in Jinja's sandbox, and with transformers' conventions."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_CHARACTERS = 1 << 26


def answer(request: dict[str, Any]) -> dict[str, str] | None:
    """The `text`, or an `error`. None if it ran out of memory."""
    try:
        text = _compiled(request["template"]).render(request["variables"])
    except MemoryError:
        return None
    except Exception as error:  # A template is a foreign program, and may fail in any way.
        return {"error": str(error)[:1000]}
    return {"text": text} if len(text) <= _MAX_CHARACTERS else {"error": f"it wrote {len(text):,} characters"}


@lru_cache(maxsize=16)
def _compiled(text: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
    return sandbox.from_string(text)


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
