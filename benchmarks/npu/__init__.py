"""Benchmarks of the simulated NPU. docs/npu.md holds their figures."""
