"""What `eval` is asked for. Each field mirrors the flag of the same name."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, Literal, Self

from thermo_engine.api.config import EngineConfig, Speculate
from thermo_engine.checkpoint import Checkpoint
from thermo_engine.errors import InputError
from thermo_engine.evaluation.benchmarks import Problems
from thermo_engine.evaluation.methods import Methods
from thermo_engine.evaluation.problems import GradedTask
from thermo_engine.tables import ColumnFlags
from thermo_engine.voting import VoteRule

if TYPE_CHECKING:
    from thermo_engine.api.engine import Engine, EngineClient


@dataclass(frozen=True, kw_only=True)
class Experiment(EngineConfig):
    """A model, problems, the methods to compare on them, and the folder that keeps the run."""

    benchmark: Problems
    model: "str | os.PathLike[str] | Engine"
    out: str | os.PathLike[str] | None
    methods: Methods = "rs,dts,ats"
    n: int = 10
    offset: int = 0
    limit: int | None = None
    data: str | os.PathLike[str] | None = None
    column: ColumnFlags = None
    task: GradedTask | None = None
    instruction: str | None = None
    allow_code_execution: bool = False

    workers: int | None = None
    ray_address: str | None = None

    tau: Any = None
    temperature: Any = None
    tau_from: str | int = "prompt"
    tau_until: int | Literal["think"] | None = None
    tau_gain: Any = None
    tau_gate: float | None = None
    seed: int | None = None
    paired: bool = False
    top_p: float = 0.95
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] = ()
    speculate: Speculate = "auto"
    raw: bool = False
    system: str | None = None
    think: bool | None = None
    thinking_budget: int | None = None

    logprobs: bool = False
    entropy: bool = False
    decoding_entropy: bool = False
    vote: Literal["difficulty", "majority", "confidence"] = "difficulty"
    early_stop_confidence: float = VoteRule.stop_confidence

    @classmethod
    def from_keywords(cls, given: dict[str, Any]) -> Self:
        names = [field.name for field in fields(cls)]
        for name in given.keys() - names:
            close = get_close_matches(name, names, 1)
            raise InputError(f"evaluate has no option {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        if isinstance(given["benchmark"], Iterator):  # The rows may be read twice.
            given = given | {"benchmark": list(given["benchmark"])}
        experiment = cls(**given)
        for name in (*(field.name for field in fields(EngineConfig)), "workers", "ray_address"):
            if experiment.client and getattr(experiment, name) != getattr(cls, name):
                raise InputError(f"{name} says how to load a model, and this Engine is loaded already; leave it out")
        return experiment

    @property
    def client(self) -> "EngineClient | None":
        """That of the model, if it is a loaded `Engine`."""
        if isinstance(self.model, str | os.PathLike):
            return None
        from thermo_engine.api.engine import Engine, client_of  # Imports torch, which takes seconds.

        if not isinstance(self.model, Engine):
            raise InputError(f"the model is a {type(self.model).__name__}; give a Hub id, a folder or an Engine")
        return client_of(self.model)

    def checkpoint(self) -> Checkpoint:
        if isinstance(self.model, str | os.PathLike):
            return self.open_checkpoint(self.model)
        assert self.client
        return self.client.checkpoint
