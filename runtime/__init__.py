"""The interpreter and what it needs to run a model: numpy, flatbuffers and nothing else."""

from pocketgraph.runtime.planner import plan_memory

__all__ = ["plan_memory"]
