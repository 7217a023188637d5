"""Says where the packages are. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["thermo_engine*"]), "thermo_engine.models"],
    package_dir={"thermo_engine.models": "models"},
    package_data={"thermo_engine": ["py.typed"], "thermo_engine.models": ["*.toml"]},
)
