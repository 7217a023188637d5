"""Fills in our own pages. Every value is escaped, since most are users' or models' text."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined


def render(package: str, **values: Any) -> str:
    """The `page.html` of that package."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(files(package).joinpath("page.html").read_text("utf-8")).render(**values)
