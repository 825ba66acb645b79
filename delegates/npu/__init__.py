"""A simulated NPU with a real compiler. docs/npu.md describes the machine, its instructions and the scheduler."""

from pocketgraph.delegates.npu.compiler.lowering import supported_ops
from pocketgraph.delegates.npu.delegate import NpuDelegate

__all__ = ["NpuDelegate", "supported_ops"]
