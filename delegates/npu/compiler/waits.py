"""Puts in the waits that let the engines run at once and still give the result of running in order.

An operation waits for each earlier one on another engine that writes what it touches or reads what it writes, unless an
earlier wait already implies that. A strided view counts as all the bytes from its first to its last.
"""

from collections.abc import Sequence

import numpy as np

from pocketgraph.delegates.npu.isa import Instruction, Operation, Wait
from pocketgraph.delegates.npu.machine import MOST_SRAM_BYTES, Engine
from pocketgraph.delegates.npu.view import pieces


def insert_waits(operations: Sequence[Operation]) -> list[Instruction]:
    reads, writes = ([_spans(operation, written) for operation in operations] for written in (False, True))
    edges = sorted({edge for spans in reads + writes for span in spans for edge in span})
    rank = {edge: index for index, edge in enumerate(edges)}
    # For each stretch between two edges and each engine: the last position that wrote it, and that touched it at all.
    written, touched = np.full((2, len(edges), len(Engine)), -1)
    finished = np.full((len(operations), len(Engine)), -1)  # The last position on each engine known to be done.
    known = np.full((len(Engine), len(Engine)), -1)
    numbers: list[int] = []
    counts = [0] * len(Engine)
    stream: list[Instruction] = []
    for position, operation in enumerate(operations):
        engine = operation.engine
        read, write = ([slice(rank[a], rank[b]) for a, b in spans[position]] for spans in (reads, writes))
        conflicts = np.concatenate([*(written[part] for part in read), *(touched[part] for part in write)]).max(axis=0)
        for earlier in sorted(conflicts.tolist(), reverse=True):
            other = operations[earlier].engine
            if earlier > known[engine, other]:
                stream.append(Wait(engine, other, numbers[earlier]))
                np.maximum(known[engine], finished[earlier], out=known[engine])
        stream.append(operation)
        counts[engine] += 1
        numbers.append(counts[engine])
        known[engine, engine] = position
        finished[position] = known[engine]
        for part in read + write:
            touched[part, engine] = position
        for part in write:
            written[part, engine] = position
    return stream


def _spans(operation: Operation, written: bool) -> list[tuple[int, int]]:
    """In one address space, with DRAM after SRAM."""
    views = ((view, MOST_SRAM_BYTES * in_dram) for view, writes, in_dram in operation.accesses() if writes == written)
    return [(base + piece.low, base + piece.high) for view, base in views for piece in pieces(view)]
