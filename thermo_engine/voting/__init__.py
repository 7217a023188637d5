"""From traces' answers to a winner: the rules, the tally and early stop. It never imports torch."""

from thermo_engine.voting.rules import Pool, Vote, VoteRule, checked_weight, confidence_weight
from thermo_engine.voting.tracker import EarlyStop, VoteTracker

__all__ = ["EarlyStop", "Pool", "Vote", "VoteRule", "VoteTracker", "checked_weight", "confidence_weight"]
