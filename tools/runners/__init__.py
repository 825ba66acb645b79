"""Ways to run a model in its own runtime, behind one interface, for `compare` and `bench`."""
