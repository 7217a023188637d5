"""Reads the recorded traces that a replay runs."""

import gzip
import json
from pathlib import Path

from bench.peers.workers.protocol import Replies
from bench.peers.workloads import Workload


def read_replies(path: Path, workload: Workload) -> Replies:
    """The first traces of the first problems that have enough. Each line is JSON with `id` and `token_ids`."""
    by_problem: dict[str, list[list[int]]] = {}
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
            rows = [json.loads(line) for line in file if line.strip()]
    except (OSError, EOFError, ValueError) as error:
        raise SystemExit(f"--traces {path} cannot be read as JSON Lines: {error}") from None
    for number, row in enumerate(rows, 1):
        tokens = row.get("token_ids") if isinstance(row, dict) and "id" in row else None
        if not tokens or not isinstance(tokens, list) or not all(type(token) is int and token >= 0 for token in tokens):
            raise SystemExit(f"--traces {path}: row {number} needs an `id`, and a list of token ids in `token_ids`")
        by_problem.setdefault(str(row["id"]), []).append(tokens)
    each = workload.traces // workload.prompts
    replies = [siblings[:each] for siblings in by_problem.values() if len(siblings) >= each]
    if len(replies) < workload.prompts:
        raise SystemExit(
            f"--traces {path}: {workload.name} needs {workload.prompts} problems with {each} traces each, "
            f"and the file has {len(replies)}"
        )
    return replies[: workload.prompts]
