"""What the operator decides: the model's public name, the key, the limits and the defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from thermo_engine.api.options import Options

MAX_TOKENS_COMPLETION = 16  # OpenAI's default of `max_tokens` for /v1/completions.


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The settings of one server, from the flags of `serve`."""

    model_name: str
    max_body: int  # Bytes.
    max_traces: int  # Of one request, over all its prompts.
    max_requests: int  # Running and waiting together.
    api_key: str | None = field(default=None, repr=False)
    defaults: Mapping[str, Any] = field(default_factory=dict)  # By the names of `Options`.

    def options(self, asked: Mapping[str, Any]) -> Options:
        """A request's options. Without a vote, a client that names neither τ nor n gets the one choice it expects."""
        defaults = {"vote": "none"} | {name: value for name, value in self.defaults.items() if value is not None}
        if asked.get("vote", defaults["vote"]) == "none":
            defaults = {"tau": 1.0} | defaults | {"n": 1, "early_stop": "off"}
        if "tau" in asked:
            defaults.pop("low", None)  # It counts the τ of the default sweep.
        if "max_tokens" in asked and "min_tokens" in defaults:  # A default must not make a short request fail.
            defaults["min_tokens"] = max(min(defaults["min_tokens"], asked["max_tokens"]), 0)
        return Options(**{**defaults, **asked})
