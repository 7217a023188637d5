"""A benchmark's JSON file, which is rewritten after each measurement so that a run can be taken up again."""

import json
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


def read_record(path: Path, conditions: dict[str, Any] | None = None) -> dict[str, Any]:
    """What the file holds, or nothing yet. Figures taken under other `conditions` are never added to."""
    if conditions and not path.exists():
        return {"format_version": FORMAT_VERSION, "conditions": conditions}
    if not path.exists():
        raise SystemExit(f"{path} does not exist; run the benchmark first")
    record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    if record.get("format_version") != FORMAT_VERSION:
        raise SystemExit(f"{path} is not of format version {FORMAT_VERSION}; give another --out")
    for name, value in (conditions or {}).items():
        if (before := record["conditions"].get(name)) != value:
            raise SystemExit(f"{path} was measured with {name} {before!r}, not {value!r}; give another --out")
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    partial.replace(path)
