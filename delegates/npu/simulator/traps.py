"""Follows a stream byte by byte, and traps on whatever would make a real chip's result undefined.

No address depends on data, so this runs once for a stream and holds for all its inputs. For every byte it keeps the
last instruction of each engine that wrote it and that read it. For every engine it keeps how many instructions of each
other engine the waits guarantee to have finished. It shares nothing with the compiler's placing of waits.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from pocketgraph.delegates.npu.executable import Contents, Executable, Segment
from pocketgraph.delegates.npu.isa import Operation, Store, Transfer, Trap, Wait
from pocketgraph.delegates.npu.machine import Engine
from pocketgraph.delegates.npu.view import View
from pocketgraph.schema.types import Array

_MOST_DRAM_BYTES = 1 << 32


def check_form(executable: Executable) -> None:
    """Trap on an illegal instruction, or an access out of range."""
    end = 0
    for segment in executable.segments:
        if not end <= segment.address < segment.address + segment.size <= _MOST_DRAM_BYTES:
            raise Trap("the segments of DRAM overlap or are out of range")
        end = segment.address + segment.size
    issued = [0] * len(Engine)
    for position, instruction in enumerate(executable.stream):
        try:
            if isinstance(instruction, Wait):
                if not 1 <= instruction.count <= issued[instruction.on]:
                    raise Trap("it waits for an instruction that does not come before it")
                continue
            issued[instruction.engine] += 1
            for view, written, in_dram in accesses(instruction):
                check_view(executable, view, written, in_dram)
            instruction.check(executable.machine)
        except Trap as trap:
            raise _located(trap, position, instruction) from None


def check_order(executable: Executable) -> None:
    """Trap on a read of unwritten memory, a hazard that no wait covers, or an output left unwritten."""
    sram = _Shadow(0, sram_peak_bytes(executable), "SRAM")
    dram = {s: _Shadow(s.address, s.size, "DRAM") for s in executable.segments if s.contents.writable}
    finished = np.zeros((len(Engine), len(Engine)), np.int32)  # [a, b]: of b's instructions, before a's next.
    history: list[list[Array]] = [[] for _ in Engine]
    for position, instruction in enumerate(executable.stream):
        known = finished[instruction.engine]
        if isinstance(instruction, Wait):
            np.maximum(known, history[instruction.on][instruction.count - 1], out=known)
            continue
        known[instruction.engine] += 1
        history[instruction.engine].append(known.copy())
        try:
            for view, written, in_dram in accesses(instruction):
                shadow = dram.get(segment_of(executable, view)) if in_dram else sram
                for piece in view.pieces() if shadow else ():
                    assert shadow is not None
                    (shadow.write if written else shadow.read)(piece, instruction.engine, known)
        except Trap as trap:
            raise _located(trap, position, instruction) from None
    for segment, shadow in dram.items():
        if segment.contents is Contents.OUTPUT and not shadow.written.all():
            raise Trap(f"the NPU's stream leaves part of output {segment.index} unwritten")


def accesses(operation: Operation) -> Iterator[tuple[View, bool, bool]]:
    """Each view, whether it is written, and whether it is in DRAM. Reads come first."""
    store = isinstance(operation, Store)
    for view in operation.sources:
        yield view, False, isinstance(operation, Transfer) and not store
    yield operation.target, True, store


def segment_of(executable: Executable, view: View) -> Segment:
    low, high = view.extent()
    index = bisect_right(executable.segments, low, key=lambda segment: segment.address) - 1
    if index < 0 or high > executable.segments[index].address + executable.segments[index].size:
        raise Trap(f"DRAM {low:#x} to {high:#x} is out of range")
    return executable.segments[index]


def sram_peak_bytes(executable: Executable) -> int:
    """The end of the highest access."""
    views = (view for operation in executable.operations for view, _, in_dram in accesses(operation) if not in_dram)
    return max((piece.extent()[1] for view in views for piece in view.pieces()), default=0)


def check_view(executable: Executable, view: View, written: bool, in_dram: bool) -> None:
    rows, columns, channels = view.shape
    sram_bytes = executable.machine.sram_bytes
    if rows < written or min(columns, channels) < 1 or max(view.nbytes, columns * channels) > sram_bytes:
        raise Trap(f"the view {view} is empty, or larger than SRAM")
    if max(map(abs, view.strides)) > _MOST_DRAM_BYTES:
        raise Trap(f"the strides {view.strides} are out of range")
    if (view.ring or view.first) and not (0 <= view.first < view.ring and rows <= view.ring):
        raise Trap(f"the view {view} does not fit its rolling buffer")
    if written and view.overlaps_itself():
        raise Trap(f"the target {view} overlaps itself")
    if in_dram:
        if not segment_of(executable, view).contents.writable and written:
            raise Trap(f"DRAM {view.address:#x} is read-only")
        return
    for low, high in (piece.extent() for piece in view.pieces()):
        if low < 0 or high > sram_bytes:
            raise Trap(f"SRAM {low:#x} to {high:#x} is out of range")


def _located(trap: Trap, position: int, instruction: Wait | Operation) -> Trap:
    name = "wait" if isinstance(instruction, Wait) else instruction.mnemonic
    return Trap(f"the NPU trapped at instruction {position} ({name}): {trap}")


class _Shadow:
    """What has happened to each byte of one memory. Instructions are numbered from 1 on each engine; 0 is none."""

    def __init__(self, address: int, size: int, name: str) -> None:
        self._address, self._name = address, name
        self.written = np.zeros((1, size), bool)
        self._writers = np.zeros((len(Engine), size), np.int32)
        self._readers = np.zeros((len(Engine), size), np.int32)

    def read(self, piece: View, engine: Engine, finished: Array) -> None:
        if not self._bytes(self.written, piece).all():
            raise Trap(f"it reads {self._name} that nothing has written, in {piece}")
        self._check(self._bytes(self._writers, piece), finished, piece, "reads", "writing")
        self._bytes(self._readers, piece)[engine] = finished[engine]

    def write(self, piece: View, engine: Engine, finished: Array) -> None:
        writers = self._bytes(self._writers, piece)
        self._check(writers, finished, piece, "writes", "writing")
        self._check(self._bytes(self._readers, piece), finished, piece, "writes", "reading")
        writers[engine] = finished[engine]
        self._bytes(self.written, piece)[...] = True

    def _check(self, users: Array, finished: Array, piece: View, verb: str, other_verb: str) -> None:
        latest = users.max(axis=tuple(range(1, users.ndim)))
        for engine in np.flatnonzero(latest > finished).tolist():
            other = f"{Engine(engine).name.lower()}.{latest[engine]}"
            raise Trap(f"hazard: it {verb} {self._name} {piece} while {other} may still be {other_verb} it")

    def _bytes(self, table: Array, piece: View) -> Array:
        start = piece.address - self._address
        if piece.burst_bytes() == piece.nbytes:
            return table[:, start : start + piece.nbytes]
        return piece.bytes_in(table, self._address)
