"""The scheme `int4-dynamic`. `scheme.py` has its steps."""
