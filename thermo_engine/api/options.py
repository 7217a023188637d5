"""The keyword arguments of `generate`, checked once. Each mirrors the flag of the same name."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral
from typing import Any, Literal, Self, get_args

from thermo_engine.api.arrays import Values
from thermo_engine.api.checks import brief, one_of, real_number, whole_number
from thermo_engine.api.config import Speculate
from thermo_engine.api.sweeps import parse_taus, parse_temperatures
from thermo_engine.errors import InputError
from thermo_engine.voting import EarlyStop, Task, VoteRule

MAX_TRACES = 100_000  # For one prompt.
MAX_TOP_LOGPROBS = 20
ATTENTION_TOP, MAX_ATTENTION_TOP = 32, 4096  # The paper gives no K.


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    tau: Any = "0.9:1.1:0.02"
    tau_from: str | int = "decode"
    n: int = 1
    temperature: Any = 0.8
    top_p: float = 0.95
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    seed: int | None = None
    paired: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    entropy: bool = False
    decoding_entropy: bool = False
    raw: bool = False
    system: str | None = None
    think: bool | None = None
    thinking_budget: int | None = None
    prefix: str = ""
    task: Task = "math"
    vote: Literal["difficulty", "majority", "none"] = "difficulty"
    theta: float = VoteRule.theta
    beta: float = VoteRule.beta
    low: int | None = None
    early_stop: EarlyStop = "off"
    early_stop_confidence: float = VoteRule.stop_confidence
    speculate: Speculate = "auto"

    taus: Values = field(init=False)
    temperatures: Values = field(init=False)
    rule: VoteRule | None = field(init=False)

    def __post_init__(self) -> None:
        vote = one_of(self.vote or "none", "--vote", ("difficulty", "majority", "none"))
        confidence = float(VoteRule(stop_confidence=self.early_stop_confidence).stop_confidence)
        checked = {
            "taus": parse_taus(self.tau),
            "temperatures": parse_temperatures(self.temperature),
            "tau_from": _tau_from(self.tau_from),
            "n": whole_number(self.n, "-n", 1, MAX_TRACES),
            "top_p": real_number(self.top_p, "--top-p", 0, 1, open_below=True),
            "top_k": max(whole_number(0 if self.top_k is None else self.top_k, "--top-k", -1), 0),
            "min_p": real_number(self.min_p, "--min-p", 0, 1),
            "repetition_penalty": real_number(self.repetition_penalty, "--repetition-penalty", 0.001, 1000),
            "max_tokens": None if self.max_tokens is None else whole_number(self.max_tokens, "--max-tokens", 1),
            "stop": _stops(self.stop),
            "seed": secrets.randbits(31) if self.seed is None else whole_number(self.seed, "--seed", 0, 2**64 - 1),
            "top_logprobs": whole_number(self.top_logprobs or 0, "--top-logprobs", 0, MAX_TOP_LOGPROBS),
            "logprobs": bool(self.logprobs or self.top_logprobs),
            "decoding_entropy": bool(self.decoding_entropy or self.entropy),
            "prefix": self.prefix or "",
            "task": one_of(self.task, "--task", get_args(Task)),
            "vote": vote,
            "early_stop": one_of(self.early_stop or "off", "--early-stop", get_args(EarlyStop)),
            "rule": None if vote == "none" else VoteRule(vote, self.theta, self.beta, self.low, confidence),
            "early_stop_confidence": confidence,
            "speculate": one_of(self.speculate, "--speculate", get_args(Speculate)),
        }
        for name in ("ignore_eos", "paired", "raw", "think"):
            if (value := getattr(self, name)) is not None:
                checked[name] = bool(one_of(value, f"--{name.replace('_', '-')}", (True, False)))
        if self.thinking_budget is not None:
            checked["thinking_budget"] = whole_number(self.thinking_budget, "--thinking-budget", 0)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        self._check_together()

    @classmethod
    def from_keywords(cls, given: dict[str, Any]) -> Self:
        names = [each.name for each in fields(cls) if each.init]
        for name in given.keys() - names:
            close = get_close_matches(name, names, 1)
            raise InputError(f"there is no option {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        return cls(**given)

    @property
    def traces(self) -> int:
        return len(self.taus) * len(self.temperatures) * self.n

    def _check_together(self) -> None:
        if self.traces > MAX_TRACES:
            raise InputError(
                f"--tau, --temperature and -n ask for {self.traces:,} traces of a prompt; the limit is {MAX_TRACES:,}"
            )
        if self.rule is None and self.early_stop != "off":
            raise InputError("--early-stop needs a vote to stop; leave out --vote none")
        for flag, text in (("--system", self.system), ("--prefix", self.prefix)):
            if not isinstance(text, str | None):
                raise InputError(f"{flag} must be text, not {type(text).__name__}")
        if self.raw and (self.system is not None or self.think is not None):
            raise InputError("--system, --think and --no-think work through the chat template; leave out --raw")


def _tau_from(value: str | int) -> str | int:
    if isinstance(value, str) and value in ("decode", "prompt"):
        return value
    is_count = isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 10**9
    if not is_count and not (isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value)):
        raise InputError(f"--tau-from must be decode, prompt or a number of generated tokens, not {brief(value)}")
    return int(value)


def _stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else stop or []
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) and text for text in stops):
        raise InputError(f"--stop must be text that is not empty, or a list of such texts, not {brief(stop)}")
    return tuple(stops)
