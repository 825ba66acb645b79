"""A simulated NPU with a real compiler. docs/internals/npu.md describes the machine and the compiler."""

from pocketgraph.delegates.npu.compiler.lowering import supported_ops
from pocketgraph.delegates.npu.delegate import NpuDelegate

__all__ = ["NpuDelegate", "supported_ops"]
