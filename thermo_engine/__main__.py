"""`python -m thermo_engine` is the `thermo-engine` command."""

from thermo_engine.cli import main

main()
