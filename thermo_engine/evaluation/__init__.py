"""Benchmarks, run folders, graders and reports. Only `evaluate` loads a model, so nothing else needs torch."""
