"""Users' files in, checked values out. Every command reads through here; errors name the file, line and cause."""

from thermo_engine.tables.decoding import read_text
from thermo_engine.tables.formats import read_rows
from thermo_engine.tables.json_rows import read_json
from thermo_engine.tables.prompts import PROMPT_COLUMNS, PromptRow, prompt_of, prompts_in, read_prompts
from thermo_engine.tables.row import Row, parse_number
from thermo_engine.tables.traces import RecordedProblem, nested_traces, read_problems, recorded_answer, settings_of

__all__ = [
    "PROMPT_COLUMNS",
    "PromptRow",
    "RecordedProblem",
    "Row",
    "nested_traces",
    "parse_number",
    "prompt_of",
    "prompts_in",
    "read_json",
    "read_problems",
    "read_prompts",
    "read_rows",
    "read_text",
    "recorded_answer",
    "settings_of",
]
