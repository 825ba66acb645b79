"""The backends that run partitions of a graph: `cpu`, `gpu` and `npu`."""
