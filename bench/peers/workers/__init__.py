"""What runs inside each contestant's own environment. Only `with_engine` may import thermo_engine."""
