"""A message names an option in the spelling of the shell that shows it."""

import ast
import pickle
import re
from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

import thermo_engine
from thermo_engine.api.options import OPTION_NAMES
from thermo_engine.cli import app
from thermo_engine.errors import WITHOUT_FLAG, InputError, InputWarning, as_flag, option, warn, written_in_file

ROOT = Path(thermo_engine.__file__).parent
# These write flags on purpose: the commands, and the notes in reports and analyses, which are stored text.
MAY_WRITE_FLAGS = ("cli/", "errors.py", "evaluation/report/", "analysis/")
FLAGS = {
    name
    for command in typer.main.get_command(app).commands.values()
    for parameter in command.params
    for name in (*parameter.opts, *parameter.secondary_opts)
    if name.startswith("-")
}


@pytest.mark.parametrize(
    ("named", "keyword", "flag"),
    [
        (option("top_p"), "top_p", "--top-p"),
        (option("n"), "n", "-n"),
        (option("vote", "none"), 'vote="none"', "--vote none"),
        (option("think", False), "think=False", "--no-think"),
        (option("raw", True), "raw=True", "--raw"),
        (option("thinking_budget", 0), "thinking_budget=0", "--thinking-budget 0"),
        (option("logit_bias"), "logit_bias", "logit_bias"),
    ],
)
def test_each_shell_has_its_spelling(named, keyword, flag):
    error = pickle.loads(pickle.dumps(InputError(f"leave out {named}").at("row 3")))
    assert str(error) == error.args[0] == f"row 3: leave out {keyword}"
    assert error.spelled(as_flag) == f"row 3: leave out {flag}"


@given(st.text())
def test_a_users_text_stays_as_it_is(text):
    error = InputError(f"{option('stop', text)} is not --top-p or top_k")
    assert error.spelled(as_flag) == f"--stop {text} is not --top-p or top_k"
    assert error.options == ["stop"]


def test_a_warning_is_a_user_warning_with_both_spellings():
    with pytest.warns(UserWarning, match="^give max_tokens$") as caught:
        warn(f"give {option('max_tokens')}")
    assert isinstance(caught[0].message, InputWarning)
    assert caught[0].message.spelled(as_flag) == "give --max-tokens"


def test_options_that_a_file_sets_keep_the_files_spelling():
    with written_in_file({"min_tokens": 9}):
        error = InputError(f"{option('min_tokens')} is above {option('max_tokens')}")
    assert error.spelled(as_flag) == "min_tokens is above --max-tokens"
    assert InputError(option("min_tokens")).spelled(as_flag) == "--min-tokens"


def test_no_option_is_shown_as_a_flag_that_does_not_exist():
    assert {name for name in OPTION_NAMES if f"--{name.replace('_', '-')}" not in FLAGS} - {"n"} == WITHOUT_FLAG


def texts_in(node):
    """Every string but the docstrings. An f-string is one text, with its fields left empty."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def test_only_the_command_line_writes_out_its_flags():
    found = []
    for file in ROOT.rglob("*.py"):
        if not file.relative_to(ROOT).as_posix().startswith(MAY_WRITE_FLAGS):
            for text in texts_in(ast.parse(file.read_bytes())):
                ours = re.sub(r"`(hf|generate) [^`]*`", "", text)  # A whole command is quoted as it is typed.
                if set(re.findall(r"(?<![\w}-])--?(?:[a-z][a-z-]*|\{\})", ours)) & (FLAGS | {"--{}"}):
                    found.append(f"{file.relative_to(ROOT)}: {text}")
    assert not found
