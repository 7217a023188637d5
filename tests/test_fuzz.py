"""The fuzz targets, on a few seeded inputs, so that they keep working between long runs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz import TARGETS

WORDS = ["prompt", "id", "tau", "text", "\\boxed{", "\\frac", "</think>", *'10.e-,;:"{}[]\n@']


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=40)
@given(words=st.lists(st.sampled_from(WORDS).map(str.encode) | st.binary(max_size=2), max_size=30))
def test_any_input_gives_a_usable_value_or_an_input_error(target, words):
    TARGETS[target](b"".join(words))
