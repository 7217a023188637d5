import pytest

from thermo_engine.answers import Equivalence


@pytest.fixture(scope="package")
def maths():
    with Equivalence("math") as equivalence:
        yield equivalence
