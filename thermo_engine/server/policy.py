"""What the operator decides: the model's public name, the key, the limits and the defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from thermo_engine.api.options import Options


@dataclass(frozen=True, kw_only=True)
class Policy:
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
        return Options(**{**defaults, **asked})
