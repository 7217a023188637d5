"""The options of a prompt, each declared once, and `Options`, which holds their checked values."""

import copy
import datetime
import json
import math
import re
import secrets
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypedDict, get_args

from thermo_engine.answers import Task
from thermo_engine.api.checks import brief, one_of, real_number, switch, whole_number
from thermo_engine.api.declaration import Checked, Option, declared
from thermo_engine.api.results import Trace
from thermo_engine.api.sweeps import Values, parse_gains, parse_taus, parse_temperatures
from thermo_engine.errors import InputError, option, warn
from thermo_engine.readers.rows import ColumnFlags, Row, column_key
from thermo_engine.voting import EarlyStop, VoteRule
from thermo_engine.voting.rules import RULES, RULES_HELP, Difficulty, RuleName, Weighted

MAX_TRACES = 100_000  # For one prompt.
MAX_TOKENS, MAX_TOKENS_THINKING = 1024, 32768  # The defaults of `max_tokens`.
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES, MAX_STOP_TOKEN_IDS = 400, 64  # With a model's own end tokens, they fit a slot's table of biases.
ATTENTION_TOP, MAX_ATTENTION_TOP = 32, 4096  # Attention entropy is over this many weights. The paper gives no K.
_VLLM_NO_TOP_K = -1

TAU, PROMPT, SAMPLING, LENGTH, MEASURES, VOTING = "τ", "Prompt", "Sampling", "Length", "Measures", "Voting"

if TYPE_CHECKING:
    VoteChoice = str
else:
    VoteChoice = Literal[RuleName, "none"]


def _word_or_count(*words: str) -> Callable[[Any, str], str | int]:
    def check(value: Any, name: str) -> str | int:
        if isinstance(value, str) and value in words:
            return value
        is_count = isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 10**9
        if not is_count and not (isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value)):
            raise InputError(f"{name} must be {', '.join(words)} or a number of generated tokens, not {brief(value)}")
        return int(value)

    return check


def _choice_or(off: str, choices: Any) -> Callable[[Any, str], Any]:
    """A choice in which None and False also mean `off`."""
    return lambda value, name: off if value is None or value is False else one_of(value, name, get_args(choices))


def _date(value: Any, name: str) -> str:
    with suppress(TypeError, ValueError):
        return (value if isinstance(value, datetime.date) else datetime.date.fromisoformat(value)).isoformat()[:10]
    raise InputError(f"{name} must be a day in the form YYYY-MM-DD, not {brief(value)}")


def _template_variables(given: Any, name: str) -> dict[str, Any] | None:
    """A copy through JSON, which is how they reach the template and how they are stored."""
    expected = f'{name} must be a JSON object, such as {{"tools": [...]}}'
    try:
        written = given if isinstance(given, str) else json.dumps(dict(given) if isinstance(given, Mapping) else given)
        variables = json.loads(written)
        json.dumps(variables, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{expected} ({str(error)[:200]})") from None
    if not isinstance(variables, dict):
        raise InputError(f"{expected}, not {brief(given)}")
    if reserved := variables.keys() & {"messages", "add_generation_prompt", "strftime_now"}:
        raise InputError(f"{name} cannot set `{min(reserved)}`, which the engine gives the template; leave it out")
    return {key: value for key, value in variables.items() if value is not None} or None


def _top_k(value: Any, name: str) -> int:
    """0 keeps every token. Scripts written for vLLM say the same with -1."""
    return max(whole_number(value, name, _VLLM_NO_TOP_K), 0)


def _logit_bias(biases: Any, name: str) -> dict[int, float] | None:
    """Token ids may be text, as JSON keys are. As in vLLM, amounts are clipped to the range from -100 to 100."""
    if not isinstance(biases, Mapping) or len(biases) > MAX_LOGIT_BIASES:
        raise InputError(f"{name} must map up to {MAX_LOGIT_BIASES} token ids to numbers, not {brief(biases)}")
    checked = {}
    for token, amount in biases.items():
        token = int(token) if isinstance(token, str) and re.fullmatch(r"[0-9]{1,9}", token) else token
        amount = real_number(amount, f"an amount in {name}", -math.inf, math.inf)
        checked[whole_number(token, f"a token id in {name}", 0)] = min(max(amount, -100.0), 100.0)
    return checked or None


def _stops(stop: Any, name: str) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) and text for text in stops):
        raise InputError(f"{name} must be text that is not empty, or a list of such texts, not {brief(stop)}")
    return tuple(stops)


def _stop_token_ids(ids: Any, name: str) -> tuple[int, ...]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(ids, list | tuple | set | frozenset) or len(ids) > MAX_STOP_TOKEN_IDS:
        raise InputError(f"{name} must be a list of up to {MAX_STOP_TOKEN_IDS} token ids, not {brief(ids)}")
    return tuple(sorted({whole_number(token, f"a token id in {name}", 0) for token in ids}))


def _logprobs(value: Any, name: str) -> bool:
    """In vLLM this is a count of tokens, so not even 0 and 1 are taken for a switch."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        raise InputError(
            f"{name} is true or false; for the likeliest tokens at each step, use {option('top_logprobs')}"
        )
    return switch(value, name)


def _function(value: Any, name: str) -> Any:
    if not callable(value):
        raise InputError(f"{name} must be a function, not {brief(value)}")
    return value


class ScoreKeywords(TypedDict, total=False):
    """The options that decide what the model reads, and under which τ."""

    tau: Annotated[
        Any,
        Option(
            TAU,
            "0.9:1.1:0.02",
            "The attention temperatures: a number, a list A,B,C, a range FIRST:LAST:STEP with both ends included, "
            "or maps in an array or a .json or .npy file.",
            reads_files=True,
            stored=False,  # Each trace states its own.
        ),
    ]
    tau_from: Annotated[
        Literal["decode", "prompt"] | int,
        Option(
            TAU,
            "decode",
            "Where τ starts: at the last prompt token (decode), at position 0 (prompt), or at generated token N.",
            check=_word_or_count("decode", "prompt"),
        ),
    ]
    tau_until: Annotated[
        Literal["think"] | int | None,
        Option(
            TAU,
            None,
            "Ends τ after N generated tokens, or with the thinking (think).",
            check=_word_or_count("think"),
            metavar="N|think",
        ),
    ]
    tau_gain: Annotated[
        Any,
        Option(
            TAU,
            None,
            "Scales τ − 1 for each generated token: a list such as 1,1,0.5,0, whose last value holds, or a file.",
            reads_files=True,
            metavar="G",
        ),
    ]
    tau_gate: Annotated[
        float | None,
        Option(TAU, None, "Applies τ only after a token drawn at an entropy above this many nats.", least=0, most=1000),
    ]
    raw: Annotated[bool, Option(PROMPT, False, "Sends the text as it is, with no chat template.")]
    system: Annotated[str | None, Option(PROMPT, None, "A system message.")]
    think: Annotated[bool | None, Option(PROMPT, None, "Turns thinking on or off.", unset="the model's own")]
    date: Annotated[
        str | datetime.date | None,
        Option(
            PROMPT,
            None,
            "The day, for a chat template that prints it.",
            check=_date,
            unset="today",
            metavar="YYYY-MM-DD",
        ),
    ]
    chat_template_kwargs: Annotated[
        Mapping[str, Any] | None,
        Option(
            PROMPT,
            None,
            "More variables for the chat template, such as tools. One that it never reads is refused.",
            check=_template_variables,
            metavar="JSON",
        ),
    ]
    prefix: Annotated[
        str, Option(PROMPT, "", "The start of the reply. It counts as prompt, but answers are read from it too.")
    ]


class TraceKeywords(ScoreKeywords, total=False):
    """The options that make a trace, which are also those of a method in an evaluation."""

    n: Annotated[
        int, Option(SAMPLING, 1, "Samples of each variant: each τ at each temperature.", least=1, most=MAX_TRACES)
    ]
    seed: Annotated[
        int | None,
        Option(SAMPLING, None, "The same seed gives the same traces.", least=0, most=2**64 - 1, unset="drawn"),
    ]
    paired: Annotated[bool, Option(SAMPLING, False, "Gives every variant the same random numbers, so only τ differs.")]
    temperature: Annotated[
        Any, Option(SAMPLING, 0.8, "The sampling temperature: a number, list or range. 0 is greedy.", stored=False)
    ]
    top_p: Annotated[
        float, Option(SAMPLING, 0.95, "Keeps the likeliest tokens that together reach this share.", above=0, most=1)
    ]
    top_k: Annotated[int, Option(SAMPLING, 0, "Keeps this many tokens; 0 keeps all.", check=_top_k)]
    min_p: Annotated[float, Option(SAMPLING, 0.0, "Drops tokens below this share of the likeliest.", least=0, most=1)]
    repetition_penalty: Annotated[
        float, Option(SAMPLING, 1.0, "Above 1, discourages tokens of the prompt and the reply.", least=0.001, most=1000)
    ]
    presence_penalty: Annotated[
        float, Option(SAMPLING, 0.0, "Is taken from the logit of each token already in the reply.", least=-2, most=2)
    ]
    frequency_penalty: Annotated[
        float,
        Option(SAMPLING, 0.0, "Is taken from a token's logit for each time it is in the reply.", least=-2, most=2),
    ]
    logit_bias: Annotated[
        Mapping[int, float] | None,
        Option(
            SAMPLING,
            None,
            f"Maps up to {MAX_LOGIT_BIASES} token ids to amounts, from -100 to 100, that are added to their logits.",
            check=_logit_bias,
            flag=None,
        ),
    ]
    speculate: Annotated[
        Literal["auto", "off"],
        Option(
            SAMPLING,
            "auto",
            "Checks guessed tokens several at a time where that is faster. No token changes.",
            stored=False,
        ),
    ]
    max_tokens: Annotated[
        int | None,
        Option(
            LENGTH,
            None,
            "The most tokens of a trace. A full context or KV cache also ends one.",
            least=1,
            unset=f"{MAX_TOKENS:,}, or {MAX_TOKENS_THINKING:,} when thinking",
        ),
    ]
    min_tokens: Annotated[
        int, Option(LENGTH, 0, "No end token or stop text ends a trace within this many tokens.", least=0)
    ]
    thinking_budget: Annotated[
        int | None, Option(LENGTH, None, "Closes the thinking if it is still open after this many tokens.", least=0)
    ]
    stop: Annotated[
        str | Sequence[str],
        Option(
            LENGTH,
            (),
            "Ends a trace just before this text. There may be several.",
            check=_stops,
            flag=list[str],
            metavar="TEXT",
        ),
    ]
    stop_token_ids: Annotated[
        Sequence[int],
        Option(
            LENGTH,
            (),
            f"Up to {MAX_STOP_TOKEN_IDS} tokens that end a trace, besides the model's own.",
            check=_stop_token_ids,
            flag=None,
        ),
    ]
    ignore_eos: Annotated[bool, Option(LENGTH, False, "Goes on past the model's end token.")]
    logprobs: Annotated[bool, Option(MEASURES, False, "Records each token's log-probability.", check=_logprobs)]
    top_logprobs: Annotated[
        int,
        Option(MEASURES, 0, "Also records this many likeliest tokens at each step.", least=0, most=MAX_TOP_LOGPROBS),
    ]
    decoding_entropy: Annotated[
        bool, Option(MEASURES, False, "Records the entropy of each token's distribution, which is nearly free.")
    ]
    entropy: Annotated[bool, Option(MEASURES, False, "Records the decoding and the attention entropy, at some cost.")]


class GenerateKeywords(TraceKeywords, total=False):
    """All the options of a prompt. `VoteRule` checks the numbers of a vote."""

    task: Annotated[Task, Option(VOTING, "math", "How answers are read from a trace, and compared.")]
    extract: Annotated[
        Callable[[str], Any] | None,
        Option(
            VOTING, None, "Your function from a trace's text to its answer.", check=_function, flag=None, stored=False
        ),
    ]
    vote: Annotated[
        VoteChoice,
        Option(VOTING, Difficulty.name, f"How the traces vote. {RULES_HELP}.", check=_choice_or("none", VoteChoice)),
    ]
    weight: Annotated[
        Callable[[Trace], float] | None,
        Option(
            VOTING,
            None,
            "Your function from a trace to the weight of its vote. It replaces the rule.",
            check=_function,
            flag=None,
            stored=False,
        ),
    ]
    theta: Annotated[
        float,
        Option(
            VOTING, VoteRule.theta, "A problem is easy if the top answer's share of the low-τ traces is above this."
        ),
    ]
    beta: Annotated[float, Option(VOTING, VoteRule.beta, "On a hard problem, a trace's vote weighs exp(β·τ).")]
    low: Annotated[
        int | None, Option(VOTING, None, "How many τ count as low.", unset="half, rounded down", metavar="K")
    ]
    early_stop: Annotated[
        EarlyStop,
        Option(
            VOTING,
            "off",
            "Stops once the answer cannot change (exact), or is unlikely to (confident).",
            check=_choice_or("off", EarlyStop),
        ),
    ]
    early_stop_confidence: Annotated[
        float,
        Option(
            VOTING,
            VoteRule.stop_confidence,
            "How sure a confident early stop must be that the leader beats the runner-up.",
            metavar="P",
        ),
    ]


class FileKeywords(TypedDict, total=False):
    """The options of whatever reads a user's table."""

    column: Annotated[
        ColumnFlags,
        Option(
            "",
            None,
            "Reads a role from this column, as in id=meta.uid; ROLE= reads it from none. There may be several.",
            flag=list[str],
            metavar="ROLE=NAME",
        ),
    ]
    encoding: Annotated[
        str | None,
        Option("", None, "The encoding of your table or prompts, such as cp1252.", unset="Unicode", metavar="NAME"),
    ]


FILE_OPTIONS = declared(FileKeywords)
SCORE_OPTIONS, TRACE_OPTIONS, OPTIONS = declared(ScoreKeywords), declared(TraceKeywords), declared(GenerateKeywords)
SCHEDULE_OPTIONS = ("tau_until", "tau_gain", "tau_gate")  # They make τ change over a trace.
CHAT_OPTIONS = ("system", "think", "chat_template_kwargs")  # Only a chat template can apply them.


class Options(Checked):
    """The options of one prompt. A seed and a date that are left open are chosen once, and `replace` keeps them."""

    declared = OPTIONS

    taus: Values
    temperatures: Values
    rule: VoteRule | None
    seed_was_drawn: bool

    def __init__(self, /, **given: Any) -> None:
        self._drawn_seed, self._today = secrets.randbits(31), datetime.date.today().isoformat()
        super().__init__(**given)

    def overridden(self, given: Any) -> Self:
        """These options with one prompt's `overrides` applied."""
        if not isinstance(given, Mapping):
            raise InputError(f"overrides must map option names to values, as in {{'tau': 1.1}}, not {brief(given)}")
        return self.replace(**{str(name): value for name, value in with_think_apart(given).items()})

    def with_drawn_seed(self, seed: int) -> Self:
        options = copy.copy(self)
        vars(options).update(seed=seed, _drawn_seed=seed)
        return options

    @property
    def traces(self) -> int:
        return len(self.taus) * len(self.temperatures) * int(self.n)

    @property
    def chat_option(self) -> str | None:
        """Names, for a message, an option that was given and that only a chat template can apply."""
        given = (name for name in CHAT_OPTIONS if getattr(self, name) is not None)
        return next((option(name, self.think if name == "think" else None) for name in given), None)

    @property
    def settings(self) -> dict[str, Any]:
        """What results and runs record."""
        values = {name: getattr(self, name) for name, each in OPTIONS.items() if each.stored}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    def _take(self, given: Mapping[str, Any]) -> None:
        super()._take(with_think_apart(given))
        self.taus, self.temperatures = parse_taus(self.tau), parse_temperatures(self.temperature)
        kind = Weighted if self.weight else RULES.get(self.vote, VoteRule)
        rule = kind(self.theta, self.beta, self.low, self.early_stop_confidence)
        self.rule, self.seed_was_drawn = None if self.vote == "none" else rule, self.seed is None
        vars(self).update(
            seed=self._drawn_seed if self.seed_was_drawn else self.seed,
            date=self.date or self._today,
            tau_gain=None if self.tau_gain is None else parse_gains(self.tau_gain, self.taus),
            logprobs=bool(self.logprobs or self.top_logprobs or "mean_logprob" in rule.needs),
            decoding_entropy=self.decoding_entropy or self.entropy,
            early_stop_confidence=float(rule.stop_confidence),
        )
        self._check_together()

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
        if self.weight is not None and self.rule is None:
            raise InputError(f"{option('weight')} needs a vote to weigh; leave out {option('vote', 'none')}")
        if self.weight is not None and self.early_stop != "off":
            raise InputError(
                f"{option('early_stop')} cannot know what {option('weight')} will say of an unfinished trace; "
                "leave out one"
            )
        if self.rule is None and self.early_stop != "off":
            raise InputError(f"{option('early_stop')} needs a vote to stop, such as {option('vote', 'difficulty')}")
        if self.raw and self.chat_option:
            raise InputError(f"{self.chat_option} works through the chat template; leave out {option('raw', True)}")


def with_think_apart(given: Mapping[str, Any]) -> dict[str, Any]:
    """The template's variable `enable_thinking` is the option `think`, and is moved there."""
    if (variables := given.get("chat_template_kwargs")) is None:
        return dict(given)
    variables = _template_variables(variables, option("chat_template_kwargs")) or {}
    if (think := variables.pop("enable_thinking", None)) is None:
        return {**given, "chat_template_kwargs": variables}
    if given.get("think") not in (None, think):
        raise InputError(f"{option('chat_template_kwargs')} contradicts {option('think')}; leave out one")
    return {**given, "chat_template_kwargs": variables, "think": think}


def check_option_columns(rows: Iterable[Row], given: Container[str], for_each_row: str) -> None:
    """A column such as `tau` or `max_tokens` looks as if it sets that option for its row, and does not.

    It is refused, unless the option is `given` too. A name that data sets use for other things gets only a warning.
    """
    options = {column_key(name): name for name in OPTIONS if name != "date" and name not in given}
    unread: dict[str, str] = {}
    for row in rows:
        read = {column_key(name) for names in (row.columns.roles.values() if row.columns else ()) for name in names}
        for header in row.headers:
            if column_key(header) in options and column_key(header) not in read and row.value(header) is not None:
                unread.setdefault(header, row.where)
    for header, where in unread.items():
        name = options[column_key(header)]
        if OPTIONS[name].group in (TAU, SAMPLING, LENGTH) and OPTIONS[name].flag and name not in ("n", "seed"):
            raise InputError(
                f"{where}: the column `{header}` is named like an option, and would be ignored; "
                f"give {option(name)} for all rows, or {for_each_row}"
            )
        warn(f"{where}: the column `{header}` is named like an option, and is ignored; to apply it, {for_each_row}")
