"""What a client may send, and the errors in OpenAI's shape that it gets otherwise.

The bodies check JSON types, and leave ranges to `Options`. A field that is not here is refused.
"""

import codecs
import json
import logging
import re
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from thermo_engine.api.checks import whole_floats_as_ints
from thermo_engine.api.job import Prompt
from thermo_engine.api.options import MAX_TOP_LOGPROBS, SCHEDULE_OPTIONS
from thermo_engine.checkpoint.chat import Ending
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


def as_api_error(error: Exception, body: BaseModel) -> ApiError:
    """What the client is told of an error in a request with this body."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, SlowReader):
        return ApiError(408, str(error), code="slow_reader")
    if not isinstance(error, InputError):
        logging.getLogger("uvicorn.error").error("a request failed", exc_info=error)
        return ApiError(500, "the engine failed; the server's log has the cause")
    fields = type(body).model_fields
    params = {name: name for name in fields} | ({"think": _THINK_FIELD} if "messages" in fields else {})
    if "max_completion_tokens" in body.model_fields_set:
        params["max_tokens"] = "max_completion_tokens"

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


MAX_STOPS, MAX_STOP_CHARACTERS = 32, 256  # Each is searched for after every token.

# Clients send these unasked. At these values they ask for nothing, so there is nothing to ignore.
_NEUTRAL: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "bad_words": [[]],
    "best_of": [1],
    "continue_final_message": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],
    "priority": [0],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "skip_special_tokens": [True],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],  # There are never tools to choose from.
    "tools": [[]],
    "use_beam_search": [False],
    "verbosity": ["medium"],
}
_SAME_AS_OPTIONS = {
    *("tau", "tau_from", "n", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens", "stop"),
    *("ignore_eos", "thinking_budget", "task", "vote", "early_stop", "early_stop_confidence", "speculate"),
    *("tau_until", "tau_gain", "tau_gate", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("min_tokens", "stop_token_ids"),
}
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class _Strict(BaseModel):
    """Refuses unknown fields, and converts no value to another type."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class _StreamOptions(_Strict):
    """The field `stream_options`."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _TemplateOptions(_Strict):
    """The field `chat_template_kwargs`."""

    enable_thinking: bool | None = None


class JsonBody(_Strict):
    """The body of any request, with the parsing that turns its faults into errors for the client."""

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            given = pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        asked = {name: whole_floats_as_ints(value) for name, value in given.items() if value is not None}
        for name, value in list(asked.items()):
            if name not in cls.model_fields and value in _NEUTRAL.get(name, ()):
                del asked[name]
        if "max_completion_tokens" in asked:
            asked.pop("max_tokens", None)
        try:
            return cls.model_validate(asked)
        except ValidationError as error:
            fault = error.errors()[0]
        param = ".".join(map(str, fault["loc"]))[:100]
        if fault["type"] == "extra_forbidden":
            raise ApiError(400, f"{param} is not supported; leave it out", param=param, code="unsupported_parameter")
        raise ApiError(400, f"{param}: {fault['msg'].removeprefix('Value error, ')}", param=param)


class _ChatFields(_Strict):
    """How messages go through the chat template."""

    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    reasoning_effort: Literal["none"] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def think(self) -> bool | None:
        switch = self.chat_template_kwargs.enable_thinking
        return False if switch is None and self.reasoning_effort == "none" else switch

    @property
    def ending(self) -> Ending:
        if not self.continue_final_message:
            return "reply" if self.add_generation_prompt else "closed"
        if self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise ApiError(400, message, param="continue_final_message")
        return "open"


class TokenizeBody(JsonBody, _ChatFields):
    """The body of /tokenize."""

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(JsonBody):
    """The body of /detokenize."""

    tokens: list[int]


class Body(JsonBody):
    """What the two kinds of completion share."""

    chat: ClassVar[bool]

    # Labels for the client's own use. The prefix cache needs no key to find a prompt.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    echo: bool = False
    add_special_tokens: bool | None = None

    n: int | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Any = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    min_tokens: int | None = None
    stop_token_ids: list[Any] | None = None
    ignore_eos: bool | None = None
    thinking_budget: int | None = None

    tau: Any = None
    tau_from: Any = None
    tau_until: Any = None
    tau_gain: Any = None
    tau_gate: Any = None
    task: str | None = None
    vote: str | None = None
    early_stop: str | None = None
    early_stop_confidence: float | None = None
    speculate: str | None = None

    @property
    def top(self) -> int | None:
        """How many alternatives go with each token's log-probability, or None for no log-probabilities."""
        raise NotImplementedError

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """The arguments of `Options` that the client chose."""
        asked = {name: getattr(self, name) for name in _SAME_AS_OPTIONS & self.model_fields_set}
        asked |= {name: None for name in SCHEDULE_OPTIONS if asked.get(name) is False}  # Clears the server's default.
        if self.seed is not None:
            asked["seed"] = self.seed % 2**64
        if self.max_completion_tokens is not None:
            asked["max_tokens"] = self.max_completion_tokens
        return asked | {"logprobs": self.top is not None, "top_logprobs": self.top or 0}

    @field_validator("tau", "tau_gain")
    @classmethod
    def _no_file(cls, given: Any, info: ValidationInfo) -> Any:
        # `Options` would take other text for the name of a file, which is not for a client to choose.
        if isinstance(given, str) and not re.fullmatch(r"[0-9eE+\-.,: ]+", given):
            if info.field_name == "tau_gain":
                raise ValueError("give a list with a factor for each generated token, such as [1, 1, 0.5, 0]")
            raise ValueError('give a number, a list, a range such as "0.9:1.1:0.02", or maps as nested lists')
        return given

    @field_validator("vote", mode="before")
    @classmethod
    def _switch(cls, vote: Any) -> Any:
        return "difficulty" if vote is True else "none" if vote is False else vote

    @field_validator("stop")
    @classmethod
    def _few_and_short(cls, stop: Any) -> Any:
        stops = stop if isinstance(stop, list) else [stop]
        if len(stops) > MAX_STOPS or any(len(str(text)) > MAX_STOP_CHARACTERS for text in stops):
            raise ValueError(f"the limit is {MAX_STOPS} texts of {MAX_STOP_CHARACTERS} characters")
        return [text for text in stops if text != ""]


class ChatBody(Body, _ChatFields):
    """The body of /v1/chat/completions."""

    chat = True

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: TopCount = 0
    add_special_tokens: Literal[False] | None = None  # The template writes them.

    @property
    def top(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def prompts(self) -> list[Prompt]:
        return [self.messages]

    def options(self) -> dict[str, Any]:
        if self.echo:
            raise ApiError(400, "echo is supported only by /v1/completions", param="echo", code="unsupported_parameter")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        return super().options() | ({} if self.think is None else {"think": self.think})


class CompletionBody(Body):
    """The body of /v1/completions."""

    chat = False

    prompt: Any
    logprobs: TopCount | None = None

    @property
    def top(self) -> int | None:
        return self.logprobs

    def prompts(self) -> list[Prompt]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts: list[Prompt] = self.prompt if several else [self.prompt]
        for prompt in prompts:
            if not (isinstance(prompt, str) or (isinstance(prompt, list) and all(type(i) is int for i in prompt))):
                raise ApiError(400, "prompt must be text, a list of token ids, or a list of either", param="prompt")
        return prompts

    def options(self) -> dict[str, Any]:
        asked = super().options() | {"raw": True, "think": None}
        if self.echo and self.max_tokens == 0:  # Only the prompt is wanted, so its job will never run.
            asked |= {"max_tokens": 1, "min_tokens": 0, "vote": asked.get("vote", "none")}
        return asked
