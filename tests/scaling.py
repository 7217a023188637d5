"""`python -m tests.scaling`: the CPU time and peak memory of reading files, at the usual size and at ten times."""

import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

USUAL = {"problems": 30, "traces": 110, "characters": 4000}
DRY_RUN = "eval {} -m qwen3-0.6b --random-weights -n 1 --dry-run"
CASES = [
    *(("vote {}", suffix, "problems") for suffix in ("jsonl", "json", "csv", "parquet")),
    ("vote {}", "jsonl", "characters"),
    ("vote {} --early-stop exact", "jsonl", "traces"),
    ("grade {}", "jsonl", "problems"),
    ("grade {}", "csv", "characters"),
    (DRY_RUN, "csv", "problems"),
]


def write(file, prompts, problems, traces, characters):
    import pandas

    generator, rows = random.Random(0), []
    for problem in range(problems * traces if prompts else problems):
        for trace in range(1 if prompts else traces):
            words = 'So 3, "x" and 4 make 7.\n' * ((200 if prompts else characters) // 24)
            text = f"{words}</think>\\boxed{{{generator.randrange(traces // 10)}}}"
            rows.append({"id": problem, "tau": 0.9 + trace % 11 / 50, "prompt" if prompts else "text": text, "gold": 1})
    table = pandas.DataFrame(rows)
    if file.suffix in (".json", ".jsonl"):
        table.to_json(file, orient="records", lines=file.suffix == ".jsonl")
    else:
        getattr(table, f"to_{file.suffix[1:]}")(file, index=False)


def measure(command, file, sizes):
    # In a process of its own, since a child's peak memory starts from its parent's.
    writer = multiprocessing.Process(target=write, args=(file, command == DRY_RUN), kwargs=sizes)
    writer.start()
    writer.join()
    arguments = [sys.executable, "-m", "thermo_engine", *(word.format(file) for word in command.split())]
    _, status, usage = os.wait4(subprocess.Popen(arguments, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for command, suffix, grown in CASES:
            sizes = USUAL, USUAL | {grown: 10 * USUAL[grown]}
            figures = [measure(command, Path(folder, f"rows.{suffix}"), each) for each in sizes]
            print(command.format(f"rows.{suffix}"), f"10 × the {grown}", *figures, sep=" | ", flush=True)
