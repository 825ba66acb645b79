"""The command line, and the comparing, timing and reporting behind it."""
