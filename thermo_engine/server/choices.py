"""Writes traces as OpenAI's choices. A whole choice is a stream's choice with everything in its one part."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from thermo_engine.api.job import Job
from thermo_engine.api.results import Piece, Result, Trace
from thermo_engine.checkpoint import Tokenizer
from thermo_engine.server.bodies import Body
from thermo_engine.server.thinking import ThinkingSplitter
from thermo_engine.voting import Vote, VoteRule
from thermo_engine.voting.count import enrol

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Scored(NamedTuple):
    token_id: int
    logprob: float | None  # None for a prompt's first token.
    top: list[tuple[int, float]]


@dataclass
class Part:
    """Some of one choice."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None
    vote: Vote | None = None

    @classmethod
    def of_pieces(cls, pieces: list[Piece]) -> "Part":
        part = cls(finish_reason=pieces[-1].trace.finish_reason if pieces[-1].trace else None)
        for piece in pieces:
            part.text += piece.text
            if piece.token_id is not None:
                part.token_ids.append(piece.token_id)
                part.scores.append(Scored(piece.token_id, piece.logprob, piece.top_logprobs or []))
        return part

    @classmethod
    def of_trace(cls, trace: Trace, vote: Vote | None) -> "Part":
        tops = trace.top_logprobs or [[] for _ in trace.token_ids]
        scores = list(map(Scored, trace.token_ids, trace.logprobs or [], tops))
        return cls(trace.text, trace.token_ids, scores, trace.finish_reason, vote)


def winner(result: Result, rule: VoteRule) -> int:
    """The first trace in launch order with the winning answer: under early stop, the one that is sure to have ended."""
    traces, answer = result.traces, result.vote and result.vote.answer
    voters = enrol([trace.tau for trace in traces], [trace.sample for trace in traces], rule)

    def standing(index: int) -> tuple[bool, bool, int]:
        trace = traces[index]
        lost = answer is not None and (trace.answer or "").strip() != answer
        return lost, answer is None and trace.finish_reason != "stop", voters[index].position

    return min(range(len(traces)), key=standing)


class Choice:
    """One choice, across its parts. `echo` is the prompt, if that is to come first."""

    def __init__(self, body: Body, tokenizer: Tokenizer, job: Job, index: int, tau: float, echo: Part) -> None:
        self._body, self._tokenizer, self._job, self._index, self._tau = body, tokenizer, job, index, tau
        self._echo: Part | None = echo  # None once the first part is out.
        self._splitter = ThinkingSplitter(job.starts_in_thinking)
        self._text, self._offset = tokenizer.stream(() if body.echo else job.tokens), 0

    def write(self, part: Part) -> Json:
        body, echo, self._echo = self._body, self._echo, None
        choice: Json = {"index": self._index, "finish_reason": part.finish_reason, "logprobs": None}
        scores = echo.scores + part.scores if echo else part.scores
        if body.chat:
            choice["delta" if body.stream else "message"] = self._message(part, first=echo is not None)
        else:
            choice["text"] = echo.text + part.text if echo else part.text
        if body.top is not None:
            choice["logprobs"] = self._chat_logprobs(scores) if body.chat else self._text_logprobs(scores)
        if body.return_token_ids:
            choice["token_ids"] = part.token_ids
            if echo:
                choice["prompt_token_ids"] = self._job.tokens
        if echo:
            choice["tau"] = self._tau
        if vote := part.vote:
            choice["vote"] = vote.to_dict() | {"tally": list(map(vars, vote.tally)), "unanswered": vote.unanswered}
        return choice

    def _message(self, part: Part, *, first: bool) -> Json:
        thinking, answer = self._splitter.push(part.text, last=part.finish_reason is not None)
        message: Json = {"role": "assistant"} if first else {}
        if not self._body.stream:
            message["refusal"] = None
        if answer or first:
            message["content"] = answer
        if thinking or not self._body.stream:  # vLLM has used both names, and clients read one or the other.
            message["reasoning"] = message["reasoning_content"] = thinking or None
        return message

    def _chat_logprobs(self, scores: list[Scored]) -> Json:
        def entry(token_id: int, logprob: float | None) -> Json:
            spelling = list(self._tokenizer.spell(token_id))
            return {"token": self._name(token_id), "logprob": _finite(logprob), "bytes": spelling}

        content = [entry(i, own) | {"top_logprobs": [entry(*t) for t in top]} for i, own, top in scores]
        return {"content": content, "refusal": None}

    def _text_logprobs(self, scores: list[Scored]) -> Json:
        offsets, tops = [], []
        for token_id, logprob, top in scores:
            offsets.append(self._offset)
            self._offset += len(self._text.push(token_id))
            named: Json = {}
            for other, value in [*top, (token_id, logprob)]:  # Of two ids with one spelling, the likelier stays.
                named.setdefault(self._name(other), _finite(value))
            tops.append(None if logprob is None else named)
        return {
            "tokens": [self._name(score.token_id) for score in scores],
            "token_logprobs": [_finite(score.logprob) for score in scores],
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _name(self, token_id: int) -> str:
        spelling = self._tokenizer.spell(token_id)
        try:
            return spelling.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
