"""The persistent batch: each running trace has a slot in a set of arrays that live from step to step. No tensors.

A slot's row of `tokens` has three parts:

    [0, length)        the prompt and the reply so far
    [length, known)    forced tokens, which the next draws will take
    [known, ...)       guesses: drafts, or a marker for a draw that the device has made and the host has not yet seen

A step computes the positions [computed, end) of each slot, and draws a token after each from `length - 1` on. Prefill,
decode, recomputation, forced tokens and drafts differ only in how far `end` lies. A wrong guess is taken back by
lowering `computed`. Building a step and accepting its tokens are a few array operations, whatever the number of slots.
Python runs for a single trace only on an event: it is added, forks, meets its budget or leaves.

Traces of one prompt that have the same tokens share a row. The oldest is the *leader*, and holds the pages. The others
are its *followers*: they draw from its logits with their own random numbers, and fork when their τ or token differs.
"""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy import count_nonzero  # Four times as quick as `any`.
from numpy.typing import NDArray

from thermo_engine.engine.pages import PagePool, PageTables
from thermo_engine.engine.sequence import Sequence
from thermo_engine.kernels.step import (
    DRAW_FORCED,
    DRAW_LEADER,
    DRAW_OUTPUT,
    DRAW_POSITION,
    DRAW_SLOT,
    FAILED,
    NO_GATE,
    NOT_FORCED,
    SAMPLED_ENTROPY,
    SAMPLED_TOKEN,
    SLOT_GATE,
    Floats,
    Indices,
    Rows,
    SamplingBatch,
    SlotArrays,
    ranges,
)

Mask = NDArray[np.bool_]

NEVER = np.iinfo(np.int32).max  # A position that no trace reaches.
_NO_STOP_TOKEN = FAILED  # Pads a slot's stop tokens. A failed draw ends a trace anyway, so matching it does no harm.
# What a slot's request wants of the sampler, beyond a token. `_Layout` sums these up for a step.
_WANTS = np.dtype(
    [("measure", bool), ("penalised", bool), ("attention_top", int), ("top_logprobs", int), ("reads_logits", bool)]
)


class Reading(NamedTuple):
    """Logits that go to a request's `logits_reader`: those of `outputs`, which begin at `position`."""

    reader: Callable[[int, Any, Any], None]
    position: int
    outputs: range


@dataclass
class ScheduledStep:
    """Everything that the runner needs for one step, and that the batch needs to accept its tokens."""

    end: Indices  # [slots]: how far each is computed afterwards.
    copies: list[tuple[int, int]]  # Pages to copy (from, to) before anything is written.
    rows: Rows
    outputs: Indices  # The rows whose logits are wanted.
    draws: SamplingBatch
    top_logprobs: int
    readings: list[Reading]
    slots: Indices  # [draws]
    positions: Indices  # [draws]: where each drawn token goes.
    epochs: Indices  # [draws]: of each slot when the step was built. See `Batch._epoch`.
    can_overlap: bool = True  # Whether the next step may be launched before this one's tokens are known.


@dataclass(frozen=True)
class _Layout:
    """What changes only on events: the order of the slots in a step, and what any of them wants measured."""

    running: Indices  # By request and variant, so that those with a common prefix are adjacent. A leader comes first.
    leaders: Indices
    followers: Indices
    group_sizes: Indices  # [slots]: a leader and its followers, or 0 for any other slot.
    computing: Mask  # [slots]: the leaders that may have rows.
    measure: bool
    penalised: bool
    attention_top: int
    top_logprobs: int
    readers: list[int]


class Batch:
    """The running traces. Each attribute that is an array has one entry for each slot."""

    def __init__(self, arrays: SlotArrays, pool: PagePool) -> None:
        self.size = size = len(arrays.tables)
        self.sequences: dict[int, Sequence] = {}  # By slot, oldest first.
        self.pages = PageTables(arrays, pool)
        self._arrays = arrays
        self._free = list(reversed(range(size)))
        self._ages = itertools.count()

        # Where each trace stands. `tokens` and `gains` have a column for each position.
        self.tokens = np.zeros((size, 0), np.int32)
        self.gains = np.zeros((size, 0), np.float32)
        self.prompt_length = np.zeros(size, np.int64)
        self.length = np.zeros(size, np.int64)  # Of the prompt and the reply so far.
        self.known = np.zeros(size, np.int64)  # That length, plus the forced tokens.
        self.computed = np.zeros(size, np.int64)  # Positions whose keys and values are cached, or on their way.
        self.max_length = np.zeros(size, np.int64)
        self.event_at = np.zeros(size, np.int64)  # The length at which it ends, or its budget must be checked.
        # A step records each slot's epoch. A fork, a preemption or a rollback raises it, which discards the draws that
        # a pending step makes for that slot.
        self._epoch = np.zeros(size, np.int64)

        # Whose it is, and with which traces it shares a row.
        self.age = np.zeros(size, np.int64)  # The order of admission. The lowest is the oldest.
        self.request_serial = np.zeros(size, np.int64)
        self.trace_index = np.zeros(size, np.int64)
        self.leader = np.arange(size)
        self.fork_at = np.full(size, NEVER)  # For a leader whose followers have other τ: where τ starts.

        # What its request asks for.
        self.streamed = np.zeros(size, bool)
        self.endless = np.zeros(size, bool)  # It has no stop token.
        self.gated = np.zeros(size, bool)  # Its τ depends on the decoding entropy.
        self._awaits_closing = np.zeros(size, bool)  # Its τ ends when its thinking closes.
        self._closing_tokens = np.zeros(0, bool)  # By token id. The same for every request that has them.
        self._stop_ids: list[Indices] = []  # Each slot's first stop token, its second, and so on.
        self._wants = np.zeros(size, _WANTS)

        # Speculation.
        self.speculates = np.zeros(size, bool)
        self.ngrams = np.full(size, None)
        self.drafted = np.zeros(size, np.int64)
        self._accepted = np.zeros(size, np.int64)

    # Each step

    def build_step(self, end: Indices, copies: list[tuple[int, int]]) -> ScheduledStep | None:
        """The step that computes each leader up to `end`, or None if that is nothing."""
        layout = self.layout
        row_slots, row_positions = layout.leaders, self.computed[layout.leaders]
        if count_nonzero((counts := end[row_slots] - row_positions) != 1):  # In most steps each has exactly one row.
            row_slots, row_positions = row_slots.repeat(counts), ranges(row_positions, counts)
        if not len(row_slots):
            return None
        positions = row_positions + 1
        outputs = (positions >= self.length[row_slots]).nonzero()[0]
        slots = leaders = row_slots[outputs]
        draw_outputs, positions = np.arange(len(outputs)), positions[outputs]
        readings = [self._reading(slot, leaders, positions) for slot in layout.readers if slot in leaders]
        if len(layout.followers):  # A leader with followers has at most one output, and all of them draw from it.
            slots = layout.running.repeat(np.bincount(leaders, minlength=self.size)[self.leader[layout.running]])
            draw_outputs = draw_outputs.repeat(layout.group_sizes[leaders])
            leaders, positions = leaders[draw_outputs], positions[draw_outputs]

        table = np.empty((len(slots), 5), np.int32)
        table[:, DRAW_OUTPUT], table[:, DRAW_SLOT], table[:, DRAW_LEADER] = draw_outputs, slots, leaders
        table[:, DRAW_POSITION], table[:, DRAW_FORCED] = positions, NOT_FORCED
        if len(forced := (positions < self.known[slots]).nonzero()[0]):
            table[forced, DRAW_FORCED] = self.tokens[slots[forced], positions[forced]]
        tokens, gains = self.tokens[row_slots, row_positions], self.gains[row_slots, row_positions]
        attention_top = layout.attention_top if len(outputs) else 0
        return ScheduledStep(
            end=end,
            copies=copies,
            rows=Rows(tokens, row_positions, row_slots, gains, attention_top),
            outputs=outputs,
            draws=SamplingBatch(table, layout.measure, layout.penalised),
            top_logprobs=layout.top_logprobs,
            readings=readings,
            slots=slots,
            positions=positions,
            epochs=self._epoch[slots],
        )

    def defer(self, step: ScheduledStep) -> None:
        """Lets the next step be built before this one's tokens are known: it will take them on the device."""
        unknown = ((self._epoch[step.slots] == step.epochs) & (step.positions >= self.known[step.slots])).nonzero()[0]
        self.tokens[step.slots[unknown], step.positions[unknown]] = ~unknown  # See `Rows.tokens`.

    def accept(self, step: ScheduledStep, results: Floats) -> tuple[Indices, list[Sequence]]:
        """Takes the sampler's results. Returns the draws that were kept, and the traces that have finished."""
        slots, positions, tokens = step.slots, step.positions, results[:, SAMPLED_TOKEN].astype(np.int64)
        stops = tokens == FAILED  # Nothing that a step computed after one of these tokens can be kept.
        for stop_ids in self._stop_ids:
            stops |= tokens == stop_ids[slots]
        if count_nonzero(self._awaits_closing):
            stops |= self._awaits_closing[slots] & self._closing_tokens[tokens]
        in_chain = slots[1:] == slots[:-1]
        valid = (
            self._verify(step, tokens, stops, in_chain)
            if count_nonzero(in_chain)
            else self._epoch[slots] == step.epochs
        )
        kept = valid.nonzero()[0]
        if len(kept) < len(slots):
            slots, positions, tokens, stops = slots[kept], positions[kept], tokens[kept], stops[kept]
        self.tokens[slots, positions] = tokens
        self.length[slots] = lengths = positions + 1  # Of a slot's several draws, the last one counts.
        np.maximum(self.known, self.length, out=self.known)
        if count_nonzero(self.gated):
            self.gains[slots, positions] *= results[kept, SAMPLED_ENTROPY] > self._arrays.reals[slots, SLOT_GATE]

        if len(followers := self.layout.followers):
            leaders, last = self.leader[followers], self.length[followers] - 1
            differs = self.tokens[followers, last] != self.tokens[leaders, last]
            self._fork(followers[differs | (self.length[leaders] != last + 1)], self._last_token)
        if not len(events := (stops | (lengths >= self.event_at[slots])).nonzero()[0]):
            return kept, []
        return kept[tokens != FAILED], [*filter(None, map(self._on_event, slots[events].tolist()))]

    def _verify(self, step: ScheduledStep, tokens: Indices, stops: Mask, in_chain: Mask) -> Mask:
        """Finds the draws to keep, where a slot has several. Each assumed that the guesses before it were right.

        So a chain is kept up to its first draw that differs from the guess or stops, and the rest is taken back.
        """
        slots, positions, has_next = step.slots, step.positions, np.concatenate((in_chain, [False]))
        first_of_chain = np.arange(len(slots)) - (positions - self.length[slots])
        breaks = stops | (tokens != self.tokens[slots, positions])
        breaks_before = breaks.cumsum() - breaks
        is_kept: Mask = (breaks_before == breaks_before.take(first_of_chain, mode="clip")) & (
            self._epoch[slots] == step.epochs
        )
        cut_short, on_draft = is_kept & breaks & has_next, has_next & (positions >= self.known[slots])
        self.computed[slots[cut_short]] = positions[cut_short]
        self._accepted += np.bincount(slots[is_kept & ~breaks & on_draft], minlength=self.size)
        # A draft's NaN can reach the rows before it, as 0 × NaN. So such a failed draw is made again, with no drafts.
        if count_nonzero(doubtful := cut_short & on_draft & (tokens == FAILED)):
            self.computed[slots[doubtful]] -= 1
            self.speculates[slots[doubtful]] = is_kept[doubtful] = False
        return is_kept

    @cached_property
    def layout(self) -> _Layout:
        slots = np.fromiter(self.sequences, np.int64, len(self.sequences))
        leaders = self.leader[slots]
        running = slots[np.lexsort((self.age[leaders], self.trace_index[leaders], self.request_serial[slots]))]
        leads, group_sizes = self.leader[running] == running, np.bincount(leaders, minlength=self.size)
        wants, tops = self._wants[slots], self._wants["attention_top"]
        # A step measures attention entropy over one K, which the oldest trace chooses. Those with another K wait.
        top = int(next(iter(tops[slots][tops[slots] > 0]), 0))
        return _Layout(
            running=running,
            leaders=running[leads],
            followers=running[~leads],
            group_sizes=group_sizes,
            computing=(group_sizes > 0) & ((tops == 0) | (tops == top)),
            measure=bool(count_nonzero(wants["measure"])),
            penalised=bool(count_nonzero(wants["penalised"])),
            attention_top=top,
            top_logprobs=int(wants["top_logprobs"].max(initial=0)),
            readers=slots[wants["reads_logits"]].tolist(),
        )

    def _reading(self, slot: int, output_slots: Indices, positions: Indices) -> Reading:
        own, reader = np.flatnonzero(output_slots == slot), self.sequences[slot].request.logits_reader
        assert reader
        return Reading(reader, int(positions[own[0]]) - 1, range(own[0], own[-1] + 1))

    # Events

    def add(self, sequence: Sequence, leader: int | None = None) -> int:
        """Gives the trace a slot, and no pages yet. A `leader` has the same tokens, and has computed none of them."""
        request, sampling, schedule = sequence.request, sequence.request.sampling, sequence.request.schedule
        slot = sequence.slot = self._free.pop()
        length, max_length = len(sequence.tokens), len(request.prompt) + request.max_tokens
        self.sequences[slot] = sequence
        self._widen(max_length, len(request.stop_ids))
        self.tokens[slot, :length], sequence.tokens = sequence.tokens, request.prompt
        gains = sequence.gains[:max_length]
        self.gains[slot, : len(gains)], self.gains[slot, len(gains) : max_length] = gains, gains[-1]
        self.prompt_length[slot], self.max_length[slot] = len(request.prompt), max_length
        self.length[slot] = self.known[slot] = length
        self.age[slot], self.request_serial[slot] = next(self._ages), request.serial
        self.trace_index[slot] = sequence.index
        self.streamed[slot], self.endless[slot] = request.streamed, not request.stop_ids
        self.gated[slot] = gated = schedule.gate is not None
        self.speculates[slot], self.ngrams[slot] = request.speculate and not gated, request.ngrams
        if sequence.tau_ends and schedule.closing_tokens is not None:
            self._awaits_closing[slot], self._closing_tokens = True, schedule.closing_tokens
        padded = itertools.chain(request.stop_ids, itertools.repeat(_NO_STOP_TOKEN))
        for stop_ids, stop_id in zip(self._stop_ids, padded, strict=False):
            stop_ids[slot] = stop_id
        measure, reads = sampling.measure or gated, request.logits_reader is not None
        self._wants[slot] = measure, sampling.penalised, sampling.attention_top, sampling.top_logprobs, reads
        self._write_settings(slot, sequence)
        self._follow(slot, slot if leader is None else leader)
        self._force(slot, sequence.forced)
        self._check_budget(slot)
        return slot

    def _write_settings(self, slot: int, sequence: Sequence) -> None:
        arrays, request, sampling = self._arrays, sequence.request, sequence.request.sampling
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        gate = NO_GATE if request.schedule.gate is None else request.schedule.gate
        arrays.taus[:, slot] = sequence.tau.values
        arrays.integers[slot] = sequence.rng_key, sampling.top_k, len(request.prompt)
        arrays.reals[slot] = sequence.temperature, sampling.top_p, sampling.min_p, *penalties, gate
        arrays.biases[slot] = 0
        if sampling.biases:
            arrays.biases[slot, : len(sampling.biases)] = sampling.biases
        arrays.settings_sent[slot] = False

    def remove(self, slots: list[int]) -> None:
        """Gives each trace its tokens back, and frees its slot and pages."""
        leaving = np.zeros(self.size, bool)
        leaving[slots] = True
        self._fork(np.flatnonzero(leaving[self.leader] & ~leaving), self._last_token)
        for slot in slots:
            sequence, length = self.sequences.pop(slot), self.length[slot]
            sequence.slot, sequence.tokens = None, self.tokens[slot, :length].copy()
            if self.gated[slot] or sequence.request.schedule.closing_tokens is not None:
                sequence.gains = self.gains[slot, : self.max_length[slot]].copy()
            sequence.forced = self.tokens[slot, length : self.known[slot]].tolist()
            sequence.request.drafted_tokens += int(self.drafted[slot])
            sequence.request.accepted_tokens += int(self._accepted[slot])
            self.pages.replace(slot, 0, [])
            self.leader[slot] = slot
        self.computed[slots] = self.drafted[slots] = self._accepted[slots] = 0
        self.fork_at[slots], self.speculates[slots], self.ngrams[slots] = NEVER, False, None
        self.gated[slots] = self._awaits_closing[slots] = False
        self._epoch[slots] += 1
        self._free += slots
        self._forget_layout()

    def fork_where_tau_starts(self) -> None:
        """A row cannot be shared past the first position at which its traces have different τ."""
        if not count_nonzero(reached := self.computed >= self.fork_at):
            return
        self.fork_at[reached] = NEVER
        due = self.layout.followers[reached[self.leader[self.layout.followers]]]
        differs = [self._tau_key(slot) != self._tau_key(self.leader[slot]) for slot in due.tolist()]
        self._fork(due[np.array(differs, bool)], self._tau_key)

    def _fork(self, followers: Indices, key: Callable[[int], Hashable]) -> None:
        """Detaches followers from their leaders.

        Those of one leader with the same key stay together, and share its pages.
        """
        if not len(followers):
            return
        new_leaders: dict[tuple[int, Hashable], int] = {}
        for slot in followers[self.age[followers].argsort()].tolist():
            old = int(self.leader[slot])
            new = new_leaders.setdefault((old, key(slot)), slot)
            if new == slot:
                self.computed[slot] = computed = int(min(self.computed[old], self.length[slot] - 1))
                self.pages.share(old, slot, computed)
            self._follow(slot, new)
        self._epoch[followers] += 1

    def _follow(self, slot: int, leader: int) -> None:
        self.leader[slot] = leader
        if self._tau_key(slot) != self._tau_key(leader):
            self.fork_at[leader] = min(self.sequences[slot].request.schedule.start, NEVER)
        self._forget_layout()

    def _on_event(self, slot: int) -> Sequence | None:
        """Returns the slot's trace if its last token has finished it."""
        sequence, (length, token) = self.sequences[slot], self._last_token(slot)
        if token == FAILED:
            sequence.finish_reason = "error"
            self.length[slot] -= 1
        elif token in sequence.request.stop_ids:
            sequence.finish_reason = "stop"
        elif length == self.max_length[slot]:
            sequence.finish_reason = "length"
        else:
            self._check_closing(slot)
            self._check_budget(slot)
        return sequence if sequence.finish_reason else None

    def _check_closing(self, slot: int) -> None:
        sequence, (length, token) = self.sequences[slot], self._last_token(slot)
        if sequence.tau_ends and self._closing_tokens[token]:
            if sequence.tau_ends(self.tokens[slot, self.prompt_length[slot] : length]):
                self.gains[slot, length - 1 :], self._awaits_closing[slot], sequence.tau_ends = 0, False, None
            self._take_back(slot)

    def _check_budget(self, slot: int) -> None:
        budget, begin, length = self.sequences[slot].budget, self.prompt_length[slot], self.length[slot]
        if budget and budget.due is not None and begin + budget.due <= length:
            self._force(slot, budget.check(self.tokens[slot, begin:length]))
        due = begin + budget.due if budget and budget.due is not None else NEVER
        self.event_at[slot] = min(due, self.max_length[slot])

    def _force(self, slot: int, tokens: list[int]) -> None:
        """Makes `tokens` the slot's next tokens, in place of any that were forced before."""
        begin = self.length[slot]
        if tokens := tokens[: self.max_length[slot] - begin]:
            self.tokens[slot, begin : begin + len(tokens)] = tokens
            self.known[slot] = max(self.known[slot], begin + len(tokens))
            self._take_back(slot)

    def _take_back(self, slot: int) -> None:
        """Whatever a pending step has computed from the slot's last token on will be computed again."""
        self.computed[slot] = min(self.computed[slot], self.length[slot] - 1)
        self.pages.writable[slot] = 0
        self._epoch[slot] += 1

    def _last_token(self, slot: int) -> tuple[int, int]:
        """Returns the slot's length and last token.

        The length matters because a follower's draw may have been discarded while its leader's was kept.
        """
        length = int(self.length[slot])
        return length, int(self.tokens[slot, length - 1])

    def _tau_key(self, slot: int) -> bytes:
        return self.sequences[slot].tau.key

    def _widen(self, tokens: int, stop_ids: int) -> None:
        """The tables grow to the largest request so far, since a whole context for each slot would waste memory."""
        if (width := self.tokens.shape[1]) < tokens:
            used, old = list(self.sequences), (self.tokens, self.gains)
            shape = self.size, max(tokens, 2 * width)
            self.tokens, self.gains = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
            self.tokens[used, :width], self.gains[used, :width] = (table[used] for table in old)
        self._stop_ids += [np.full(self.size, _NO_STOP_TOKEN) for _ in range(stop_ids - len(self._stop_ids))]

    def _forget_layout(self) -> None:
        vars(self).pop("layout", None)
