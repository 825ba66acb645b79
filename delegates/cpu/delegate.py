"""The CPU as one delegate among others: the C library plans and runs each partition in the interpreter's arena."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from pocketgraph.delegates.cpu import _native, library, program
from pocketgraph.delegates.cpu.plans import Plan, Target, plan_entries
from pocketgraph.runtime.delegate import Delegate, Options, Program, Timing
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array
from pocketgraph.schema.work import bytes_moved, multiply_accumulates

if TYPE_CHECKING:
    from pocketgraph.devices.profile import Cpu

_MOST_THREADS = 256


class CpuDelegate(Delegate):
    name = "cpu"

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self.target = Target(library.host_kernel_set(), threads=min(self.options.threads, _MOST_THREADS))
        self._caches: WeakKeyDictionary[Value, object] = WeakKeyDictionary()
        """What has been made of each constant, such as packed weights. It serves every size."""

    @cached_property
    def _pool(self) -> object:
        return _native.make_pool(self.target.threads)

    def supports(self, node: Node) -> str | None:
        return program.decline(node, self.options.rounding)

    @cached_property
    def _rates(self) -> Cpu:
        from pocketgraph.devices import load_profile

        return (self.options.profile or load_profile("host")).cpu

    def cost(self, node: Node) -> float:
        """The longer of computing and moving the data, at the rates of the device's profile."""
        if isinstance(node.op, ops.Reshape | ops.Reinterpret):
            return 0.0
        cpu = self._rates
        in_bytes = node.op.dynamic or any(v.dtype.bits == 8 for v in node.inputs[:1])
        computing = multiply_accumulates(node) / (cpu.int8_gmacs if in_bytes else cpu.float_gmacs)
        moving = bytes_moved(node) / cpu.memory_gb_per_s
        return cpu.op_us * 1e-6 + max(computing, moving) * 1e-9

    def load(self, graph: Graph, blob: bytes = b"") -> CpuProgram:
        model = replace(Model.of(graph), rounding=self.options.rounding, arithmetic=self.options.arithmetic)
        (plan,) = plan_entries(model, self.target, lambda value: self._caches.setdefault(value, _native.new_cache()))
        return CpuProgram(graph, plan, self._pool)


class CpuProgram(Program):
    def __init__(self, graph: Graph, plan: Plan, pool: object) -> None:
        self.plan, self.scratch_bytes = plan, plan.arena_bytes
        self._graph, self._pool = graph, pool

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> None:
        self._run((scratch, *inputs, *outputs), timed=False)

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> list[Timing]:
        timings: list[Timing] = []
        for step, seconds in zip(self.plan.steps, self._run((scratch, *inputs, *outputs), timed=True), strict=True):
            nodes = tuple(dict.fromkeys(map(self._origins.__getitem__, step.nodes)))
            before = timings.pop() if timings and timings[-1].nodes == nodes else Timing(nodes, 0)
            kernels = dict.fromkeys([*before.kernel.split("+"), step.call.kernel if step.call else ""])
            timings.append(Timing(nodes, before.seconds + seconds, "+".join(filter(None, kernels))))
        return timings

    @cached_property
    def _origins(self) -> dict[Node, Node]:
        """The graph's node for each of the stored program's. The parts of one that was taken apart have its name."""
        by_name, by_output = {node.name: node for node in self._graph.nodes}, self._graph.producers
        nodes = (node for step in self.plan.steps for node in step.nodes)
        return {node: by_output.get(node.output) or by_name.get(node.name, node) for node in nodes}

    def _run(self, memory: tuple[Array, ...], timed: bool) -> list[float]:
        try:
            return _native.run_plan(self.plan.handle, self._pool, memory, timed)
        except _native.Failure as failure:
            raise library.as_error(failure) from None
