"""The CPU delegate: Python lowers a graph to a flat list of kernel calls, and C runs the list."""

from pocketgraph.delegates.cpu.delegate import CpuDelegate
from pocketgraph.delegates.cpu.rules import supported_ops
from pocketgraph.delegates.cpu.target import usable_kernel_sets

__all__ = ["CpuDelegate", "supported_ops", "usable_kernel_sets"]
