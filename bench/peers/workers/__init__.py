"""What runs inside each peer's own environment. Only `with_engine` may import thermo_engine."""
