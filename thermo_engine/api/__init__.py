"""The Python API: checks arguments, feeds the engine, and votes. Import its names from `thermo_engine`."""
