"""Internal: what `thermo-engine bench` measures, and the limits of the machine that it is set against."""
