"""Users' files in, checked values out. Every command reads through here; errors name the file, line and cause."""

from thermo_engine.tables.decoding import read_text
from thermo_engine.tables.formats import read_rows
from thermo_engine.tables.prompts import PromptRow, read_prompts
from thermo_engine.tables.row import Row
from thermo_engine.tables.traces import Problem, read_problems, recorded_answer

__all__ = ["Problem", "PromptRow", "Row", "read_problems", "read_prompts", "read_rows", "read_text", "recorded_answer"]
