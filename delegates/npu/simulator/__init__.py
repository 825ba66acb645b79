"""Executes an instruction stream on two byte arrays. It never sees the graph."""

from collections.abc import Mapping

import numpy as np

from pocketgraph.delegates.npu.executable import Contents, Executable, Segment
from pocketgraph.delegates.npu.isa import DecodeWeights, LoadRows, Store, Transfer
from pocketgraph.delegates.npu.simulator.arithmetic import RESULTS, checked_indices
from pocketgraph.delegates.npu.simulator.traps import check_form, check_order
from pocketgraph.delegates.npu.view import View, pieces
from pocketgraph.schema.types import Array


class Simulator:
    """A chip with a program in it. Making one raises `Trap` if the stream is unsafe.

    Once no hazard is left uncovered, every order that the waits allow gives the same bytes: `run` takes the stream's.
    """

    def __init__(self, executable: Executable, checked: bool = False) -> None:
        """`checked` says that the stream has passed the traps already, as one that was verified has."""
        if not checked:
            check_order(executable, check_form(executable))
        self._operations = executable.operations
        self._outputs = [segment for segment in executable.segments if segment.contents is Contents.OUTPUT]
        self._sram = np.zeros(executable.machine.sram_bytes, np.uint8)
        self._dram = np.zeros(executable.dram_bytes, np.uint8)

    def write(self, contents: Mapping[Segment, Array]) -> None:
        """What the host does before a run: put arrays in DRAM."""
        for segment, array in contents.items():
            self._bytes(segment)[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def run(self) -> dict[Segment, Array]:
        """The bytes of each output, valid until the next run."""
        with np.errstate(all="ignore"):
            for operation in self._operations:
                if isinstance(operation, Store):
                    _write(self._dram, operation.target, self._read(operation.source))
                elif isinstance(operation, Transfer):
                    _write(self._sram, operation.target, self._loaded(operation))
                else:
                    _write(self._sram, operation.target, RESULTS[type(operation)](operation, self._read))
        return {segment: self._bytes(segment) for segment in self._outputs}

    def _loaded(self, load: Transfer) -> Array:
        source = _array(self._dram, load.source)
        if isinstance(load, LoadRows):
            return source[:, 0].take(checked_indices(load, self._read(load.indices), len(source))[..., 0], axis=0)
        if isinstance(load, DecodeWeights):
            return load.codec.unpack(source.ravel().view(np.uint8), load.target.size).view(load.target.element.numpy)
        return source

    def _bytes(self, segment: Segment) -> Array:
        return self._dram[segment.address : segment.address + segment.size]

    def _read(self, view: View) -> Array:
        parts = [_array(self._sram, piece.view) for piece in pieces(view)]
        return np.concatenate(parts) if parts else np.zeros(view.shape, view.element.numpy)


def _array(memory: Array, piece: View) -> Array:
    return np.ndarray(piece.shape, piece.element.numpy, memory, piece.address, piece.strides)


def _write(memory: Array, view: View, elements: Array) -> None:
    elements, row = np.broadcast_to(elements, view.shape), 0
    for piece, *_ in pieces(view):
        _array(memory, piece)[...] = elements[row : row + piece.shape[0]]
        row += piece.shape[0]
