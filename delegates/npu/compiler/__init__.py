"""The NPU's compiler. docs/internals/npu.md walks through its stages."""

from dataclasses import dataclass

from pocketgraph.delegates.npu.compiler.addresses import place_in_dram, place_in_sram
from pocketgraph.delegates.npu.compiler.cuts import Search, Step, check_fits
from pocketgraph.delegates.npu.compiler.emit import emit
from pocketgraph.delegates.npu.compiler.lowering import lower
from pocketgraph.delegates.npu.compiler.network import Network
from pocketgraph.delegates.npu.compiler.order import reorder
from pocketgraph.delegates.npu.compiler.recompute import with_recomputation
from pocketgraph.delegates.npu.compiler.settings import Settings
from pocketgraph.delegates.npu.compiler.waits import insert_waits
from pocketgraph.delegates.npu.executable import Allocation, Executable
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.types import Rounding

__all__ = ["Compiled", "Settings", "compile_graph"]

_HEADROOMS = (0.0, 0.01, 0.03, 0.08, 0.2, 0.5, 1.0)  # At 1, every layer runs alone from DRAM.
_LOCAL_ATTEMPTS = 4  # After these, more headroom is left everywhere, and not only where it was short.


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
    network = lower(graph, machine, rounding, settings)
    check_fits(network, machine, settings)
    scheduled = reorder(network) if settings.reorder else network
    scheduled = with_recomputation(scheduled, machine, settings) if settings.recompute else scheduled
    search = Search(scheduled, machine, settings)
    failures = [0] * len(scheduled.layers)  # How often the buffers could not be packed while each layer ran.
    for attempt in range(_LOCAL_ATTEMPTS + len(_HEADROOMS)):
        least = attempt - _LOCAL_ATTEMPTS
        schedule = search.schedule([_HEADROOMS[min(max(count, least), len(_HEADROOMS) - 1)] for count in failures])
        draft = emit(network, machine, settings, schedule)
        sram = place_in_sram(draft, machine, settings)
        outside = [b for b, address in zip(draft.buffers, sram, strict=True) if address + b.size > machine.sram_bytes]
        for step, note in zip((step for step in schedule if isinstance(step, Step)), draft.groups, strict=True):
            if any(buffer.start <= note.last and buffer.end > note.first for buffer in outside):
                for index in range(step.group.start, step.group.cascades.stop):
                    failures[index] += 1
        if not outside:
            dram, segments = place_in_dram(draft, network)
            final = emit(network, machine, settings, schedule, sram, dram)
            allocations = [
                Allocation(b.role, b.address, b.size, b.start, b.end - 1) for b in final.buffers if b.end > 0
            ]
            stream, notes = tuple(insert_waits(final.operations)), (tuple(allocations), tuple(final.groups))
            return Compiled(network, Executable(machine, tuple(segments), stream, tuple(final.claims), *notes))
    raise Error(f"its buffers could not be packed into {machine.sram_bytes >> 10} KiB of SRAM")
