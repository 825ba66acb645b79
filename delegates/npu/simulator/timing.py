"""When each instruction runs, in simulated cycles. No instruction's time depends on data."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from pocketgraph.delegates.npu.executable import Executable
from pocketgraph.delegates.npu.isa import Instruction, Operation, Transfer, Wait
from pocketgraph.delegates.npu.machine import ISSUE_CYCLES, Engine


@dataclass(frozen=True, slots=True)
class Span:
    """The engine is busy from `start` to `end`. A transfer's data arrives the DRAM's latency after that."""

    operation: Operation
    start: int
    end: int


def run_clock(executable: Executable) -> tuple[list[Span], int]:
    """A span for each operation, in the stream's order, and the cycle at which all is finished.

    The engine that is ready first goes next, so the bus serves transfers in the order in which they ask for it.
    """
    machine = executable.machine
    queues: list[deque[Instruction]] = [deque() for _ in Engine]
    for instruction in executable.stream:
        queues[instruction.engine].append(instruction)
    ready = [0] * len(Engine)
    finishes: list[list[int]] = [[] for _ in Engine]
    spans: list[deque[Span]] = [deque() for _ in Engine]
    bus_free = 0

    def next_operation(engine: Engine) -> bool:
        """Passes the waits whose ends are known, and says whether an operation follows."""
        queue = queues[engine]
        while queue and isinstance(wait := queue[0], Wait):
            if wait.count > len(finishes[wait.on]):
                return False
            ready[engine] = max(ready[engine], finishes[wait.on][wait.count - 1])
            queue.popleft()
        return bool(queue)

    while candidates := [engine for engine in Engine if next_operation(engine)]:
        engine = min(candidates, key=ready.__getitem__)
        operation = queues[engine].popleft()
        assert isinstance(operation, Operation)
        if isinstance(operation, Transfer):
            start = max(ready[engine], bus_free)
            bus_free, ready[engine] = start + operation.bus_cycles(machine), start + operation.cycles(machine)
        else:
            start = ready[engine]
            ready[engine] = start + ISSUE_CYCLES + operation.cycles(machine)
        spans[engine].append(Span(operation, start, ready[engine]))
        finishes[engine].append(ready[engine] + machine.dram_latency_cycles * engine.is_dma)
    in_order = [spans[operation.engine].popleft() for operation in executable.operations]
    return in_order, max((times[-1] for times in finishes if times), default=0)
