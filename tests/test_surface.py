"""The public Python surface is the list in docs/python.md, and nothing more."""

import dataclasses
import inspect
import re
from pathlib import Path

import thermo_engine

PAGE = (Path(__file__).parents[1] / "docs/python.md").read_text(encoding="utf-8")
TABLE = PAGE.partition("## The public names")[2].partition("\n## ")[0]

SURFACE = {
    "Engine": "branch close detokenize entropies extend generate generate_many heads layers logits score "
    "stream stream_many tokenize update_weights",
    "AsyncEngine": "branch extend generate generate_many score stream",
    "Result": "id prompt prompt_token_ids settings to_dict traces usage vote",
    "Trace": "answer attention_entropy decoding_entropy finish_reason gated logprobs sample tau tau_map temperature "
    "text to_dict token_ids top_logprobs",
    "Vote": "answer confidence method reason route tally to_dict unanswered",
    "Stream": "cancel close",
    "Piece": "attention_entropy decoding_entropy id index logprob text token_id top_logprobs trace",
    "evaluate": "",
    "Report": "analyses export runs save_html tables to_dict",
    "analyze": "",
    "extract_answer": "",
    "grade": "",
    "vote": "",
    "Analysis": "data figure files kind page save settings summary tables to_dict",
    "ThermoError": "",
    "InputError": "",
}


def members(thing):
    if not inspect.isclass(thing):
        return set()
    names = {*vars(thing), *re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(thing))}
    names |= {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
    return {name for name in names if not name.startswith("_")}


def test_the_package_exports_these_names_and_members_only():
    assert dir(thermo_engine) == sorted(thermo_engine.__all__) == sorted(SURFACE)
    for name, expected in SURFACE.items():
        assert members(getattr(thermo_engine, name)) == set(expected.split()), name


def test_the_docs_list_each_of_them_and_no_other():
    rows = re.findall(r"^\| `(\w+)(.*)$", TABLE, re.M)
    assert {name for name, _ in rows} - {"engine"} == SURFACE.keys()
    for name, expected in SURFACE.items():
        text = " ".join(rest for first, rest in rows if first.lower() == name.lower())
        assert set(expected.split()) <= set(re.findall(r"[`.](\w+)[`(]", text)), name


def test_the_examples_use_nothing_else():
    for file in Path(__file__).parents[1].glob("examples/*.py"):
        assert "thermo_engine." not in file.read_text(encoding="utf-8"), file
