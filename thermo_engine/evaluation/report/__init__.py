"""From run folders to the paper's tables and figures, with intervals. Never imports torch."""

from thermo_engine.evaluation.report.document import Report

__all__ = ["Report"]
