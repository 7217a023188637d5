"""An analysis's rows as text, for the terminal, the page and Markdown."""

from typing import Any

from thermo_engine.evaluation.analyses import Rows


def shown(rows: Rows) -> tuple[list[str], list[list[str]], list[str]]:
    """Headers, cells, and the headers of numbers. An interval stands beside its value."""
    names = [name for name in rows[0] if not name.endswith(("_low", "_high"))]
    headers = ["τ" if name == "tau" else name.replace("_", " ") for name in names]
    numeric = [h for h, name in zip(headers, names, strict=True) if not any(isinstance(row[name], str) for row in rows)]
    return headers, [[_cell(row, name) for name in names] for row in rows], numeric


def _cell(row: dict[str, Any], name: str) -> str:
    value, low, high = row[name], row.get(f"{name}_low"), row.get(f"{name}_high")
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    if name in ("tau", "temperature"):
        return f"{value:g}"
    digits = 0 if abs(value) >= 100 else 2 if low is not None or abs(value) >= 10 else 3
    return f"{value:.{digits}f}" + ("" if low is None else f" ({low:.{digits}f} to {high:.{digits}f})")
