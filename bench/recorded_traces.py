"""Reads recorded traces, as token ids."""

import gzip
import json
from pathlib import Path

Problems = list[list[list[int]]]  # Each problem's traces.


def read_problems(path: Path) -> Problems:
    """Each line is JSON with a problem's `id` and one trace's `token_ids`."""
    by_problem: dict[str, list[list[int]]] = {}
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            rows = [json.loads(line) for line in file if line.strip()]
    except (OSError, EOFError, ValueError) as error:
        raise SystemExit(f"{path} cannot be read as JSON Lines: {error}") from None
    for number, row in enumerate(rows or [None], 1):
        tokens = row.get("token_ids") if isinstance(row, dict) and "id" in row else None
        if not tokens or not isinstance(tokens, list) or not all(type(n) is int and 0 <= n < 2**31 for n in tokens):
            raise SystemExit(f"{path}: row {number} needs an `id`, and a list of token ids in `token_ids`")
        by_problem.setdefault(str(row["id"]), []).append(tokens)
    return list(by_problem.values())


def read_siblings(path: Path, problems: int, traces: int, min_length: int = 1) -> Problems:
    """The first `traces` of the first problems that have so many of at least `min_length` tokens."""
    long_enough = ([trace for trace in each if len(trace) >= min_length] for each in read_problems(path))
    found = [siblings[:traces] for siblings in long_enough if len(siblings) >= traces]
    if len(found) < problems:
        length = f" of {min_length:,} tokens or more" if min_length > 1 else ""
        raise SystemExit(
            f"{path}: the workload needs {problems} problems with {traces} traces each{length}, "
            f"and the file has {len(found)}"
        )
    return found[:problems]
