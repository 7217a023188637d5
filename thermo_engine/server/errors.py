"""Errors in OpenAI's shape."""

import json
import logging
from collections.abc import Collection
from typing import Any

from thermo_engine.errors import InputError, OptionValue, PromptTooLong, SlowReader, ThermoError, as_flag

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_THINK_FIELD = "chat_template_kwargs.enable_thinking"


class ApiError(ThermoError):
    """An error for the client, with its HTTP status and the field that caused it."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = _HEADERS.get(status, {})

    def to_dict(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception, fields: Collection[str]) -> ApiError:
    """What the client is told of an error. `fields` are those of the request's body."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, SlowReader):
        return ApiError(408, str(error), code="slow_reader")
    if not isinstance(error, InputError):
        logging.getLogger("uvicorn.error").error("a request failed", exc_info=error)
        return ApiError(500, "the engine failed; the server's log has the cause")
    params = {name: name for name in fields} | ({"think": _THINK_FIELD} if "messages" in fields else {})

    def as_field(keyword: str, value: OptionValue) -> str:
        if keyword == "raw":  # A client asks for no chat template by its choice of route.
            return "/v1/completions"
        if keyword not in params:  # Only the server's operator can set it.
            return as_flag(keyword, value)
        if value is None:
            return params[keyword]
        return f"{params[keyword]}={value if isinstance(value, str) and value.isdecimal() else json.dumps(value)}"

    message = error.spelled(as_field)
    if isinstance(error, PromptTooLong):
        param = "messages" if "messages" in fields else "prompt"
        return ApiError(400, message, param=param, code="context_length_exceeded")
    return ApiError(400, message, param=next((params[name] for name in error.options if name in params), None))
