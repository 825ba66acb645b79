"""Follows a stream without running it, and traps on whatever would make a real chip's result undefined.

No address that is written depends on data, and a gather counts as reading all of its table. So this runs once for a
stream and holds for all its inputs. It shares nothing with the compiler's placing of waits.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from pocketgraph.delegates.npu.executable import Contents, Executable, Segment
from pocketgraph.delegates.npu.isa import Instruction, Trap, Wait
from pocketgraph.delegates.npu.machine import Engine
from pocketgraph.delegates.npu.view import Piece, View, pieces

_MOST_DRAM_BYTES = 1 << 32

_Touch: TypeAlias = tuple[Piece, bool, Segment | None]
"""Bytes that can change, whether they are written, and their segment if they are in DRAM."""


@dataclass(frozen=True)
class Footprint:
    """What a stream of legal instructions reads and writes."""

    touches: list[list[_Touch]]
    """For each instruction."""
    sram_peak_bytes: int
    """The end of the highest access."""


def check_form(executable: Executable) -> Footprint:
    """Trap on an illegal instruction, or an access out of range."""
    end = 0
    for segment in executable.segments:
        if not end <= segment.address < segment.address + segment.size <= _MOST_DRAM_BYTES:
            raise Trap("the segments of DRAM overlap or are out of range")
        end = segment.address + segment.size
    issued, touches = [0] * len(Engine), []
    checked: dict[tuple[View, bool, bool], list[_Touch]] = {}
    for position, instruction in enumerate(executable.stream):
        found: list[_Touch] = []
        try:
            if isinstance(instruction, Wait):
                if not 1 <= instruction.count <= issued[instruction.on]:
                    raise Trap("it waits for an instruction that does not come before it")
            else:
                issued[instruction.engine] += 1
                for access in instruction.accesses():
                    if (known := checked.get(access)) is None:
                        known = checked[access] = check_view(executable, *access)
                    found += known
                instruction.check(executable.machine)
        except Trap as trap:
            raise _located(trap, position, instruction) from None
        touches.append(found)
    in_sram = (piece.high for each in checked.values() for piece, _, segment in each if segment is None)
    return Footprint(touches, max(in_sram, default=0))


def check_view(executable: Executable, view: View, written: bool, in_dram: bool) -> list[_Touch]:
    _, element, (rows, columns, channels), strides, ring, first = view
    limit = _MOST_DRAM_BYTES if in_dram else executable.machine.sram_bytes
    if min(rows, columns, channels) < (written or in_dram):
        raise Trap(f"the view {view} is empty")
    if (rows or 1) * (columns or 1) * (channels or 1) * element.size > limit:
        raise Trap(f"the view {view} is larger than its memory")
    if max(strides) > _MOST_DRAM_BYTES or min(strides) < -_MOST_DRAM_BYTES:
        raise Trap(f"the strides {strides} are out of range")
    if (ring or first) and (in_dram or not (0 <= first < ring and rows <= ring)):
        raise Trap(f"the view {view} does not fit its rolling buffer")
    found = pieces(view)
    if written and (ring or not found[0].is_dense) and view.overlaps_itself():
        raise Trap(f"the target {view} overlaps itself")
    if in_dram:
        segment = segment_of(executable, view)
        if written and not segment.contents.writable:
            raise Trap(f"DRAM {view.address:#x} is read-only")
        return [(found[0], written, segment)] if segment.contents.writable else []
    for _, low, high, _ in found:
        if low < 0 or high > limit:
            raise Trap(f"SRAM {low:#x} to {high:#x} is out of range")
    return [(piece, written, None) for piece in found]


def segment_of(executable: Executable, view: View) -> Segment:
    ((_, low, high, _),) = pieces(view)
    index = bisect_right(executable.segment_addresses, low) - 1
    if index < 0 or high > executable.segments[index].address + executable.segments[index].size:
        raise Trap(f"DRAM {low:#x} to {high:#x} is out of range")
    return executable.segments[index]


def check_order(executable: Executable, footprint: Footprint) -> None:
    """Trap on a read of unwritten memory, a hazard that no wait covers, or an output left unwritten.

    For hazards, a strided view counts as all the bytes from its first to its last. The addresses at which views start
    and end cut memory into stretches, and each stretch has the last instruction of each engine that wrote it and that
    touched it. Instructions are numbered from 1 on each engine.
    """
    dram_base, engines = footprint.sram_peak_bytes, range(len(Engine))
    spans = {(piece, segment is not None) for touches in footprint.touches for piece, _, segment in touches}
    edges = {edge + dram_base * in_dram for piece, in_dram in spans for edge in (piece.low, piece.high)}
    rank = {edge: index for index, edge in enumerate(sorted(edges))}
    writers, users = (list(np.zeros((len(Engine), len(rank)), np.int32)) for _ in range(2))
    sram = _Written(0, footprint.sram_peak_bytes)
    dram = {s.address: _Written(s.address, s.size) for s in executable.segments if s.contents.writable}
    finished = [[0] * len(Engine) for _ in Engine]  # [a][b]: of b's instructions, before a's next.
    history: list[list[list[int]]] = [[] for _ in Engine]
    for position, (instruction, touches) in enumerate(zip(executable.stream, footprint.touches, strict=True)):
        engine = instruction.engine
        known = finished[engine]
        if isinstance(instruction, Wait):
            known[:] = map(max, known, history[instruction.on][instruction.count - 1])
            continue
        known[engine] += 1
        history[engine].append(known.copy())
        running = [other for other in engines if known[other] < len(history[other])]
        for piece, written, segment in touches:
            memory, name, base = (sram, "SRAM", 0) if segment is None else (dram[segment.address], "DRAM", dram_base)
            stretches = slice(rank[base + piece.low], rank[base + piece.high])
            if not memory.has(piece):
                if not written:
                    raise _located(f"it reads {name} that nothing has written, in {piece.view}", position, instruction)
                memory.add(piece)
            for other in running:
                numbers = (users if written else writers)[other][stretches]
                if (latest := numbers.item(numbers.argmax())) > known[other]:
                    theirs = "writing" if latest in writers[other][stretches] else "reading"
                    ours, rival = "writes" if written else "reads", f"{Engine(other).name.lower()}.{latest}"
                    hazard = f"hazard: it {ours} {name} {piece.view} while {rival} may still be {theirs} it"
                    raise _located(hazard, position, instruction)
            users[engine][stretches] = known[engine]
            if written:
                writers[engine][stretches] = known[engine]
    for output in executable.segments:
        if output.contents is Contents.OUTPUT and 0 in dram[output.address].flags:
            raise Trap(f"the NPU's stream leaves part of output {output.index} unwritten")


def _located(trap: Trap | str, position: int, instruction: Instruction) -> Trap:
    name = "wait" if isinstance(instruction, Wait) else instruction.mnemonic
    return Trap(f"the NPU trapped at instruction {position} ({name}): {trap}")


class _Written:
    """A flag for each byte of one memory."""

    def __init__(self, address: int, size: int) -> None:
        self._address, self.flags = address, bytearray(size)
        self._array = np.frombuffer(self.flags, bool)

    def has(self, piece: Piece) -> bool:
        if self.flags.find(0, piece.low - self._address, piece.high - self._address) < 0:
            return True
        return not piece.is_dense and bool(piece.view.bytes_in(self._array, self._address).all())

    def add(self, piece: Piece) -> None:
        piece.view.bytes_in(self._array, self._address)[...] = True
