"""Writes a scheduled batch out as the arrays that a back end takes."""

from array import array
from dataclasses import dataclass

import numpy as np

from thermo_engine.engine.request import LiveTrace
from thermo_engine.engine.scheduler import Batch
from thermo_engine.kernels.plan import Draws, Plan


@dataclass(frozen=True)
class Planned:
    """A plan, and where its results go."""

    plan: Plan
    sampling: list[LiveTrace]  # One for each draw.
    logits: list[tuple[slice, np.ndarray]]  # Rows of the step's logits, and the part of a request's that they fill.


def plan_step(batch: Batch) -> Planned:
    tokens, positions, outputs, seen = (array("i") for _ in range(4))
    tables = np.zeros((len(batch.chunks), max(len(sequence.pages) for sequence, _ in batch.chunks)), np.int32)
    sampling, logits, integers, reals = [], [], [], []
    for index, (sequence, end) in enumerate(batch.chunks):
        request, begin, settings = sequence.request, sequence.computed, sequence.request.sampling
        tokens += sequence.tokens[begin:end]
        positions.extend(range(begin, end))
        tables[index, : len(sequence.pages)] = sequence.pages
        if request.logits is not None:
            logits.append((slice(len(outputs), len(outputs) + end - begin), request.logits[begin:end]))
            outputs.extend(range(len(tokens) - (end - begin), len(tokens)))
        elif end == len(sequence.tokens):
            seen_begin = len(seen)
            if settings.repetition_penalty != 1:
                seen += sequence.tokens
            for trace in sequence.traces:
                forced = trace.forced[0] if trace.forced else -1
                integers.append((len(outputs), trace.stream, end, settings.top_k, forced, seen_begin, len(seen)))
                reals.append((trace.temperature, settings.top_p, settings.min_p, settings.repetition_penalty))
            sampling += sequence.traces
            outputs.append(len(tokens) - 1)

    sequences = np.repeat(np.arange(len(tables), dtype=np.int32), [end - s.computed for s, end in batch.chunks])
    starts = np.array([sequence.request.start for sequence, _ in batch.chunks])
    tau = np.array([sequence.traces[0].tau.values for sequence, _ in batch.chunks])[sequences]
    tau[np.asarray(positions) < starts[sequences]] = 1

    wanted = {trace.request for trace in sampling}
    draws = Draws(
        integers=np.array(integers, np.int64).reshape(-1, 7),
        reals=np.array(reals, np.float32).reshape(-1, 4),
        seen=np.asarray(seen),
        measure=any(request.sampling.logprobs or request.sampling.entropy for request in wanted),
    )
    plan = Plan(
        tokens=np.asarray(tokens),
        positions=np.asarray(positions),
        sequences=sequences,
        tables=tables,
        tau=np.ascontiguousarray(tau.swapaxes(0, 1)),
        copies=batch.copies,
        outputs=np.asarray(outputs),
        draws=draws,
        attention_entropy=any(request.sampling.entropy for request in wanted),
    )
    return Planned(plan, sampling, logits)
