"""The HTML of a trace coloured token by token, and of continuations side by side. Each page stands alone."""

from typing import Any

import numpy as np

from thermo_engine.evaluation.html import render


def coloured(traces: list[dict[str, Any]]) -> str:
    """Each entropy is shaded between its own 5th and 95th percentiles."""
    shown = [{"trace": trace, "shades": {}} for trace in traces]
    for name in ("decoding_entropy", "attention_entropy"):
        low, high = np.quantile(np.concatenate([trace[name] for trace in traces]), [0.05, 0.95])
        for each, trace in zip(shown, traces, strict=True):
            each["shades"][name] = (
                np.clip((np.array(trace[name]) - low) / max(high - low, 1e-9), 0, 1).round(2).tolist()
            )
    return render(__package__, title="Entropy, token by token", traces=shown, shared=None, branches=[])


def side_by_side(shared: str, branches: list[dict[str, Any]]) -> str:
    return render(__package__, title="One trace under several τ", traces=[], shared=shared, branches=branches)
