"""Users' files in, checked values out. Every command reads through here; errors name the file, line and cause."""

from thermo_engine.tables.columns import ColumnFlags, Columns, refuse_column_flags
from thermo_engine.tables.decoding import read_text
from thermo_engine.tables.formats import read_rows
from thermo_engine.tables.json_rows import read_json
from thermo_engine.tables.prompts import PromptRow, implied_task, prompt_of, prompts_in, read_prompts
from thermo_engine.tables.row import Row, parse_number
from thermo_engine.tables.traces import TRACE_ROLES, TraceGroup, TraceRow, read_traces, settings_of, traces_in
from thermo_engine.tables.votes import RecordedProblem, RecordedTrace, read_problems

__all__ = [
    "TRACE_ROLES",
    "ColumnFlags",
    "Columns",
    "PromptRow",
    "RecordedProblem",
    "RecordedTrace",
    "Row",
    "TraceGroup",
    "TraceRow",
    "implied_task",
    "parse_number",
    "prompt_of",
    "prompts_in",
    "read_json",
    "read_problems",
    "read_prompts",
    "read_rows",
    "read_text",
    "read_traces",
    "refuse_column_flags",
    "settings_of",
    "traces_in",
]
