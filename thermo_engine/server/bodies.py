"""The request bodies. They check JSON types, and leave ranges to `Options`. A field that is not here is refused."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from thermo_engine.api.job import Prompt
from thermo_engine.api.options import MAX_TOP_LOGPROBS
from thermo_engine.server.refusals import Refusal

MOST_STOPS, MOST_STOP_CHARACTERS = 32, 256  # Each is searched for after every token.

# Clients send these unasked. At these values they ask for nothing, so there is nothing to ignore.
_NEUTRAL: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "bad_words": [[]],
    "best_of": [1],
    "continue_final_message": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "logit_bias": [{}],
    "min_tokens": [0],
    "modalities": [["text"]],
    "parallel_tool_calls": [False, True],
    "presence_penalty": [0],
    "priority": [0],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "skip_special_tokens": [True],
    "stop_token_ids": [[]],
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
}
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _TemplateOptions(_Strict):
    enable_thinking: bool | None = None


class Body(_Strict):
    """What the two endpoints share."""

    chat: ClassVar[bool]

    model: str | None = None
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
    stop: Any = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    thinking_budget: int | None = None

    tau: Any = None
    tau_from: Any = None
    task: str | None = None
    vote: str | None = None
    early_stop: str | None = None
    early_stop_confidence: float | None = None
    speculate: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            given = pydantic_core.from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"the body is not JSON: {error}") from None
        if not isinstance(given, dict):
            raise Refusal(400, "the body must be a JSON object")
        asked = {name: value for name, value in given.items() if value not in [None, *_NEUTRAL.get(name, ())]}
        try:
            return cls.model_validate(asked)
        except ValidationError as error:
            fault = error.errors()[0]
        param = ".".join(map(str, fault["loc"]))[:100]
        if fault["type"] == "extra_forbidden":
            raise Refusal(400, f"{param} is not supported; leave it out", param=param, code="unsupported_parameter")
        raise Refusal(400, f"{param}: {fault['msg'].removeprefix('Value error, ')}", param=param)

    @property
    def top(self) -> int | None:
        """How many alternatives go with each token's log-probability, or None for no log-probabilities."""
        raise NotImplementedError

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """Those of `Options` that the client chose."""
        asked = {name: getattr(self, name) for name in _SAME_AS_OPTIONS & self.model_fields_set}
        if self.seed is not None:
            asked["seed"] = self.seed % 2**64
        return asked | {"logprobs": self.top is not None, "top_logprobs": self.top or 0}

    @field_validator("tau")
    @classmethod
    def _no_file(cls, tau: Any) -> Any:
        # `Options` would take other text for the name of a file, which is not for a client to choose.
        if isinstance(tau, str) and not re.fullmatch(r"[0-9eE+\-.,: ]+", tau):
            raise ValueError('give a number, a list, a range such as "0.9:1.1:0.02", or maps as nested lists')
        return tau

    @field_validator("vote", mode="before")
    @classmethod
    def _switch(cls, vote: Any) -> Any:
        return "difficulty" if vote is True else "none" if vote is False else vote

    @field_validator("stop")
    @classmethod
    def _few_and_short(cls, stop: Any) -> Any:
        stops = stop if isinstance(stop, list) else [stop]
        if len(stops) > MOST_STOPS or any(len(str(text)) > MOST_STOP_CHARACTERS for text in stops):
            raise ValueError(f"the limit is {MOST_STOPS} texts of {MOST_STOP_CHARACTERS} characters")
        return stops


class ChatBody(Body):
    chat = True

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    reasoning_effort: Literal["none"] | None = None
    add_special_tokens: Literal[False] | None = None  # The template writes them.

    @property
    def top(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def prompts(self) -> list[Prompt]:
        return [self.messages]

    def options(self) -> dict[str, Any]:
        if self.echo:
            raise Refusal(400, "echo is supported only by /v1/completions", param="echo", code="unsupported_parameter")
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        asked = super().options()
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise Refusal(400, "max_tokens and max_completion_tokens differ; give one", param="max_tokens")
            asked["max_tokens"] = self.max_completion_tokens
        if self.reasoning_effort == "none":
            asked["think"] = False
        if self.chat_template_kwargs.enable_thinking is not None:
            asked["think"] = self.chat_template_kwargs.enable_thinking
        return asked


class CompletionBody(Body):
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
                raise Refusal(400, "prompt must be text, a list of token ids, or a list of either", param="prompt")
        return prompts

    def options(self) -> dict[str, Any]:
        asked = super().options() | {"raw": True, "think": None}
        if self.echo and self.max_tokens == 0:  # Only the prompt is wanted, so its job will never run.
            asked |= {"max_tokens": 1, "vote": asked.get("vote", "none")}
        return asked
