"""`analyze`: runs one analysis and stores it."""

import os
from dataclasses import replace
from typing import Any

from thermo_engine.analysis.cts import analyze_cts
from thermo_engine.analysis.entropy import analyze_entropy
from thermo_engine.analysis.fork import analyze_fork
from thermo_engine.analysis.inquiry import Inquiry, Kind
from thermo_engine.analysis.quality import analyze_quality
from thermo_engine.analysis.study import Study, Watcher
from thermo_engine.evaluation.analyses import Analysis, check_room
from thermo_engine.evaluation.report.analysis_charts import draw_analysis

_ANALYSES = {"entropy": analyze_entropy, "quality": analyze_quality, "cts": analyze_cts, "fork": analyze_fork}


def analyze(kind: Kind, source: str | os.PathLike[str] | None = None, **options: Any) -> Analysis:
    """Analyses a run, a benchmark, a file or `prompt`, and writes the data and figure to `out`. It prints nothing.

    The options mirror the flags of `thermo-engine analyze`.
    """
    return run_analysis(Inquiry(kind=kind, source=source, **options), lambda *_: None)


def run_analysis(inquiry: Inquiry, watch: Watcher) -> Analysis:
    with Study(inquiry, watch) as study:
        if not inquiry.overwrite:
            check_room(study.out, inquiry.kind)
        analysis = _ANALYSES[inquiry.kind](study)
        return replace(analysis, figure=draw_analysis(analysis, "png")).save(study.out, overwrite=inquiry.overwrite)
