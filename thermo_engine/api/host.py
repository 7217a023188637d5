"""`Host`: an engine as the commands, the server and the workers use it. It is not part of the public API."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from thermo_engine.api.capacity import Capacity
from thermo_engine.api.engine import Engine
from thermo_engine.api.job import Job
from thermo_engine.api.results import Piece, Result
from thermo_engine.api.stream import Stream
from thermo_engine.checkpoint import Checkpoint
from thermo_engine.engine.loop import Load
from thermo_engine.engine.runner import Runner


class Host(Engine):
    @property
    def checkpoint(self) -> Checkpoint:
        return self._checkpoint

    @property
    def settings(self) -> dict[str, Any]:
        """The part of a result's settings that is the engine's own."""
        return self._settings

    @property
    def capacity(self) -> Capacity:
        return self._capacity

    @property
    def runner(self) -> Runner:
        return self._loop.runner

    def load(self) -> Load:
        return self._loop.load()

    def run(self, jobs: list[Job]) -> Stream:
        """Jobs are made before the weights load, and each may have its own options."""
        return self._run(jobs)

    def deliveries(self, stream: Stream, pace: Callable[[], float]) -> Iterator[Sequence[Piece | Result]]:
        """A stream's events in batches: after the first, one in `pace()` seconds, or when a trace ends."""
        stream._pace(pace())
        for events in stream._batches:
            stream._pace(pace())
            yield events

    def score(
        self, token_ids: Sequence[int], tau: Any = 1.0, start: int = 0, top: int = 0
    ) -> list[tuple[float, list[tuple[int, float]]]]:
        """For each token after the first, its log-probability, and the `top` likeliest in its place."""
        tokens = self._readable(token_ids)
        scores: list[Any] = [None] * (len(tokens) - 1)

        def keep(first: int, rows: torch.Tensor, _: None) -> None:
            following = tokens[first + 1 : first + 1 + len(rows)]
            logprobs = rows[: len(following)].log_softmax(-1)
            own, best = logprobs[list(range(len(following))), following], logprobs.topk(top)
            tops = map(list, map(zip, best.indices.tolist(), best.values.tolist()))
            scores[first : first + len(following)] = zip(own.tolist(), tops, strict=True)

        if scores:
            self._read(tokens[:-1], tau, start, keep)
        return scores
