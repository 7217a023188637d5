"""From a trace's text to a verdict: finding its answer, comparing answers, and grading. It never imports torch."""

from thermo_engine.answers.equivalence import Equivalence
from thermo_engine.answers.extraction import Task, extract_answer
from thermo_engine.answers.grading import is_correct, pass_at_k, verdict

__all__ = ["Equivalence", "Task", "extract_answer", "is_correct", "pass_at_k", "verdict"]
