"""A problem's traces with their texts, for a person to read."""

import base64
import gzip
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

from thermo_engine.evaluation.grades import GradedRun, Mark
from thermo_engine.evaluation.problems import Problem
from thermo_engine.evaluation.report.tables import Record

_SHORTEST_EXCERPT = 2000  # Characters.


def trace_record(run: GradedRun, mark: Mark) -> Record:
    variant = run.manifest.methods[mark.method][mark.variant]
    names = ("id", "method", "variant", "sample", "answer", "correct", "finish_reason", "n_tokens")
    return {name: getattr(mark, name) for name in names} | {key: variant[key] for key in ("tau", "temperature")}


def method_label(run: GradedRun, mark: Mark) -> str:
    """Maps may have the same mean, so each is named by its place."""
    is_map = "tau_map" in run.manifest.methods[mark.method][mark.variant]
    return f"{mark.method}, map {mark.variant}" if is_map else mark.method


def in_order(run: GradedRun, marks: Iterable[Mark]) -> list[Mark]:
    methods = list(run.manifest.methods)
    return sorted(marks, key=lambda mark: (methods.index(mark.method), mark.variant, mark.sample))


def text_of(run: GradedRun, mark: Mark) -> str:
    return str(next(run.folder.traces(mark.offset)).row["text"])


def question(problem: Problem) -> str:
    return problem.prompt if isinstance(problem.prompt, str) else json.dumps(problem.prompt, ensure_ascii=False)


def packed(run: GradedRun, problem: Problem, marks: Iterable[Mark], characters: int) -> str:
    """One problem for the page, which unpacks it only when it is opened. Texts beyond `characters` are left out."""
    marks = in_order(run, marks)
    texts: dict[Mark, str] = {}
    for mark in _most_telling_first(marks):
        if characters <= 0:
            break
        text, room = text_of(run, mark), max(characters, _SHORTEST_EXCERPT)
        if len(text) > room:
            text = f"{text[: room // 2]}\n\n[… {len(text) - room:,} characters left out …]\n\n{text[-room // 2 :]}"
        texts[mark] = text
        characters -= len(text)
    columns = ("method", "tau", "temperature", "sample", "answer", "correct", "finish_reason", "n_tokens")
    rows: list[list[Any]] = []
    for mark in marks:
        record = trace_record(run, mark) | {"method": method_label(run, mark)}
        rows.append([*(record[name] for name in columns), texts.get(mark)])
    content = json.dumps({"prompt": question(problem), "traces": rows}, separators=(",", ":"))
    return base64.b64encode(gzip.compress(content.encode(), 6, mtime=0)).decode()


def _most_telling_first(marks: list[Mark]) -> list[Mark]:
    """A right trace, then one for each answer from the commonest down, then a second of each, and so on."""
    sizes = Counter((mark.correct, mark.pool) for mark in marks)
    seen: Counter[tuple[bool, int | None]] = Counter()
    order = {}
    for mark in marks:
        kind = mark.correct, mark.pool
        order[mark] = seen[kind], not mark.correct, -sizes[kind]
        seen[kind] += 1
    return sorted(marks, key=order.__getitem__)
