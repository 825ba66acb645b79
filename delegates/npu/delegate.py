"""The `npu` delegate: compiles a partition for the profile's NPU, and runs the stream on the simulator."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from pocketgraph.delegates.npu.compiler import Compiled, Settings, compile_graph
from pocketgraph.delegates.npu.compiler.cuts import check_fits
from pocketgraph.delegates.npu.compiler.lowering import lower
from pocketgraph.delegates.npu.compiler.network import Network
from pocketgraph.delegates.npu.encoding import decode, encode
from pocketgraph.delegates.npu.executable import Contents, Segment
from pocketgraph.delegates.npu.machine import ISSUE_CYCLES, Machine
from pocketgraph.delegates.npu.simulator import Simulator
from pocketgraph.delegates.npu.simulator.arithmetic import IndexTrap
from pocketgraph.delegates.npu.verifier import verify
from pocketgraph.devices import Profile, load_profile
from pocketgraph.runtime.delegate import Delegate, Program
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.ops.indexing import OutOfRange
from pocketgraph.schema.types import Array, Rounding

DEFAULT_PROFILE = "phone"
"""Whose NPU is simulated for a model that was not planned for one."""


def machine_of(profile: Profile | None) -> Machine:
    npu = (profile and profile.npu) or load_profile(DEFAULT_PROFILE).npu
    assert npu is not None
    return Machine.of(npu)


class NpuDelegate(Delegate):
    name = "npu"
    version = 3

    @cached_property
    def _machine(self) -> Machine:
        return machine_of(self.options.profile)

    def _alone(self, node: Node) -> Network:
        inputs = tuple(value for value in dict.fromkeys(node.inputs) if not value.is_constant)
        return lower(Graph(inputs, (node,), node.outputs), self._machine, self.options.rounding)

    def supports(self, node: Node) -> str | None:
        try:
            check_fits(self._alone(node), self._machine, Settings())
        except Error as error:
            return str(error).removeprefix(f"{node}: ")
        return None

    def cost(self, node: Node) -> float:
        """As if its feature maps were on chip, and its weights loaded while it ran."""
        machine, layers = self._machine, self._alone(node).layers
        works = [layer.work(machine) for layer in layers]
        busy = sum(work.mac_cycles + work.other_cycles + ISSUE_CYCLES for work in works)
        loading = machine.bus_cycles(sum(layer.parameter_bytes for layer in layers))
        return max(busy, loading) / (machine.clock_mhz * 1e6)

    def compile(self, graph: Graph) -> bytes:
        return encode(self.compiled(graph).executable)

    def load(self, graph: Graph, blob: bytes = b"") -> Program:
        return NpuProgram(self.compiled(graph, blob), verified=True)

    def compiled(self, graph: Graph, blob: bytes = b"") -> Compiled:
        """The stream in `blob`, or else a new one. Either way it is proved to compute the graph."""
        if blob:
            return read_blob(graph, blob, self._machine, self.options.rounding)
        compiled = compile_graph(graph, self._machine, self.options.rounding)
        verify(compiled.executable, compiled.network)
        return compiled

    def standby(self) -> str | None:
        return "the NPU is simulated; to use it, name npu in --delegate, as in --delegate npu,gpu,cpu"


class NpuProgram(Program):
    def __init__(self, compiled: Compiled, verified: bool = False) -> None:
        self._network, self._segments = compiled.network, compiled.executable.segments
        self._simulator, self._has_constants = Simulator(compiled.executable, checked=verified), False

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> None:
        """The first run also packs the weights and puts them in DRAM."""
        if not self._has_constants:
            constants = (segment for segment in self._segments if segment.contents in (Contents.WEIGHT, Contents.TABLE))
            self._simulator.write({segment: self._stored(segment) for segment in constants})
            self._has_constants = True
        self._simulator.write({s: inputs[s.index] for s in self._segments if s.contents is Contents.INPUT})
        try:
            results = self._simulator.run()
        except IndexTrap as trap:
            node = self._network.nodes[trap.node]
            raise OutOfRange(f"{node}: {trap}; check the tensor {quoted(node.inputs[-1].name)}") from None
        for segment, data in results.items():
            output = outputs[segment.index]
            output[...] = data.view(output.dtype).reshape(output.shape)

    def _stored(self, segment: Segment) -> Array:
        elements, packing = self._network.in_dram(segment.contents)[segment.index].elements, segment.packing
        return elements if packing is None else packing.codec.pack(elements[packing.start : packing.stop])


def read_blob(graph: Graph, blob: bytes, machine: Machine, rounding: Rounding) -> Compiled:
    network = lower(graph, machine, rounding)
    try:
        executable = decode(blob)
        require(executable.machine == machine, "it is for another NPU than the model's device profile has")
        verify(executable, network)
    except Error as error:
        raise Error(f"the NPU's instruction stream is damaged ({error}); convert the model again") from None
    return Compiled(network, executable)
