"""What `analyze` is asked for. Each field mirrors the flag of the same name."""

import os
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from thermo_engine.api.checks import one_of, whole_number
from thermo_engine.api.config import EngineConfig
from thermo_engine.api.options import MAX_ATTENTION_TOP, Options
from thermo_engine.errors import InputError, option
from thermo_engine.readers import ColumnFlags

Kind = Literal["entropy", "quality", "cts", "fork"]

_ONLY_FOR = {
    "attention_top": ("entropy",),
    "judge": ("quality", "cts"),
    "judge_url": ("quality", "cts"),
    "at": ("fork",),
    "id": ("fork",),
}


@dataclass(frozen=True, kw_only=True)
class AnalysisConfig(EngineConfig):
    """The options of one analysis."""

    kind: Kind
    source: str | os.PathLike[str] | None = None
    prompt: str | None = None
    column: ColumnFlags = None
    out: str | os.PathLike[str] | None = None
    overwrite: bool = False
    limit: int | None = None
    n: int = 1

    model: str | os.PathLike[str] | None = None

    tau: Any = None
    tau_from: str | int = "prompt"
    temperature: Any = None
    top_p: float = Options.top_p
    max_tokens: int | None = None
    seed: int = 0
    raw: bool = False
    system: str | None = None
    think: bool | None = None

    attention_top: int | None = None
    judge: str | None = None
    judge_url: str | None = None
    id: str | None = None
    at: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(self.kind, "the analysis", get_args(Kind))
        if (self.source is None) == (self.prompt is None):
            raise InputError(f"give either a source (a run, a benchmark or a file) or {option('prompt', 'TEXT')}")
        for name, kinds in _ONLY_FOR.items():
            if getattr(self, name) is not None and self.kind not in kinds:
                raise InputError(f"{option(name)} is for {' and '.join(kinds)}, not for {self.kind}")
        if self.judge_url and not self.judge:
            raise InputError(f"{option('judge_url')} needs {option('judge')}, the name of a model that it serves")
        for name, least, most in (("limit", 1, 10**9), ("at", 0, 10**9), ("attention_top", 1, MAX_ATTENTION_TOP)):
            if getattr(self, name) is not None:
                whole_number(getattr(self, name), option(name), least, most)
        given = {name: getattr(self, name) for name in ("tau", "temperature") if getattr(self, name) is not None}
        options = Options(**given, **self.shaping, n=self.n)
        if self.kind in ("quality", "fork") and len(options.temperatures) > 1:
            raise InputError(f"analyze {self.kind} varies only τ; give {option('temperature')} one number")
        if self.kind == "fork" and self.changed("tau_from"):
            raise InputError(
                f"in a fork, τ starts at the token that {option('at')} names; leave out {option('tau_from')}"
            )

    @property
    def shaping(self) -> dict[str, Any]:
        """The options of `generate` that shape a trace, besides its variant."""
        return {n: getattr(self, n) for n in ("tau_from", "top_p", "max_tokens", "seed", "raw", "system", "think")}

    def changed(self, *names: str) -> list[str]:
        """Those of the named options that were given, in the form that a message names them."""
        defaults = {field.name: field.default for field in fields(self)}
        differ = (name for name in names if str(getattr(self, name)) != str(defaults[name]))
        return [option(name) for name in differ]
