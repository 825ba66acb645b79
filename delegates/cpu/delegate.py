"""The delegate, and the programs that hand a list of calls to the native executor."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pocketgraph.delegates.cpu import _native, rules
from pocketgraph.delegates.cpu.abi import PG
from pocketgraph.delegates.cpu.calls import Buffer, CallList, Home
from pocketgraph.delegates.cpu.lowering import ConstantCache
from pocketgraph.delegates.cpu.target import Target, host_cache_bytes, host_kernel_set
from pocketgraph.runtime.delegate import Delegate, Options, Program, Timing
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error, quoted
from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.types import Array, DType
from pocketgraph.schema.work import bytes_moved, multiply_accumulates

if TYPE_CHECKING:
    from pocketgraph.devices.profile import Cpu

_MOST_THREADS = 1024


class CpuDelegate(Delegate):
    name = "cpu"

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        threads = min(self.options.threads, _MOST_THREADS)
        self.target = Target(host_kernel_set(), threads, host_cache_bytes(), self.options.rounding)
        self._cache = ConstantCache()

    @cached_property
    def _pool(self) -> object:
        return _native.make_pool(self.target.threads)

    def supports(self, node: Node) -> str | None:
        return rules.decline(node, self.options.rounding)

    @cached_property
    def _rates(self) -> Cpu:
        from pocketgraph.devices import load_profile

        return (self.options.profile or load_profile("host")).cpu

    def cost(self, node: Node) -> float:
        """The longer of computing and moving the data, at the rates of the device's profile."""
        if isinstance(node.op, ops.Reshape | ops.Reinterpret):
            return 0.0
        cpu = self._rates
        in_bytes = getattr(node.op, "dynamic", False) or any(v.dtype.bits == 8 for v in node.inputs[:1])
        computing = multiply_accumulates(node) / (cpu.int8_gmacs if in_bytes else cpu.float_gmacs)
        moving = bytes_moved(node) / cpu.memory_gb_per_s
        return cpu.op_us * 1e-6 + max(computing, moving) * 1e-9

    def load(self, graph: Graph, blob: bytes = b"") -> Program:
        return _Program(graph, rules.lower(graph, self.target, self._cache), self.target, self._pool)


class _Program(Program):
    def __init__(self, graph: Graph, lowered: CallList, target: Target, pool: object) -> None:
        self.scratch_bytes = lowered.scratch_bytes
        self._calls, self._pool = lowered.calls, pool
        sizes = (*(value.type.nbytes for value in graph.inputs + graph.outputs), lowered.scratch_bytes)
        constants = {buffer: len(sizes) + i for i, buffer in enumerate(lowered.constants)}

        def place(buffer: Buffer, offset: int = 0) -> tuple[int, int]:
            if buffer.home is Home.SCRATCH:
                return len(sizes) - 1, buffer.position + offset
            if buffer.home is Home.CONSTANT:
                return constants[buffer], offset
            return buffer.position + (len(graph.inputs) if buffer.home is Home.OUTPUT else 0), offset

        calls = tuple(
            (
                call.kernel,
                bytes(call.params),
                tuple([place(*operand) if operand else None for operand in call.operands]),
                place(call.space) if call.space else None,
                call.shared,
            )
            for call in lowered.calls
        )
        data = tuple(buffer.data for buffer in constants if buffer.data is not None)
        self._program = _native.make_program(target.kernels.name, calls, len(graph.inputs), sizes, data, target.threads)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> None:
        if failure := _native.run(self._program, self._pool, (*inputs, *outputs, scratch)):
            raise self._error(*failure)

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> list[Timing]:
        times = np.zeros(len(self._calls), np.int64)
        if failure := _native.run(self._program, self._pool, (*inputs, *outputs, scratch), times):
            raise self._error(*failure)
        steps: list[Timing] = []
        for call, nanoseconds in zip(self._calls, times.tolist(), strict=True):
            before = steps.pop() if steps and steps[-1].nodes == call.nodes else Timing(call.nodes, 0)
            kernels = dict.fromkeys([*before.kernel.split("+"), call.kernel])
            steps.append(Timing(call.nodes, before.seconds + nanoseconds * 1e-9, "+".join(filter(None, kernels))))
        return steps

    def _error(self, index: int, status: int) -> Error:
        call = self._calls[index]
        node = call.nodes[-1]
        if status == PG.NOT_A_NUMBER:
            culprit = next((value for value in node.inputs if value.dtype is DType.FLOAT32), node.inputs[0])
            problem = f"the tensor {quoted(culprit.name)} holds NaN, which {node.output.dtype} cannot"
        elif status == PG.DIVIDED_BY_ZERO:
            problem = "an integer is divided by zero"
        else:
            numbers = dict(call.params.items())
            sizes = " by ".join(str(numbers[f".sizes[{axis}]"]) for axis in range(int(numbers[".depth"])))
            problem = f"an index in the tensor {quoted(node.inputs[-1].name)} is out of range for an axis of {sizes}"
        return Error(f"{node}: {problem}; check the inputs")
