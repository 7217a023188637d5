"""The `grade` command: marks recorded texts against their gold answers or their tests."""

from collections.abc import Iterator
from contextlib import closing
from typing import Annotated

import typer
from rich.text import Text

from thermo_engine.cli.flags import AllowCodeFlag, JsonFlag
from thermo_engine.cli.terminal import print_json, print_table, stderr, stdout, warn
from thermo_engine.errors import InputError
from thermo_engine.evaluation.folder import RunFolder
from thermo_engine.evaluation.grades import GradedRun, grade_run
from thermo_engine.evaluation.problems import CodeTest, GradedTask
from thermo_engine.evaluation.programs import extract_code, passes_all
from thermo_engine.evaluation.sandbox import Sandbox
from thermo_engine.tables import Row, read_rows, recorded_answer
from thermo_engine.voting import Equivalence, Task, is_correct

# A row's id, its answer, its gold answer or the function's name, and the verdict.
_Graded = tuple[str, str | None, str, bool]


def grade(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE|RUN",
            help="Rows with text and gold (for code: text, prompt, test, entry_point), - for stdin, or a run folder.",
        ),
    ],
    task: Annotated[
        GradedTask | None, typer.Option(help="How answers are read and compared.", show_default="math, or the run's")
    ] = None,
    allow_code_execution: AllowCodeFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Extract each text's final answer and mark it against the gold answer. A run is graded afresh."""
    if (folder := RunFolder(file)).path.is_dir():
        _regrade(folder, task, allow_code_execution, as_json)
        return
    table: list[list[str | Text]] = []
    answers, n_correct = [], 0
    graded = _run_programs(file, allow_code_execution) if task == "code" else _mark_answers(file, task or "math")
    for number, (id_, answer, gold, correct) in enumerate(graded):
        n_correct += correct
        answers.append(answer is not None)
        if as_json:
            print_json({**({"id": id_} if id_ else {}), "answer": answer, "correct": correct})
        else:
            shown = [] if task == "code" else [answer or "(none)"]
            table.append([id_ or str(number), *shown, gold, Text("yes", "green") if correct else Text("no", "red")])
    if not as_json:
        print_table(stdout, ["id", *(["function"] if task == "code" else ["answer", "gold"]), "correct"], table)
        stdout.print(f"{_share(n_correct, len(answers))}; {answers.count(False):,} with no answer.")


def grade_folder(folder: RunFolder, allow_code_execution: bool, *, afresh: bool = False) -> GradedRun:
    sandbox = _sandbox(allow_code_execution) if folder.manifest().task == "code" else None
    with stderr.status("Grading") as status:

        def show(count: int) -> None:
            if count % 64 == 0:
                status.update(f"Grading: {count:,} traces")

        return grade_run(folder, sandbox, afresh=afresh, on_mark=show)


def _regrade(folder: RunFolder, task: GradedTask | None, allow_code_execution: bool, as_json: bool) -> None:
    if task not in (None, folder.manifest().task):
        raise InputError(f"{folder.path} is graded as {folder.manifest().task}; leave out --task")
    marks = grade_folder(folder, allow_code_execution, afresh=True).marks
    if as_json:
        for mark in marks:
            print_json({"id": mark.id, **mark.slot._asdict(), "answer": mark.answer, "correct": mark.correct})
    else:
        stdout.print(f"{_share(sum(mark.correct for mark in marks), len(marks))}.")


def _share(correct: int, total: int) -> str:
    return f"{correct:,} of {total:,} correct ({correct / max(total, 1):.1%})"


def _mark_answers(file: str, task: Task) -> Iterator[_Graded]:
    # Read to the end first, so that a bad row is reported before any result.
    rows = [_read(row, task) for row in read_rows(file, ["text", "gold", "id", "finish_reason"])]
    with Equivalence(task) as equivalence:
        for id_, answer, gold in rows:
            yield id_, answer, gold.rpartition("####")[2], is_correct(answer, gold, equivalence)


def _read(row: Row, task: Task) -> tuple[str, str | None, str]:
    if not row.has("text"):
        raise row.missing("text")
    if (gold := row.answer("gold")) is None:
        raise row.missing("gold")
    return (row.text("id") or "").strip(), recorded_answer(row, task), gold


def _run_programs(file: str, allowed: bool) -> Iterator[_Graded]:
    ids, attempts = [], []
    for row in read_rows(file, ["text", "prompt", "test", "entry_point", "id", "task_id"]):
        if not row.has("text"):
            raise row.missing("text")
        test = CodeTest.from_row(row)
        ids.append((row.text("id", "task_id") or "").strip())
        attempts.append((extract_code(row.text("text") or "", test.entry_point), test))
    with closing(passes_all(_sandbox(allowed), attempts)) as verdicts:
        for id_, (code, test), passed in zip(ids, attempts, verdicts, strict=True):
            yield id_, code, test.entry_point, passed


def _sandbox(allowed: bool) -> Sandbox:
    if not allowed:
        raise InputError("grading code means running it; add --allow-code-execution")
    sandbox = Sandbox()
    if sandbox.isolation == "bubblewrap":
        stderr.print(Text("Isolation: bubblewrap, with no network and none of your files", "dim"))
    else:
        warn(
            "isolation is only a process with limits, as bubblewrap is missing or may not run here; "
            "generated code can reach your files and the network"
        )
    return sandbox
