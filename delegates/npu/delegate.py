"""The `npu` delegate: compiles a partition for the profile's NPU, and runs the stream on the simulator."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pocketgraph.delegates.npu.compiler import compile_graph
from pocketgraph.delegates.npu.compiler.cuts import check_fits
from pocketgraph.delegates.npu.compiler.lowering import lower
from pocketgraph.delegates.npu.compiler.network import Network
from pocketgraph.delegates.npu.encoding import decode, encode
from pocketgraph.delegates.npu.executable import Contents, Executable, Segment
from pocketgraph.delegates.npu.isa import Operation
from pocketgraph.delegates.npu.machine import ISSUE_CYCLES, Machine, aligned
from pocketgraph.delegates.npu.simulator import Simulator
from pocketgraph.delegates.npu.simulator.traps import check_form
from pocketgraph.devices import Profile, load_profile
from pocketgraph.runtime.delegate import Delegate, Program
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.types import Array, Rounding

DEFAULT_PROFILE = "phone"
"""Whose NPU is simulated for a model that was not planned for one."""


def machine_of(profile: Profile | None) -> Machine:
    npu = (profile and profile.npu) or load_profile(DEFAULT_PROFILE).npu
    assert npu is not None
    return Machine.of(npu)


class NpuDelegate(Delegate):
    name = "npu"

    @cached_property
    def _machine(self) -> Machine:
        return machine_of(self.options.profile)

    def _alone(self, node: Node) -> Network:
        inputs = tuple(value for value in dict.fromkeys(node.inputs) if not value.is_constant)
        return lower(Graph(inputs, (node,), node.outputs), self._machine, self.options.rounding)

    def supports(self, node: Node) -> str | None:
        try:
            check_fits(self._alone(node), self._machine)
        except Error as error:
            return str(error).removeprefix(f"{node}: ")
        return None

    def cost(self, node: Node) -> float:
        """As if its feature maps were on chip, and its weights loaded while it ran."""
        machine, layers = self._machine, self._alone(node).layers
        busy = sum(layer.work(machine, layer.rows, layer.channels)[0] + ISSUE_CYCLES for layer in layers)
        loading = machine.bus_cycles(sum(layer.parameter_bytes for layer in layers))
        return max(busy, loading) / (machine.clock_mhz * 1e6)

    def compile(self, graph: Graph) -> bytes:
        return encode(compile_graph(graph, self._machine, self.options.rounding))

    def load(self, graph: Graph, blob: bytes = b"") -> Program:
        return NpuProgram(graph, self.executable(graph, blob))

    def executable(self, graph: Graph, blob: bytes = b"") -> Executable:
        rounding = self.options.rounding
        return read_blob(graph, blob, rounding) if blob else compile_graph(graph, self._machine, rounding)

    def standby(self) -> str | None:
        return "the NPU is simulated; to use it, name npu in --delegate, as in --delegate npu,gpu,cpu"


class NpuProgram(Program):
    def __init__(self, graph: Graph, executable: Executable) -> None:
        self._simulator = Simulator(executable)
        self._inputs = [segment for segment in executable.segments if segment.contents is Contents.INPUT]
        self._simulator.write(_stored_contents(graph, executable))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> None:
        self._simulator.write({segment: inputs[segment.index] for segment in self._inputs})
        for segment, data in self._simulator.run().items():
            output = outputs[segment.index]
            output[...] = data.view(output.dtype).reshape(output.shape)


def _stored_contents(graph: Graph, executable: Executable) -> dict[Segment, Array]:
    operands = [value for node in graph.nodes for value in node.inputs]
    contents = {}
    for segment in executable.segments:
        if segment.contents is Contents.CONSTANT:
            contents[segment] = operands[segment.index].elements
        elif segment.contents is Contents.TABLE:
            contents[segment] = np.frombuffer(executable.tables[segment.index], np.uint8)
    return contents


def read_blob(graph: Graph, blob: bytes, rounding: Rounding) -> Executable:
    """Decode a stream from a file. It must fit the graph, and cannot ask for more memory or work than that does."""
    executable = decode(blob)
    check_form(executable)
    network = lower(graph, executable.machine, rounding, fuse_tables=False)
    operands = [value for node in graph.nodes for value in node.inputs]
    sizes = {
        Contents.INPUT: [value.type.nbytes for value in graph.inputs],
        Contents.OUTPUT: [value.type.nbytes for value in graph.outputs],
        Contents.CONSTANT: [value.type.nbytes * (value.is_constant and value.dtype.bits >= 8) for value in operands],
        Contents.TABLE: list(map(len, executable.tables)),
    }
    mismatch = "the NPU's instruction stream was not compiled for this graph; convert the model again"
    end, most_spill = 0, sum(aligned(tensor.nbytes) for tensor in network.makers)
    for segment in executable.segments:
        if segment.contents is Contents.SPILL:
            fits = segment.index == 0 and segment.size <= most_spill
        else:
            known = sizes[segment.contents]
            fits = 0 <= segment.index < len(known) and segment.size == known[segment.index]
        require(fits and segment.address == aligned(end), mismatch)
        end = segment.address + segment.size
    named = {(segment.contents, segment.index) for segment in executable.segments}
    require(len(named) == len(executable.segments), mismatch)
    require(all((Contents.OUTPUT, index) in named for index in range(len(graph.outputs))), mismatch)
    operations = [instruction for instruction in executable.stream if isinstance(instruction, Operation)]
    require(all(0 <= operation.node < len(graph.nodes) for operation in operations), mismatch)
    work = sum(operation.operations() for operation in operations)
    require(work <= sum(operation.operations() for operation in network.whole_operations()), mismatch)
    return executable
