"""Checks too long for the test suite, and every timing. Run one with `python -m benchmarks.NAME`."""
