"""The NPU's compiler. docs/internals/npu.md walks through its stages."""

from dataclasses import dataclass

from pocketgraph.delegates.npu.compiler.addresses import place_in_dram, place_in_sram
from pocketgraph.delegates.npu.compiler.cuts import check_fits, choose_groups
from pocketgraph.delegates.npu.compiler.emit import emit
from pocketgraph.delegates.npu.compiler.lowering import lower
from pocketgraph.delegates.npu.compiler.network import Network
from pocketgraph.delegates.npu.compiler.order import reorder
from pocketgraph.delegates.npu.compiler.settings import Settings
from pocketgraph.delegates.npu.compiler.waits import insert_waits
from pocketgraph.delegates.npu.executable import Allocation, Executable
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.types import Rounding

__all__ = ["Compiled", "Settings", "compile_graph"]

_HEADROOMS = (0.0, 0.03, 0.08, 0.2, 0.5, 1.0)  # At 1, every layer runs alone from DRAM.


@dataclass(frozen=True)
class Compiled:
    """A stream, and the network whose layers and tensors it refers to by number."""

    network: Network
    executable: Executable


def compile_graph(
    graph: Graph, machine: Machine, rounding: Rounding = Rounding.FLOAT32, settings: Settings | None = None
) -> Compiled:
    """`Error`, with the reason, if a node is not supported or does not fit."""
    settings = settings or Settings()
    network = lower(graph, machine, rounding, settings.fuse_tables)
    check_fits(network, machine)
    ordered = reorder(network) if settings.reorder else network
    schedule = None
    for headroom in _HEADROOMS:
        schedule = choose_groups(ordered, machine, settings, headroom, schedule)
        draft = emit(network, machine, schedule)
        sram = place_in_sram(draft, machine, settings)
        if sram is not None:
            dram, segments = place_in_dram(draft, network)
            final = emit(network, machine, schedule, sram, dram)
            allocations = tuple(Allocation(b.role, b.address, b.size, b.start, b.end - 1) for b in final.buffers)
            stream = tuple(insert_waits(final.operations))
            return Compiled(network, Executable(machine, tuple(segments), stream, tuple(final.claims), allocations))
    raise Error(f"its buffers could not be packed into {machine.sram_bytes >> 10} KiB of SRAM")
