"""Benchmarks, run folders, graders and reports. Only `running` loads a model, so nothing else needs torch."""
