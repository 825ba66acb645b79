"""Runs a graph with every buffer against a page that cannot be touched, so that one byte too far ends the process."""

import ctypes
import mmap

import numpy as np

from pocketgraph.delegates.cpu import rules
from pocketgraph.delegates.cpu.calls import Home

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_NO_ACCESS = 0


def _fenced(nbytes, at_end, data=None):
    page = mmap.PAGESIZE
    inside = -(-nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for offset in 0, page + inside:
        assert _mprotect(memory.ctypes.data + offset, page, _NO_ACCESS) == 0
    array = memory[page + (inside - nbytes) * at_end :][:nbytes]
    array[:] = 0xFF if data is None else np.frombuffer(data.tobytes(), np.uint8)
    return array


def run_fenced(native, case, target, at_end):
    """The outputs' bytes. The fence lies right after each buffer, or else right before it."""
    calls = rules.lower(case.graph, target).calls
    used = [buffer for call in calls for buffer in (call.space, *(x.buffer for x in call.operands if x)) if buffer]
    buffers = sorted(dict.fromkeys(used), key=lambda buffer: buffer.home is Home.CONSTANT)
    contents = [case.inputs[buffer.position] if buffer.home is Home.INPUT else buffer.data for buffer in buffers]
    arrays = {buffer: _fenced(buffer.nbytes, at_end, data) for buffer, data in zip(buffers, contents, strict=True)}
    variables = tuple(array for buffer, array in arrays.items() if buffer.home is not Home.CONSTANT)
    constants = tuple(arrays.values())[len(variables) :]

    def described(call):
        operands = tuple(x and (buffers.index(x.buffer), x.offset) for x in call.operands)
        return call.kernel, bytes(call.params), operands, call.space and (buffers.index(call.space), 0), call.shared

    sizes = tuple(array.size for array in variables)
    program = native.make_program(
        target.kernels.name, tuple(map(described, calls)), 0, sizes, constants, target.threads
    )
    assert native.run(program, native.make_pool(target.threads), variables) is None
    outputs = sorted((buffer for buffer in buffers if buffer.home is Home.OUTPUT), key=lambda buffer: buffer.position)
    return [arrays[buffer].tobytes() for buffer in outputs]
