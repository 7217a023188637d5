"""The public Python surface is the list in docs/python.md, and nothing more."""

import dataclasses
import inspect
import re
from pathlib import Path

import thermo_engine

PAGE = (Path(__file__).parents[1] / "docs/python.md").read_text(encoding="utf-8")
TABLE = PAGE.partition("## The public names")[2].partition("\n## ")[0]


def members(thing):
    if not inspect.isclass(thing):
        return set()
    names = {*vars(thing), *re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(thing))}
    names |= {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
    return {name for name in names if not name.startswith("_")}


def test_the_docs_list_every_public_name_and_member_and_no_other_name():
    rows = re.findall(r"^\| `(\w+)(.*)$", TABLE, re.M)
    assert dir(thermo_engine) == sorted({name for name, _ in rows} - {"engine"})
    for name in dir(thermo_engine):
        text = " ".join(rest for first, rest in rows if first.lower() == name.lower())
        assert members(getattr(thermo_engine, name)) <= set(re.findall(r"[`.](\w+)[`(]", text)), name
