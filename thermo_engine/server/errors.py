"""Errors in OpenAI's shape."""

import logging
import re
from collections.abc import Collection
from itertools import chain
from typing import Any

from thermo_engine.errors import InputError, PromptTooLong, SlowReader, ThermoError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_FLAG = re.compile(r"(?<![\w-])--?([a-z][a-z-]*)")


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
    """The engine's messages name flags. A client knows them as `fields`."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, SlowReader):
        return ApiError(408, str(error), code="slow_reader")
    if not isinstance(error, InputError):
        logging.getLogger("uvicorn.error").error("a request failed", exc_info=error)
        return ApiError(500, "the engine failed; the server's log has the cause")
    message = str(error)
    if isinstance(error, PromptTooLong):
        return ApiError(
            400, message, param="messages" if "messages" in fields else "prompt", code="context_length_exceeded"
        )
    named = {flag[0]: name for flag in _FLAG.finditer(message) if (name := flag[1].replace("-", "_")) in fields}
    keywords = (name for name in re.findall(r"[a-z]+(?:_[a-z]+)+", message) if name in fields)  # Those with no flag.
    param = next(chain(named.values(), keywords), None)
    return ApiError(400, _FLAG.sub(lambda flag: named.get(flag[0], flag[0]), message), param=param)
