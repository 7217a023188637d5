"""Writes a scheduled batch out as the arrays that a back end takes."""

from array import array
from dataclasses import dataclass

import numpy as np

from thermo_engine.engine.request import LiveTrace
from thermo_engine.engine.scheduler import Batch
from thermo_engine.engine.sequence import UNKNOWN, Sequence
from thermo_engine.engine.tau import TauMap
from thermo_engine.kernels.plan import Draws, Floats, Indices, Plan


@dataclass(frozen=True)
class Planned:
    """A plan, and where its results go."""

    plan: Plan
    sampling: dict[LiveTrace, int]  # Each one's draw.
    readings: list[tuple[Sequence, int, slice]]  # For a request's reader: the first position, and the rows of logits.
    predictable: bool  # Whether the next step can be planned before this one's results are known.


def plan_step(batch: Batch, before: Planned | None = None) -> Planned:
    """`before` is the previous step, if its tokens are not yet known."""
    tokens, positions, outputs, seen = (array("i") for _ in range(4))
    tables = np.zeros((len(batch.chunks), max(len(sequence.pages) for sequence, _ in batch.chunks)), np.int32)
    sampling: dict[LiveTrace, int] = {}
    integers: list[tuple[int, ...]] = []
    readings, reals, predictable = [], [], True
    for index, (sequence, end) in enumerate(batch.chunks):
        request, begin, settings = sequence.request, sequence.computed, sequence.request.sampling
        tokens += sequence.tokens[begin:end]
        if before and tokens[-1] == UNKNOWN:
            tokens[-1] = ~before.sampling[sequence.traces[0]]
        positions.extend(range(begin, end))
        tables[index, : len(sequence.pages)] = sequence.pages
        if request.reader:
            readings.append((sequence, begin, slice(len(outputs), len(outputs) + end - begin)))
            outputs.extend(range(len(tokens) - (end - begin), len(tokens)))
        elif end == len(sequence.tokens):
            seen_begin = len(seen)
            if settings.repetition_penalty != 1:
                seen += sequence.tokens
            for trace in sequence.traces:
                forced = trace.forced[0] if trace.forced else -1
                sampling[trace] = len(integers)
                integers.append((len(outputs), trace.stream, end, settings.top_k, forced, seen_begin, len(seen)))
                reals.append((trace.temperature, settings.top_p, settings.min_p, settings.repetition_penalty))
                predictable &= not (trace.forced or trace.steered)
            outputs.append(len(tokens) - 1)
            predictable &= len(sequence.traces) == 1

    sequences = np.repeat(np.arange(len(tables), dtype=np.int32), [end - s.computed for s, end in batch.chunks])
    starts = np.array([sequence.request.start for sequence, _ in batch.chunks])
    tau = _tau_by_row([sequence.traces[0].tau for sequence, _ in batch.chunks], sequences)
    tau[:, np.asarray(positions) < starts[sequences]] = 1

    wanted = [request.sampling for request in {trace.request for trace in sampling}]
    draws = Draws(
        integers=np.array(integers, np.int64).reshape(-1, 7),
        reals=np.array(reals, np.float32).reshape(-1, 4),
        seen=np.asarray(seen),
        measure=any(settings.measure for settings in wanted),
    )
    plan = Plan(
        tokens=np.asarray(tokens),
        positions=np.asarray(positions),
        sequences=sequences,
        tables=tables,
        tau=tau,
        copies=batch.copies,
        outputs=np.asarray(outputs),
        draws=draws,
        attention_top=batch.attention_top if readings or any(settings.attention_top for settings in wanted) else 0,
        top_logprobs=max((settings.top_logprobs for settings in wanted), default=0),
    )
    return Planned(plan, sampling, readings, predictable and not readings and not seen)


def _tau_by_row(maps: list[TauMap], sequences: Indices) -> Floats:
    """[layers, rows, heads], from each sequence's map. A sweep has far fewer maps than traces."""
    distinct: dict[TauMap, int] = {}
    numbers = np.array([distinct.setdefault(each, len(distinct)) for each in maps])
    return np.array([each.values for each in distinct]).swapaxes(0, 1).take(numbers[sequences], axis=1)
