"""One job while it runs: which traces have launched and ended, and how its vote stands."""

from dataclasses import dataclass, field
from typing import Any

from thermo_engine.api.job import Job
from thermo_engine.api.options import ATTENTION_TOP
from thermo_engine.api.results import Piece, Result, Settings, Trace, Usage
from thermo_engine.checkpoint import Checkpoint
from thermo_engine.engine.loop import Update
from thermo_engine.engine.reply import Reply, ThinkingBudget
from thermo_engine.engine.request import Drawn, FinishReason, LiveTrace, Request, Sampling
from thermo_engine.tags import THINK_CLOSE
from thermo_engine.voting import Election, Equivalence, extract_answer

# The options that a result repeats, so that it can be made again. Its traces state their own τ and temperature.
_REPORTED = """seed tau_from n top_p top_k min_p repetition_penalty ignore_eos paired raw system think thinking_budget
    prefix task vote theta beta low early_stop""".split()  # noqa: SIM905


@dataclass
class _Received:
    index: int
    texts: list[str] = field(default_factory=list)
    draws: list[Drawn] = field(default_factory=list)


class Progress:
    def __init__(self, job: Job, checkpoint: Checkpoint, cache_tokens: int, equivalence: Equivalence) -> None:
        self.job = job
        options = job.options
        self._tokenizer = checkpoint.tokenizer
        self.request = Request(
            prompt=job.tokens,
            start=job.start,
            max_tokens=min(job.max_tokens, cache_tokens - len(job.tokens) + 1),  # The last token is never stored.
            sampling=Sampling(
                options.top_p,
                options.top_k,
                options.min_p,
                options.repetition_penalty,
                measure=options.logprobs or options.decoding_entropy,
                attention_top=ATTENTION_TOP if options.entropy else 0,
                top_logprobs=options.top_logprobs,
            ),
            stop_ids=frozenset() if options.ignore_eos else checkpoint.stop_ids,
        )
        self._budget = None
        if options.thinking_budget is not None:
            self._budget = ThinkingBudget(options.thinking_budget, self._tokenizer.encode(f"\n{THINK_CLOSE}\n\n"))
        self._slots = [(variant, sample) for variant in job.variants for sample in variant.samples]
        self._streams = job.streams()
        self._election = None
        if options.rule:
            taus, samples = [variant.mean for variant, _ in self._slots], [sample for _, sample in self._slots]
            self._election = Election(taus, samples, options.rule, equivalence, options.early_stop)
        # With no early stop, the traces of a variant launch together, which lets them share rows.
        self._order = (
            self._election.order if self._election and options.early_stop != "off" else range(len(self._slots))
        )
        self._launched = self._longest = 0
        self._ended: dict[int, Trace] = {}
        self.running: dict[LiveTrace, _Received] = {}

    @property
    def done(self) -> bool:
        return not self.running and (
            self._launched == len(self._order) or bool(self._election and self._election.decided)
        )

    @property
    def longest(self) -> int:
        """How long its traces get: the most that one has been seen to take, and until then the most allowed."""
        return self._longest or self.request.max_tokens

    def launch(self, spare: int = 0) -> dict[LiveTrace, Reply | None]:
        """The traces that the vote needs next, and up to `spare` more that it may come to need."""
        needed = self._election.needed() if self._election else len(self._order)
        launched: dict[LiveTrace, Reply | None] = {}
        while self._launched < len(self._order) and (self._launched < needed or len(launched) < spare):
            index = self._order[self._launched]
            self._launched += 1
            if self._matters(index):
                variant, _ = self._slots[index]
                trace = LiveTrace(self.request, variant.tau, variant.temperature, self._streams[index])
                stream, stops = self._tokenizer.stream(self.job.tokens), tuple(self.job.options.stop)
                launched[trace] = Reply(trace, stream, stops, self._budget, self.job.starts_in_thinking)
                self.running[trace] = _Received(index)
        return launched

    def needless(self) -> list[LiveTrace]:
        return [trace for trace, received in self.running.items() if not self._matters(received.index)]

    def give_up(self) -> None:
        """Launches nothing more."""
        self._launched = len(self._order)

    def receive(self, update: Update) -> Piece:
        received, drawn, options, ended = self.running[update.trace], update.drawn, self.job.options, None
        if update.text:
            received.texts.append(update.text)
        if drawn and self.request.sampling.measure:
            received.draws.append(drawn)
        if update.finish_reason:
            del self.running[update.trace]
            ended = self._ended[received.index] = self._trace(received, update.trace.tokens, update.finish_reason)
            self._longest = max(self._longest, len(ended.token_ids))
            if self._election and update.finish_reason != "cancelled":
                self._election.record(received.index, ended.answer)
        return Piece(
            id=self.job.id,
            index=received.index,
            text=update.text,
            token_id=drawn.token if drawn else None,
            trace=ended,
            logprob=drawn.logprob if drawn and options.logprobs else None,
            top_logprobs=list(drawn.top[: options.top_logprobs]) if drawn and options.top_logprobs else None,
        )

    def result(self, engine_settings: dict[str, Any]) -> Result:
        job = self.job
        traces = [self._ended.get(i) or self._trace(_Received(i), [], "cancelled") for i in range(len(self._slots))]
        reported = {name: getattr(job.options, name) for name in _REPORTED}
        return Result(
            id=job.id,
            prompt=job.prompt,
            prompt_token_ids=job.tokens,
            settings=Settings(
                engine_settings, **reported, max_tokens=self.request.max_tokens, stop=[*job.options.stop]
            ),
            traces=traces,
            vote=self._election.vote() if self._election else None,
            usage=Usage(self.request.prefill_tokens, sum(len(trace.token_ids) for trace in traces)),
        )

    def _matters(self, index: int) -> bool:
        return self._election is None or self._election.matters(index)

    def _trace(self, received: _Received, tokens: list[int], reason: FinishReason) -> Trace:
        (variant, sample), options = self._slots[received.index], self.job.options
        text, answer = "".join(received.texts), None
        if reason in ("stop", "length"):
            thinking, cut = self.job.opens_thinking, reason == "length"
            answer = extract_answer(options.prefix + text, options.task, thinking=thinking, truncated=cut)
        draws, top = received.draws, options.top_logprobs
        return Trace(
            tau=variant.mean,
            temperature=variant.temperature,
            sample=sample,
            text=text,
            token_ids=tokens,
            answer=answer,
            finish_reason=reason,
            tau_map=variant.given_map,
            logprobs=[drawn.logprob for drawn in draws] if options.logprobs else None,
            top_logprobs=[list(drawn.top[:top]) for drawn in draws] if top else None,
            decoding_entropy=[drawn.decoding_entropy for drawn in draws] if options.decoding_entropy else None,
            attention_entropy=[drawn.attention_entropy for drawn in draws] if options.entropy else None,
        )
