"""The real scheduler and planner, with a model whose "keys" are hashes of all that they depend on."""

import numpy as np

from thermo_engine.engine.pages import PagePool
from thermo_engine.engine.planner import plan_step
from thermo_engine.engine.request import LiveTrace, Request
from thermo_engine.engine.scheduler import Scheduler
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
    def __init__(self, pages, page_size=4, step_tokens=16, most_traces=256, most_idle=None):
        self.pool = PagePool(pages, page_size, most_idle)
        self.scheduler = Scheduler(self.pool, step_tokens, most_traces)
        self.memory = np.zeros((pages, page_size), np.int64)
        self.traces, self.rows, self.peak = [], 0, 0

    def submit(self, prompt, taus, n, max_tokens, start=None, stop_ids=(END,)):
        request = Request(
            list(prompt), len(prompt) - 1 if start is None else start, max_tokens, stop_ids=frozenset(stop_ids)
        )
        maps = [TauMap.filled(tau, 1, 1) for tau in taus for _ in range(n)]
        traces = [LiveTrace(request, tau, 1.0, stream) for stream, tau in enumerate(maps, len(self.traces) + 1)]
        self.scheduler.add(traces)
        self.traces += traces
        return request

    @property
    def busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self):
        batch = self.scheduler.schedule()
        assert batch.chunks, "a step must make progress"
        planned = plan_step(batch)
        plan, pasts = planned.plan, []
        for source, target in plan.copies:
            self.memory[target] = self.memory[source]
        for row, (token, position, sequence) in enumerate(
            zip(plan.tokens, plan.positions, plan.sequences, strict=True)
        ):
            past = tuple(self.memory[plan.tables[sequence]].flatten()[:position].tolist())
            page, slot = plan.tables[sequence, position // self.pool.page_size], position % self.pool.page_size
            assert self.pool.holders(page) == 1, "a shared page must be copied before it is written"
            self.memory[page, slot] = key = hash((past, int(token), float(plan.tau[0, row, 0])))
            pasts.append((*past, key))
        for trace, (output, stream, *_) in zip(planned.sampling, plan.draws.integers.tolist(), strict=True):
            trace.append(next_token(pasts[plan.outputs[output]], stream))
        self.rows, self.peak = self.rows + len(plan.tokens), max(self.peak, self.pool.in_use)
        self.scheduler.advance(batch)

    def finish(self):
        while self.busy:
            self.step()
