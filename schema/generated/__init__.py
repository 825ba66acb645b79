"""Bindings that flatc makes from `model.fbs`: run `make schema`."""
