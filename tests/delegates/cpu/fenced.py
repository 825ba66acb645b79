"""Runs a graph with every buffer against a page that cannot be touched, so that one byte too far ends the process."""

import ctypes
import mmap

import numpy as np

from pocketgraph.delegates.cpu.plans import FIRST_INPUT

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_NO_ACCESS = 0
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32)
_OPERANDS = ctypes.c_void_p * 13


def _fenced(nbytes, at_end, data=None):
    page = mmap.PAGESIZE
    inside = -(-nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for offset in 0, page + inside:
        assert _mprotect(memory.ctypes.data + offset, page, _NO_ACCESS) == 0
    array = memory[page + (inside - nbytes) * at_end :][:nbytes]
    array[:] = 0xFF if data is None else np.frombuffer(data.tobytes(), np.uint8)
    return array


def run_fenced(delegate, case, at_end):
    """The outputs' bytes. The fence lies right after each buffer, or else right before it."""
    program = delegate.load(case.graph)
    inputs = dict(enumerate(case.inputs, FIRST_INPUT))
    buffers = program.plan.buffers
    arrays = {each.identity: _fenced(each.nbytes, at_end, inputs.get(each.home, each.data)) for each in buffers}

    def address(place):
        return place and arrays[place.buffer.identity].ctypes.data + place.offset

    for step in program.plan.steps:
        kernel, operands = _KERNEL(step.call.address), _OPERANDS(*map(address, step.operands))
        for task in range(step.call.tasks):
            assert kernel(step.call.params, operands, address(step.call.space), task) == 0
    outputs = sorted((each for each in buffers if each.home >= FIRST_INPUT + len(inputs)), key=lambda each: each.home)
    return [arrays[each.identity].tobytes() for each in outputs]
