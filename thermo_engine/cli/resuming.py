"""Decides which stored results `generate --resume` may keep: those that this very command would have written."""

import json
import os
from typing import Any

from thermo_engine.api.job import Job
from thermo_engine.cli.result_file import Record
from thermo_engine.errors import InputError
from thermo_engine.voting import Election, Equivalence, confidence_weight

_MEASURES = {
    "logprobs": "logprobs",
    "top_logprobs": "top_logprobs",
    "decoding_entropy": "decoding_entropy",
    "entropy": "attention_entropy",
}  # Each option, with the field that it adds to a trace.


class StoredResults:
    """Checks stored results against a command's jobs, and against the engine that will run the rest."""

    def __init__(self, jobs: list[Job], engine_settings: Record, cache_tokens: int) -> None:
        self._jobs = {job.id: job for job in jobs}
        self._engine_settings, self._cache_tokens = engine_settings, cache_tokens
        self._equivalences = {task: Equivalence(task) for task in {job.options.task for job in jobs}}

    def is_finished(self, record: Record, where: str) -> bool:
        """False for a result that an interrupt cut short. One that this command could not have made is refused."""
        if (job := self._jobs.get(record["id"])) is None:
            raise InputError(f"{where}: no prompt has the id {record['id']!r}; give the same prompts to resume")
        try:
            if not (differences := self._differences(record, job)):
                return self._ran_to_its_end(record["traces"], job)
        except (LookupError, TypeError, AttributeError):
            raise InputError(f"{where}: this result is damaged; delete that line, and it will be made again") from None
        raise InputError(
            f"{where} was made with other settings: {'; '.join(differences)}. "
            "Repeat its settings to resume it, or name another file"
        )

    def close(self) -> None:
        for equivalence in self._equivalences.values():
            equivalence.close()

    def _differences(self, record: Record, job: Job) -> list[str]:
        stored, traces, options = dict(record["settings"]), record["traces"], job.options
        wanted = {name: getattr(options, name) for name in stored if hasattr(options, name)} | self._engine_settings
        del wanted["device"]  # Another device with the same back end gives the same arithmetic.
        wanted["max_tokens"] = job.length_limit(self._cache_tokens)
        if all(map(os.path.isdir, folders := (stored["model"], wanted["model"]))) and os.path.samefile(*folders):
            del wanted["model"]
        for option, field in _MEASURES.items():
            stored[option], wanted[option] = field in traces[0], bool(getattr(options, option))
        if tops := [len(top) for trace in traces for top in trace.get("top_logprobs", ())[:1]]:
            stored["top_logprobs"], wanted["top_logprobs"] = tops[0], options.top_logprobs
        differences = [
            f"{name} is {_shown(stored[name])} there and {_shown(value)} here"
            for name, value in wanted.items()
            if name in stored and stored[name] != json.loads(json.dumps(value))
        ]
        variants = [(v.mean, v.given_map, v.temperature, sample) for v in job.variants for sample in v.samples]
        if [(t["tau"], t.get("tau_map"), t["temperature"], t["sample"]) for t in traces] != variants:
            differences.append("its traces have another --tau, --temperature or -n")
        if record["prompt_token_ids"] != job.tokens and not differences:
            differences.append(f"the prompt with the id {job.id!r} is another")
        return differences

    def _ran_to_its_end(self, traces: list[Record], job: Job) -> bool:
        """Early stop cancels traces too, but only once the others have decided the vote."""
        answers = {index: t["answer"] for index, t in enumerate(traces) if t["finish_reason"] != "cancelled"}
        options = job.options
        if len(answers) == len(traces) or options.rule is None:
            return len(answers) == len(traces)
        taus, samples = [trace["tau"] for trace in traces], [trace["sample"] for trace in traces]
        election = Election(taus, samples, options.rule, self._equivalences[options.task], options.early_stop)
        for index, answer in answers.items():
            weight = confidence_weight(traces[index]["logprobs"]) if options.rule.takes_weights else None
            election.record(index, answer, weight)
        return election.decided


def _shown(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:72]
