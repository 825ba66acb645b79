"""Fuzzing of libpocketgraph."""
