"""The `grade` command: marks recorded texts against their gold answers."""

from typing import Annotated

import typer
from rich.text import Text

from thermo_engine.cli.flags import JsonFlag
from thermo_engine.cli.terminal import print_json, print_table, stdout
from thermo_engine.tables import Row, read_rows, recorded_answer
from thermo_engine.voting import Equivalence, Task, is_correct


def grade(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows with text and gold, or - for stdin.")],
    task: Annotated[Task, typer.Option(help="How answers are read and compared.")] = "math",
    as_json: JsonFlag = False,
) -> None:
    """Extract each text's final answer and mark it against the gold answer."""
    # Read to the end first, so that a bad row is reported before any result.
    rows = [_read(row, task) for row in read_rows(file, ["text", "gold", "id", "finish_reason"])]
    table, n_correct = [], 0
    with Equivalence(task) as equivalence:
        for number, (id_, answer, gold) in enumerate(rows):
            correct = is_correct(answer, gold, equivalence)
            n_correct += correct
            if as_json:
                print_json({**({"id": id_} if id_ else {}), "answer": answer, "correct": correct})
            else:
                verdict = Text("yes", "green") if correct else Text("no", "red")
                table.append((id_ or str(number), answer or "(none)", gold.rpartition("####")[2], verdict))
    if not as_json:
        print_table(stdout, ["id", "answer", "gold", "correct"], table)
        unanswered = sum(answer is None for _, answer, _ in rows)
        stdout.print(
            f"{n_correct:,} of {len(rows):,} correct ({n_correct / len(rows):.1%}); {unanswered:,} with no answer."
        )


def _read(row: Row, task: Task) -> tuple[str, str | None, str]:
    if not row.has("text"):
        raise row.missing("text")
    if (gold := row.answer("gold")) is None:
        raise row.missing("gold")
    return (row.text("id") or "").strip(), recorded_answer(row, task), gold
