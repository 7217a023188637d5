"""The order of a run: trials, then rounds in which each contestant takes its turn."""

import random
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from weakref import WeakSet

from bench.peers.arena import Arena
from bench.peers.contestants import ENGINE, CannotRunError, Contestant, Process, Setting
from bench.peers.results import Entry, Results
from bench.peers.workers.protocol import Order, Outcome
from bench.peers.workloads import START, START_TARGET, Workload

FAR_SLOWER = 1.5  # A peer that takes this many times the fastest peer's time is measured once.
PATIENCE = 2.5  # One that cannot watch its own pace is ended after this many times the limit.
_WARM_UP = 33, 2  # Tokens of the prompt, and new tokens.
_LONG_PROMPT = 1024
_ORDINARY_TOKENS = range(100, 10_000)


@dataclass
class Measurer:
    arena: Arena
    results: Results
    contestants: Sequence[Contestant]
    repeats: int
    limit: float

    def __post_init__(self) -> None:
        self._warm: WeakSet[Process] = WeakSet()
        self._patience = PATIENCE * self.limit

    def workload(self, workload: Workload) -> None:
        entries = {each.name: self.results.entry(workload.name, each.name) for each in self.contestants}
        for contestant in self.contestants:
            with self._recording(workload.name, contestant) as entry:
                if entry.setting is None:
                    entry.setting = self._fastest_setting(contestant, workload, entry)
        for turn in range(self.repeats):
            prompt = _new_prompt(workload.prompt_tokens)
            order = Order(prompt, workload.traces, workload.new_tokens, workload.same_job)
            # Who goes first changes, so that a drift in the machine's speed favours nobody.
            for contestant in self.contestants[:: -1 if turn % 2 else 1]:
                if self._is_due(contestant.name, entries, turn):
                    with self._recording(workload.name, contestant) as entry:
                        self._measure(contestant, workload, order, entry)

    def start(self) -> None:
        for turn in range(self.repeats):
            for contestant in self.contestants:
                if contestant.name in (ENGINE, START_TARGET[0]):
                    with self._recording(START, contestant) as entry:
                        if len(entry.seconds) <= turn:
                            if not turn:
                                self.arena.first_token_seconds(contestant)  # It brings the files into memory.
                            entry.seconds.append(self.arena.first_token_seconds(contestant))

    def _is_due(self, name: str, entries: dict[str, Entry], turn: int) -> bool:
        entry = entries[name]
        if entry.error or len(entry.seconds) > turn or (entry.at_least or 0) >= self.limit:
            return False
        if name == ENGINE or not entry.seconds:
            return True
        fastest = min(other.seconds[0] for peer, other in entries.items() if peer != ENGINE and other.seconds)
        return entry.seconds[0] < FAR_SLOWER * fastest

    def _measure(self, contestant: Contestant, workload: Workload, order: Order, entry: Entry) -> None:
        assert entry.setting is not None
        process = self._warmed(contestant, workload, entry.setting)
        entry.load_seconds = process.load_seconds
        began = time.perf_counter()
        try:  # What has once finished is not stopped.
            outcome = _checked(process, order if entry.seconds else replace(order, limit=self.limit), self._patience)
        except TimeoutError:
            if entry.seconds:
                raise
            entry.stopped_after = time.perf_counter() - began
            entry.at_least = 0.9 * self._patience  # Some of that may have been off its clock.
            return
        entry.notes, entry.load_seconds = outcome.notes, process.load_seconds + outcome.load_seconds
        entry.stopped_after, entry.at_least = outcome.projected and outcome.seconds, outcome.projected
        if not outcome.projected:
            entry.seconds.append(outcome.seconds)

    def _fastest_setting(self, contestant: Contestant, workload: Workload, entry: Entry) -> Setting:
        for name, entries in self.results.entries.items() if contestant.slow_to_load else ():
            chosen, other = entries.get(contestant.name, Entry()).setting, self.results.workloads.get(name)
            if chosen and other and (other.model, other.batch) == (workload.model, workload.batch):
                return chosen
        best: Setting = {}
        for stage in contestant.stages:
            settings = {describe(best | option): best | option for option in stage}
            best = best | stage[0] if len(stage) == 1 else settings[self._winner(contestant, workload, entry, settings)]
        return best

    def _winner(self, contestant: Contestant, workload: Workload, entry: Entry, settings: dict[str, Setting]) -> str:
        # In a unified cache each row reads every trace's keys. That can pay only behind a long prompt, and a short
        # trial flatters it, so it must win again at full length.
        unified = {name for name, setting in settings.items() if setting.get("kv") == "unified"}
        names = [name for name in settings if name not in unified or workload.prompt_tokens >= _LONG_PROMPT]
        patience = self._patience
        for name in names:
            if not isinstance(entry.trials.get(name), float):
                entry.trials[name], seconds = self._trial(contestant, workload, settings[name], patience)
                if seconds and not contestant.times_itself:
                    patience = min(patience, 2 * seconds + 3)
                self.results.save()
        while speeds := {name: speed for name in names if isinstance(speed := entry.trials[name], float)}:
            if (best := max(speeds, key=speeds.__getitem__)) not in unified:
                return best
            unified.remove(best)
            whole = replace(workload, trial_tokens=workload.new_tokens)
            entry.trials[best], _ = self._trial(contestant, whole, settings[best], self._patience)
        raise CannotRunError(entry.trials[names[0]])

    def _trial(
        self, contestant: Contestant, workload: Workload, setting: Setting, patience: float
    ) -> tuple[float | str, float | None]:
        """The speed that one short batch suggests for the full length, and the seconds that it took."""
        order = Order(_new_prompt(workload.prompt_tokens), workload.batch, workload.trial_tokens)
        try:
            outcome = _checked(self._warmed(contestant, workload, setting), order, patience)
        except (CannotRunError, TimeoutError) as error:
            return str(error) or f"it had not ended after {patience:.0f} s", None
        decoding = (outcome.seconds - outcome.prefill_seconds) * workload.new_tokens / order.new_tokens
        return workload.batch * workload.new_tokens / (outcome.prefill_seconds + decoding), outcome.seconds

    def _warmed(self, contestant: Contestant, workload: Workload, setting: Setting) -> Process:
        process = self.arena.process(contestant, workload.model, setting)
        self.results.versions[contestant.name] = process.versions
        if process not in self._warm and not contestant.times_itself:
            _checked(process, Order(_new_prompt(_WARM_UP[0]), workload.traces, _WARM_UP[1]), self._patience)
            self._warm.add(process)
        return process

    @contextmanager
    def _recording(self, workload: str, contestant: Contestant) -> Iterator[Entry]:
        """A failure is kept for the report, and tried again by the next run."""
        entry = self.results.entry(workload, contestant.name)
        entry.error = None
        try:
            yield entry
        except (CannotRunError, TimeoutError) as error:
            entry.error = str(error) or f"it had not ended after {self._patience:.0f} s"
        self.results.save()
        times = ", ".join(f"{seconds:.1f} s" for seconds in entry.seconds)
        state = entry.error or times or ("stopped" if entry.stopped_after else describe(entry.setting or {}))
        print(f"{workload}, {contestant.name}: {state or 'defaults'}", file=sys.stderr, flush=True)


def describe(setting: Setting) -> str:
    return ", ".join(value if name == "dtype" else f"{name} {value}" for name, value in setting.items())


def _checked(process: Process, order: Order, seconds: float) -> Outcome:
    outcome = process.run(order, seconds)
    if not outcome.projected and outcome.lengths != [order.new_tokens] * order.traces:
        raise CannotRunError(
            f"it made {sum(outcome.lengths):,} tokens in {len(outcome.lengths)} traces, "
            f"not {order.new_tokens:,} in each of {order.traces}"
        )
    return outcome


def _new_prompt(tokens: int) -> list[int]:
    """Never seen before, so that no prefix cache is warm."""
    return random.choices(_ORDINARY_TOKENS, k=tokens)
