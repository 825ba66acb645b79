"""What one inference costs on the simulated NPU, beside what it must cost at least."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from pocketgraph.delegates.npu.compiler import Compiled
from pocketgraph.delegates.npu.compiler.network import Kind, Read, Storage
from pocketgraph.delegates.npu.executable import Contents
from pocketgraph.delegates.npu.isa import Transfer
from pocketgraph.delegates.npu.machine import Engine
from pocketgraph.delegates.npu.simulator.timing import run_clock
from pocketgraph.delegates.npu.simulator.traps import check_form, segment_of
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.work import multiply_accumulates


@dataclass(frozen=True)
class Figures:
    """All cycles, times and energies are simulated. Those of partitions that run one after another add up."""

    sram_bytes: int
    sram_peak_bytes: int
    dram_bytes: int
    dram_bound_bytes: int
    cycles: int
    cycles_bound: int
    milliseconds: float
    microjoules: float
    weight_bytes: int
    """Like the next four, a part of `dram_bytes`."""
    table_bytes: int
    input_bytes: int
    output_bytes: int
    spill_bytes: int
    macs: int
    mac_capacity: int
    """The multiply-accumulates that the array could have done in `cycles`."""
    mac_cycles: int
    vector_cycles: int
    bus_cycles: int
    instructions: int

    @property
    def mac_utilization(self) -> float:
        return self.macs / max(self.mac_capacity, 1)

    def __add__(self, other: Figures) -> Figures:
        sums = {field.name: getattr(self, field.name) + getattr(other, field.name) for field in fields(self)}
        peaks = {name: max(getattr(self, name), getattr(other, name)) for name in ("sram_bytes", "sram_peak_bytes")}
        return Figures(**sums | peaks)

    def to_json(self) -> dict[str, int | float]:
        return {**vars(self), "mac_utilization": self.mac_utilization}


def measure(compiled: Compiled) -> Figures:
    """The bounds come from the network. All else is counted from the stream."""
    network, executable, machine = compiled.network, compiled.executable, compiled.executable.machine
    spans, cycles = run_clock(executable)
    traffic, busy, operations, sram_traffic = Counter[Contents](), Counter[Engine](), Counter[Engine](), 0
    bus_cycles, dram_bound = 0, sum(_least_reads(compiled).values()) + sum(tensor.nbytes for tensor in network.outputs)
    for span in spans:
        operation = span.operation
        busy[operation.engine] += span.end - span.start
        operations[operation.engine] += operation.operations()
        sram_traffic += sum(view.nbytes for view, _, in_dram in operation.accesses() if not in_dram)
        if isinstance(operation, Transfer):
            traffic[segment_of(executable, operation.dram).contents] += operation.dram_bytes
            bus_cycles += operation.bus_cycles(machine)
    picojoules = (
        operations[Engine.MAC] * machine.mac_pj
        + operations[Engine.VECTOR] * machine.vector_pj
        + sram_traffic * machine.sram_byte_pj
        + traffic.total() * machine.dram_byte_pj
    )
    return Figures(
        sram_bytes=machine.sram_bytes,
        sram_peak_bytes=check_form(executable).sram_peak_bytes,
        dram_bytes=traffic.total(),
        dram_bound_bytes=dram_bound,
        cycles=cycles,
        cycles_bound=max(machine.bus_cycles(dram_bound), _least_busy_cycles(compiled)),
        milliseconds=cycles / machine.clock_mhz / 1e3,
        microjoules=picojoules / 1e6,
        weight_bytes=traffic[Contents.WEIGHT],
        table_bytes=traffic[Contents.TABLE],
        input_bytes=traffic[Contents.INPUT],
        output_bytes=traffic[Contents.OUTPUT],
        spill_bytes=traffic[Contents.SPILL],
        macs=operations[Engine.MAC],
        mac_capacity=cycles * machine.macs_per_cycle,
        mac_cycles=busy[Engine.MAC],
        vector_cycles=busy[Engine.VECTOR],
        bus_cycles=bus_cycles,
        instructions=len(executable.stream),
    )


def _least_reads(compiled: Compiled) -> dict[Storage, int]:
    """The bytes of each input and constant that must be read: as they are stored, and only the part that is used.

    Of a tensor that is only sliced, that is the largest slice. Of a gather's table, it is the rows gathered.
    """
    network, least = compiled.network, dict[Storage, int]()
    for layer in network.layers:
        for read in layer.reads.values():
            tensor = read.operand.tensor
            if tensor not in network.makers and tensor.table is None:
                size = _needed_bytes(read)
                if read.kind is Kind.REMOTE:
                    size = min(size, layer.output.nbytes)
                least[tensor] = max(least.get(tensor, 0), size)
    codecs = {network.weights[s.index]: s.packing.codec for s in compiled.executable.segments if s.packing}
    return least | {tensor: min(codec.size(tensor.elements), least[tensor]) for tensor, codec in codecs.items()}


def _needed_bytes(read: Read) -> int:
    """Without the rows and columns that no window reaches."""
    size = read.operand.nbytes
    for need, length in zip(read.needs[:2], read.operand.shape, strict=False):
        if need:
            unseen_from = np.maximum(need.firsts, np.append(0, need.stops[:-1]))
            size = size // length * int((need.stops - unseen_from).sum())
    return size


def _least_busy_cycles(compiled: Compiled) -> int:
    """The time of the busier of the MAC array and the vector unit, with every layer in one piece and made once."""
    busy = Counter[Engine]()
    for layer in compiled.network.layers:
        for operation in layer.sample(layer.output.shape):
            busy[operation.engine] += operation.cycles(compiled.executable.machine)
    return max(busy[Engine.MAC], busy[Engine.VECTOR])


@dataclass(frozen=True)
class Coverage:
    """How the NPU's partitions stand to the whole model. Many small ones can each be near a bound that means little."""

    partitions: int
    nodes: int
    model_nodes: int
    mac_share: float
    """Of the model's multiply-accumulates."""
    model_dram_bound_bytes: int
    """The bound on traffic if all of the model were one partition, with a byte for each float at its edges."""


def coverage(model: Graph, parts: Sequence[Compiled]) -> Coverage:
    constants: dict[Value, int] = {}
    for node in model.nodes:
        for place, value in enumerate(node.inputs):
            if value.is_constant:
                count = (
                    min(node.output.type.size, value.type.size) if node.op.reads_part and not place else value.type.size
                )
                constants[value] = max(constants.get(value, 0), value.type.nbytes * count // max(value.type.size, 1))
    for part in parts:
        constants |= {tensor.constant: size for tensor, size in _least_reads(part).items() if tensor.constant}
    edges = sum(v.type.size if v.dtype.is_float else v.type.nbytes for v in {*model.inputs, *model.outputs})
    nodes = [node for part in parts for node in part.network.nodes]
    macs, model_macs = (sum(map(multiply_accumulates, each)) for each in (nodes, model.nodes))
    share = macs / model_macs if model_macs else 1.0
    return Coverage(len(parts), len(nodes), len(model.nodes), share, sum(constants.values()) + edges)
