"""The real scheduler and planner, with a model whose "keys" are hashes of all that they depend on."""

from types import SimpleNamespace

import numpy as np

from thermo_engine.engine.pages import PagePool
from thermo_engine.engine.request import Drawn, LiveTrace, Request
from thermo_engine.engine.scheduler import Scheduler
from thermo_engine.engine.stepper import Stepper
from thermo_engine.engine.tau import TauMap

END = 0


def next_token(past, stream):
    """Half the time all streams agree, so that traces stay together for a while."""
    return hash((past, stream if hash(past) % 2 else 0)) % 12


def alone(trace):
    """The tokens that a trace must get, with no pages and no batch."""
    request, tokens, past = trace.request, list(trace.request.prompt), ()
    for position, token in enumerate(tokens):  # It grows as it is read.
        past += (hash((past, token, float(trace.tau.values[0, 0]) if position >= request.start else 1.0)),)
        if position == len(tokens) - 1:
            tokens.append(next_token(past, trace.stream))
            if tokens[-1] in request.stop_ids or len(tokens) == len(request.prompt) + request.max_tokens:
                break
    return tokens[len(request.prompt) :]


class Simulation:
    def __init__(self, pages, page_size=4, step_tokens=16, most_traces=256, most_idle=None, overlap=False):
        self.pool = PagePool(pages, page_size, most_idle)
        self.scheduler = Scheduler(self.pool, step_tokens, most_traces)
        self.memory = np.zeros((pages, page_size), np.int64)
        self.stepper = Stepper(self.scheduler, self.launch, lambda *_: None, overlap)
        self.traces, self.rows, self.peak, self.launched_ahead = [], 0, 0, 0

    def submit(self, prompt, taus, n, max_tokens, start=None, stop_ids=(END,), caller=None):
        request = Request(
            list(prompt), len(prompt) - 1 if start is None else start, max_tokens, stop_ids=frozenset(stop_ids)
        )
        request.caller = caller
        maps = [TauMap.filled(tau, 1, 1) for tau in taus for _ in range(n)]
        traces = [LiveTrace(request, tau, 1.0, stream) for stream, tau in enumerate(maps, len(self.traces) + 1)]
        self.scheduler.add(traces)
        self.traces += traces
        return request

    @property
    def busy(self):
        return any(not trace.finish_reason for trace in self.traces)

    def launch(self, plan):
        pasts = []
        for source, target in plan.copies:
            self.memory[target] = self.memory[source]
        tokens = [token if token >= 0 else self.drawn[~token].token for token in plan.tokens.tolist()]
        for row, (token, position, sequence) in enumerate(zip(tokens, plan.positions, plan.sequences, strict=True)):
            past = tuple(self.memory[plan.tables[sequence]].flatten()[:position].tolist())
            page, slot = plan.tables[sequence, position // self.pool.page_size], position % self.pool.page_size
            assert self.pool.holders(page) == 1, "a shared page must be copied before it is written"
            self.memory[page, slot] = key = hash((past, token, float(plan.tau[0, row, 0])))
            pasts.append((*past, key))
        draws = plan.draws.integers.tolist()
        self.drawn = drawn = [Drawn(next_token(pasts[plan.outputs[row]], stream)) for row, stream, *_ in draws]
        self.rows, self.peak = self.rows + len(tokens), max(self.peak, self.pool.in_use)
        self.launched_ahead += min(plan.tokens) < 0
        return SimpleNamespace(drawn=lambda: drawn)

    def step(self):
        before = self.rows, sum(len(trace.tokens) for trace in self.traces)
        self.stepper.step()
        assert (self.rows, sum(len(trace.tokens) for trace in self.traces)) != before, "a step must make progress"

    def finish(self):
        while self.busy:
            self.step()
