"""One TOML file per model family. Installed as `thermo_engine.models`."""
