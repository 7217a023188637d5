"""The keyword arguments of `generate`, checked once. Each mirrors the flag of the same name."""

import copy
import math
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from numbers import Integral
from typing import Any, Literal, Self, TypedDict, get_args

from thermo_engine.answers import Task
from thermo_engine.api.checks import brief, one_of, real_number, whole_number
from thermo_engine.api.config import Speculate
from thermo_engine.api.results import Trace
from thermo_engine.api.sweeps import Values, parse_gains, parse_taus, parse_temperatures
from thermo_engine.errors import InputError, option, warn
from thermo_engine.readers.rows import Row, column_key
from thermo_engine.voting import EarlyStop, VoteRule
from thermo_engine.voting.rules import DEFAULT_METHOD, NamedMethod

MAX_TRACES = 100_000  # For one prompt.
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES, MAX_STOP_TOKEN_IDS = 400, 64  # With a model's own end tokens, they fit a slot's table of biases.
ATTENTION_TOP, MAX_ATTENTION_TOP = 32, 4096  # Attention entropy is over this many weights. The paper gives no K.
_VLLM_NO_TOP_K = -1

VoteChoice = Literal[NamedMethod, "none"]


class ScoreKeywords(TypedDict, total=False):
    """The options that decide what the model reads, and under which τ."""

    tau: Any
    tau_from: Literal["decode", "prompt"] | int
    tau_until: Literal["think"] | int | None
    tau_gain: Any
    tau_gate: float | None
    raw: bool
    system: str | None
    think: bool | None
    prefix: str


class GenerateKeywords(ScoreKeywords, total=False):
    """Every field of `Options`, in the form that editors complete and type checkers read."""

    n: int
    temperature: Any
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    max_tokens: int | None
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    seed: int | None
    paired: bool
    logprobs: bool
    top_logprobs: int
    entropy: bool
    decoding_entropy: bool
    thinking_budget: int | None
    task: Task
    extract: Callable[[str], Any] | None
    vote: VoteChoice
    weight: Callable[[Trace], float] | None
    theta: float
    beta: float
    low: int | None
    early_stop: EarlyStop
    early_stop_confidence: float
    speculate: Speculate


OPTION_NAMES = list(GenerateKeywords.__annotations__)
SCHEDULE_OPTIONS = ("tau_until", "tau_gain", "tau_gate")  # They make τ change over a trace.


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """The options of one prompt, checked when they are made. The command line and the server take their defaults here.

    A checked value is also a valid argument, so `dataclasses.replace` works.
    """

    tau: Any = "0.9:1.1:0.02"
    tau_from: str | int = "decode"
    tau_until: int | Literal["think"] | None = None
    tau_gain: Any = None
    tau_gate: float | None = None
    n: int = 1
    temperature: Any = 0.8
    top_p: float = 0.95
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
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
    extract: Callable[[str], Any] | None = None
    vote: VoteChoice = DEFAULT_METHOD
    weight: Callable[[Trace], float] | None = None
    theta: float = VoteRule.theta
    beta: float = VoteRule.beta
    low: int | None = None
    early_stop: EarlyStop = "off"
    early_stop_confidence: float = VoteRule.stop_confidence
    speculate: Speculate = "auto"

    taus: Values = field(init=False)
    temperatures: Values = field(init=False)
    rule: VoteRule | None = field(init=False)
    seed_was_drawn: bool = field(init=False)

    def __post_init__(self) -> None:
        vote = one_of(self.vote or "none", option("vote"), get_args(VoteChoice))
        method: Any = vote if self.weight is None else "weighted"
        confidence = float(VoteRule(stop_confidence=self.early_stop_confidence).stop_confidence)
        checked = {
            "taus": (taus := parse_taus(self.tau)),
            "tau_until": _tau_until(self.tau_until),
            "tau_gain": None if self.tau_gain is None else parse_gains(self.tau_gain, taus),
            "tau_gate": None if self.tau_gate is None else real_number(self.tau_gate, option("tau_gate"), 0, 1000),
            "presence_penalty": real_number(self.presence_penalty, option("presence_penalty"), -2, 2),
            "frequency_penalty": real_number(self.frequency_penalty, option("frequency_penalty"), -2, 2),
            "logit_bias": _logit_bias(self.logit_bias),
            "min_tokens": whole_number(self.min_tokens, option("min_tokens"), 0),
            "stop_token_ids": _stop_token_ids(self.stop_token_ids),
            "temperatures": parse_temperatures(self.temperature),
            "tau_from": _tau_from(self.tau_from),
            "n": whole_number(self.n, option("n"), 1, MAX_TRACES),
            "top_p": real_number(self.top_p, option("top_p"), 0, 1, open_below=True),
            "top_k": _top_k(self.top_k),
            "min_p": real_number(self.min_p, option("min_p"), 0, 1),
            "repetition_penalty": real_number(self.repetition_penalty, option("repetition_penalty"), 0.001, 1000),
            "max_tokens": None if self.max_tokens is None else whole_number(self.max_tokens, option("max_tokens"), 1),
            "stop": _stops(self.stop),
            "seed": secrets.randbits(31)
            if self.seed is None
            else whole_number(self.seed, option("seed"), 0, 2**64 - 1),
            "seed_was_drawn": self.seed is None,
            "top_logprobs": whole_number(self.top_logprobs or 0, option("top_logprobs"), 0, MAX_TOP_LOGPROBS),
            "logprobs": bool(self.logprobs or self.top_logprobs or method in ("confidence", "weighted")),
            "decoding_entropy": bool(self.decoding_entropy or self.entropy),
            "prefix": self.prefix or "",
            "task": one_of(self.task, option("task"), get_args(Task)),
            "vote": vote,
            "early_stop": one_of(self.early_stop or "off", option("early_stop"), get_args(EarlyStop)),
            "rule": None if vote == "none" else VoteRule(method, self.theta, self.beta, self.low, confidence),
            "early_stop_confidence": confidence,
            "speculate": one_of(self.speculate, option("speculate"), get_args(Speculate)),
        }
        for name in ("ignore_eos", "paired", "raw", "think"):
            if (value := getattr(self, name)) is not None:
                checked[name] = bool(one_of(value, option(name), (True, False)))
        if self.thinking_budget is not None:
            checked["thinking_budget"] = whole_number(self.thinking_budget, option("thinking_budget"), 0)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        self._check_together()

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any]) -> Self:
        check_names(given, OPTION_NAMES)
        return cls(**given)

    def overridden(self, given: Any) -> Self:
        """These options with one prompt's `overrides` applied. Unless those name a seed, the call's seed is kept."""
        if not isinstance(given, Mapping):
            raise InputError(f"overrides must map option names to values, as in {{'tau': 1.1}}, not {brief(given)}")
        check_names(given, OPTION_NAMES)
        options = replace(self, **given)
        return options.with_drawn_seed(self.seed or 0) if self.seed_was_drawn and "seed" not in given else options

    def with_drawn_seed(self, seed: int) -> Self:
        options = copy.copy(self)
        vars(options).update(seed=seed, seed_was_drawn=True)
        return options

    @property
    def traces(self) -> int:
        return len(self.taus) * len(self.temperatures) * self.n

    @property
    def chat_option(self) -> str | None:
        """Names, for a message, an option that was given and that only a chat template can apply."""
        if self.system is not None:
            return option("system")
        return None if self.think is None else option("think", self.think)

    def _check_together(self) -> None:
        if self.traces > MAX_TRACES:
            raise InputError(
                f"{option('tau')}, {option('temperature')} and {option('n')} ask for {self.traces:,} traces of a "
                f"prompt; the limit is {MAX_TRACES:,}"
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"{option('min_tokens')} is {self.min_tokens}, "
                f"and may be at most {option('max_tokens')}, {self.max_tokens}"
            )
        for name in ("extract", "weight"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise InputError(f"{option(name)} must be a function, not {brief(function)}")
        if self.weight is not None and self.rule is None:
            raise InputError(f"{option('weight')} needs a vote to weigh; leave out {option('vote', 'none')}")
        if self.weight is not None and self.early_stop != "off":
            raise InputError(
                f"{option('early_stop')} cannot know what {option('weight')} will say of an unfinished trace; "
                "leave out one"
            )
        if self.rule is None and self.early_stop != "off":
            raise InputError(f"{option('early_stop')} needs a vote to stop, such as {option('vote', 'difficulty')}")
        for name, text in (("system", self.system), ("prefix", self.prefix)):
            if not isinstance(text, str | None):
                raise InputError(f"{option(name)} must be text, not {type(text).__name__}")
        if self.raw and self.chat_option:
            raise InputError(f"{self.chat_option} works through the chat template; leave out {option('raw', True)}")


def check_names(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(str(name), known, 1)
            raise InputError(f"there is no option {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))


def warn_of_option_columns(rows: Iterable[Row], way_out: str) -> None:
    """A column such as `tau` or `max_tokens` looks as if it sets that option for its row, and does not."""
    options = {column_key(name) for name in OPTION_NAMES}
    ignored: dict[str, str] = {}
    for row in rows:
        read = {column_key(name) for names in (row.columns.roles.values() if row.columns else ()) for name in names}
        for header in row.headers:
            if column_key(header) in options and column_key(header) not in read and row.value(header) is not None:
                ignored.setdefault(header, row.where)
    for header, where in ignored.items():
        warn(f"{where}: the column `{header}` is named like an option, and is ignored; to apply it, {way_out}")


def _top_k(value: int | None) -> int:
    """0 keeps every token. Scripts written for vLLM say the same with None or -1."""
    return 0 if value is None else max(whole_number(value, option("top_k"), _VLLM_NO_TOP_K), 0)


def _tau_from(value: str | int) -> str | int:
    return _word_or_count(value, option("tau_from"), ("decode", "prompt"))


def _tau_until(value: str | int | None) -> str | int | None:
    return None if value is None else _word_or_count(value, option("tau_until"), ("think",))


def _word_or_count(value: str | int, name: str, words: tuple[str, ...]) -> str | int:
    if isinstance(value, str) and value in words:
        return value
    is_count = isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 10**9
    if not is_count and not (isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value)):
        raise InputError(f"{name} must be {', '.join(words)} or a number of generated tokens, not {brief(value)}")
    return int(value)


def _logit_bias(biases: Mapping[Any, float] | None) -> dict[int, float] | None:
    """Token ids may be text, as JSON keys are. As in vLLM, amounts are clipped to the range from -100 to 100."""
    if biases is None:
        return None
    name = option("logit_bias")
    if not isinstance(biases, Mapping) or len(biases) > MAX_LOGIT_BIASES:
        raise InputError(f"{name} must map up to {MAX_LOGIT_BIASES} token ids to numbers, not {brief(biases)}")
    checked = {}
    for token, amount in biases.items():
        token = int(token) if isinstance(token, str) and re.fullmatch(r"[0-9]{1,9}", token) else token
        amount = real_number(amount, f"an amount in {name}", -math.inf, math.inf)
        checked[whole_number(token, f"a token id in {name}", 0)] = min(max(amount, -100.0), 100.0)
    return checked or None


def _stop_token_ids(ids: Any) -> list[int]:
    ids = [] if ids is None else ids.tolist() if hasattr(ids, "tolist") else ids
    name = option("stop_token_ids")
    if not isinstance(ids, list | tuple | set | frozenset) or len(ids) > MAX_STOP_TOKEN_IDS:
        raise InputError(f"{name} must be a list of up to {MAX_STOP_TOKEN_IDS} token ids, not {brief(ids)}")
    return sorted({whole_number(token, f"a token id in {name}", 0) for token in ids})


def _stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else stop or []
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) and text for text in stops):
        raise InputError(f"{option('stop')} must be text that is not empty, or a list of such texts, not {brief(stop)}")
    return tuple(stops)
