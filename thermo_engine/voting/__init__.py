"""From traces' texts to one answer: extraction, equivalence, votes, early stop and grading. Never imports torch."""

from thermo_engine.voting.election import EarlyStop, Election
from thermo_engine.voting.equivalence import Equivalence
from thermo_engine.voting.extraction import Task, extract_answer
from thermo_engine.voting.grading import is_correct, pass_at_k, verdict
from thermo_engine.voting.rule import Pool, Vote, VoteRule, checked_weight, confidence_weight

__all__ = [
    "EarlyStop",
    "Election",
    "Equivalence",
    "Pool",
    "Task",
    "Vote",
    "VoteRule",
    "checked_weight",
    "confidence_weight",
    "extract_answer",
    "is_correct",
    "pass_at_k",
    "verdict",
]
