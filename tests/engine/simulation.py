"""The real core, scheduler and batch, with a model whose "keys" are hashes of all that they depend on."""

import numpy as np

from thermo_engine.engine.core import EngineCore, Inbox
from thermo_engine.engine.costs import CostModel
from thermo_engine.engine.pages import PagePool
from thermo_engine.engine.scheduler import Scheduler
from thermo_engine.engine.sequence import Request, Sequence, TauMap
from thermo_engine.kernels.step import NOT_FORCED, SlotArrays

END = 0
# Reading the weights takes as long as the arithmetic of 150 rows on a GPU, and of one on a slow CPU.
GPU, CPU = (CostModel(weights, cached_token=0.0, row=1.0, row_and_key=0.0) for weights in (150.0, 1.0))


def next_token(past, rng_key):
    """Half the time all traces agree, so that they stay together for a while."""
    return hash((past, rng_key if hash(past) % 2 else 0)) % 12


class Budget:
    """From the reply's token `due` on, it forces three tokens after the first that is even."""

    FORCED = (3, 5, 7)

    def __init__(self, due):
        self.first = self.due = due

    def check(self, reply):
        fires = not len(reply) or reply[-1] % 2 == 0
        self.due = None if fires else len(reply) + 1
        return list(self.FORCED) if fires else []


def alone(trace, forced=()):
    """The reply that a trace must get, with no pages and no batch."""
    request, prompt, past = trace.request, trace.request.prompt.tolist(), ()
    tokens, forced, budget = list(prompt), list(forced), trace.budget and Budget(trace.budget.first)
    for position, token in enumerate(tokens):  # It grows as it is read.
        past += (hash((past, token, float(trace.tau.values[0, 0]) if position >= request.tau_start else 1.0)),)
        if position == len(tokens) - 1:
            if budget and budget.due is not None and budget.due <= len(tokens) - len(prompt):
                first = budget.check(tokens[len(prompt) :])
                forced[: len(first)] = first
            tokens.append(forced.pop(0) if forced else next_token(past, trace.rng_key))
            if tokens[-1] in request.stop_ids or len(tokens) == len(prompt) + request.max_tokens:
                break
    return tokens[len(prompt) :]


class Simulation:
    """Its device has a copy of the slot arrays, and is sent only what the host marks as changed."""

    def __init__(self, pages, page_size=4, step_tokens=16, max_traces=256, max_idle=None, overlap=False, costs=CPU):
        self.pool = PagePool(pages, page_size, max_idle)
        self.slots, self.device = (SlotArrays(max_traces, pages, 1, 1) for _ in range(2))
        self.scheduler = Scheduler(self.slots, self.pool, costs, step_tokens)
        self.core = EngineCore(self.scheduler, self.launch, overlap)
        self.memory = np.zeros((pages, page_size), np.int64)
        self.traces, self.forced, self.inboxes = [], {}, {}
        self.rows = self.steps = self.peak = self.launched_ahead = 0

    def submit(self, prompt, taus, n, max_tokens, start=None, stop_ids=(END,), caller=None, forced=(), budget=None):
        request = Request(np.array(prompt, np.int32), len(prompt) - 1 if start is None else start, max_tokens)
        request.stop_ids, request.caller = frozenset(stop_ids), self.inboxes.setdefault(caller, Inbox())
        maps = [TauMap.filled(tau, 1, 1) for tau in taus for _ in range(n)]
        traces = [Sequence(request, tau, i, 1.0, len(self.traces) + i + 1) for i, tau in enumerate(maps)]
        for trace in traces:
            trace.budget = None if budget is None else Budget(budget)
            trace.forced = self.forced[trace] = list(forced) * (trace.index % 2)
        self.core.submit(traces)
        self.traces += traces
        return request

    @property
    def busy(self):
        return any(not trace.finish_reason for trace in self.traces)

    def is_right(self, trace):
        expected = alone(trace, self.forced[trace])
        return trace.reply.tolist() == expected[: len(trace.reply) if trace.finish_reason == "cancelled" else None]

    def launch(self, step):
        host, device, rows, size, pasts = self.slots, self.device, step.rows, self.pool.page_size, []
        for slot in self.scheduler.batch.sequences:
            if not host.settings_sent[slot]:
                device.taus[:, slot], device.integers[slot] = host.taus[:, slot], host.integers[slot]
            new = slot, slice(host.pages_sent[slot], host.page_counts[slot])
            device.tables[new] = host.tables[new]
            host.settings_sent[slot], host.pages_sent[slot] = True, host.page_counts[slot]
        for source, target in step.copies:
            self.memory[target] = self.memory[source]
        tokens = [token if token >= 0 else self.drawn[~token] for token in rows.tokens.tolist()]
        for token, position, slot, gain in zip(tokens, rows.positions, rows.slots, rows.gains, strict=True):
            past = tuple(self.memory[device.tables[slot, : position // size + 1]].flatten()[:position].tolist())
            page = device.tables[slot, position // size]
            assert self.pool.holders(page) == 1, "a shared page must be copied before it is written"
            key = hash((past, token, float(device.taus[0, slot, 0]) if gain else 1.0))
            self.memory[page, position % size] = key
            pasts.append((*past, key))
        self.drawn = [
            next_token(pasts[step.outputs[output]], int(device.integers[slot, 0])) if forced == NOT_FORCED else forced
            for output, slot, _, _, forced in step.draws.table.tolist()
        ]
        self.rows, self.steps, self.peak = self.rows + len(tokens), self.steps + 1, max(self.peak, self.pool.in_use)
        self.launched_ahead += min(rows.tokens) < 0
        results = np.array(self.drawn, np.float32).reshape(-1, 1)
        return lambda: results

    def step(self):
        self.core.run_once()
        for inbox in self.inboxes.values():
            while not inbox.empty():
                if isinstance(outputs := inbox.get(), BaseException):
                    raise outputs

    def finish(self):
        idle = 0
        while self.busy:
            before = self.rows
            self.step()
            idle = idle + 1 if self.rows == before else 0
            assert idle < 3, "the batch must make progress"
