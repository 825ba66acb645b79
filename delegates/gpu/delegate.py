"""The GPU delegate. It touches OpenCL only when it is asked to load, or whether it should stand by."""

from __future__ import annotations

from functools import cached_property

from pocketgraph import devices
from pocketgraph.delegates.gpu import drivers, rules
from pocketgraph.delegates.gpu.executor import GpuProgram, Memory
from pocketgraph.delegates.gpu.opencl import OpenClError
from pocketgraph.runtime.delegate import Delegate, Program
from pocketgraph.schema import ops
from pocketgraph.schema.decomposition import runnable_parts
from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.work import bytes_moved, multiply_accumulates


class GpuDelegate(Delegate):
    name = "gpu"
    share_arena = True
    _trial: drivers.Trial | None = None

    def supports(self, node: Node) -> str | None:
        reason = self._objection(node)
        return None if reason is None or self._parts(node) is not None else reason

    def _parts(self, node: Node) -> Graph | None:
        """They compute in float, so they would not give the very bits of a quantized output.

        A recurrent layer is not unrolled: thousands of small launches are slower than the CPU.
        """
        if isinstance(node.op, ops.Recurrent) or any(value.quantization for value in node.outputs):
            return None
        return runnable_parts(node, keep=lambda part: self._objection(part) is None)

    def _objection(self, node: Node) -> str | None:
        if reason := rules.objection(node, self.options.rounding):
            return reason
        gpu = self.options.profile and self.options.profile.gpu
        largest = max(value.type.nbytes for value in node.inputs + node.outputs)
        if gpu and largest > gpu.max_buffer_mib << 20:
            return f"a tensor of {largest / 2**20:.1f} MiB is over this GPU's limit of {gpu.max_buffer_mib} MiB"
        return None

    def cost(self, node: Node) -> float:
        """The slower of the arithmetic and the memory traffic, after the kernel is queued."""
        if isinstance(node.op, ops.Reshape | ops.Reinterpret):
            return 0.0
        if self._objection(node) and (parts := self._parts(node)) is not None:
            return sum(map(self.cost, parts.nodes))
        gpu, in_integers = self._figures, node.inputs[0].quantization is not None or node.op.dynamic
        arithmetic = multiply_accumulates(node) / (gpu.int8_gmacs if in_integers else gpu.float_gmacs)
        return gpu.op_us * 1e-6 + max(arithmetic, bytes_moved(node) / gpu.memory_gb_per_s) * 1e-9

    def load(self, graph: Graph, blob: bytes = b"") -> Program:
        memory = self._memory
        return GpuProgram(rules.lower(graph, self.options.rounding), memory, self.share_arena)

    def standby(self) -> str | None:
        try:
            self._trial = drivers.choose(allow_cpu=False)
        except OpenClError as error:
            return str(error)
        return None

    @cached_property
    def _figures(self) -> devices.Gpu:
        gpu = (self.options.profile and self.options.profile.gpu) or devices.load_profile("phone").gpu
        assert gpu is not None
        return gpu

    @cached_property
    def _memory(self) -> Memory:
        return Memory(drivers.open_context(self._trial or drivers.choose(allow_cpu=True)))


class SeparateBuffers(GpuDelegate):
    """For checkers such as Oclgrind, which cannot see one tensor overrun into the next within an arena."""

    share_arena = False
