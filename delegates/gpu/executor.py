"""Binds a lowered graph to a device: plans its arena, uploads its constants once, and queues its kernels."""

from __future__ import annotations

import ctypes
import struct
import time
from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from pocketgraph.delegates.gpu import programs
from pocketgraph.delegates.gpu.lowering import Argument, Constant, Fault, Launch, Lowering, Scratch, table
from pocketgraph.delegates.gpu.opencl import Buffer, Context, Kernel, OpenClError, Queue
from pocketgraph.runtime.delegate import Program, Timing
from pocketgraph.runtime.planner import arena_bytes, plan_memory
from pocketgraph.schema.errors import Error
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import Array

_NULL_BUFFER = bytes(ctypes.c_void_p())
_NO_FAULT = np.array([0xFFFFFFFF], np.uint32)


class Memory:
    """A device's memory, with the weights that are in it already."""

    def __init__(self, context: Context) -> None:
        self.context, self._queue = context, Queue(context)
        self._weights: WeakKeyDictionary[Value, dict[Hashable, Buffer]] = WeakKeyDictionary()

    def allocate(self, size: int) -> Buffer:
        device = self.context.device
        if size > device.max_buffer_bytes:
            raise OpenClError(
                f"it needs a buffer of {size:,} bytes, and {device.name} allows {device.max_buffer_bytes:,}"
            )
        return self.context.buffer(size)

    def upload(self, constant: Constant) -> Buffer:
        known = {} if constant.owner is None else self._weights.setdefault(constant.owner, {})
        if constant.key not in known:
            array = np.ascontiguousarray(constant.make())
            buffer = self.allocate(array.nbytes)
            self._queue.write(buffer, array.ctypes.data, array.nbytes)
            self._queue.finish()  # Other queues will read it.
            known[constant.key] = buffer
        return known[constant.key]


class GpuProgram(Program):
    def __init__(self, lowering: Lowering, memory: Memory, share_arena: bool = True) -> None:
        """Without `share_arena` each tensor has a buffer to itself, so that a checker sees any access outside it."""
        self._memory, self._queue = memory, Queue(memory.context)
        inputs, outputs = (
            [lowering.read(v).memory for v in vs] for vs in (lowering.graph.inputs, lowering.graph.outputs)
        )
        launches = [launch for step in lowering.steps for launch in step.launches]
        lifetimes = _lifetimes([inputs, *(launch.arguments for launch in launches), outputs])
        self._buffers: dict[Scratch | Constant, Buffer] = {}
        self.arena_bytes = 0
        if share_arena:
            self._place(lifetimes)
        self._faults: list[str] = []
        self._first_fault = self._memory.upload(table(_NO_FAULT, np.uint32))
        self._inputs, self._outputs = list(map(self._buffer, inputs)), list(map(self._buffer, outputs))
        self._steps = [(step, [self._bind(launch) for launch in step.launches]) for step in lowering.steps]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> None:
        self._begin(inputs)
        for _, kernels in self._steps:
            for kernel in kernels:
                self._queue.launch(kernel)
        self._end(outputs)

    def profile(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> list[Timing]:
        """It waits after each step, so the times sum to more than a run takes."""
        self._begin(inputs)
        timings = []
        for step, kernels in self._steps:
            start = time.perf_counter()
            for kernel in kernels:
                self._queue.launch(kernel)
            self._queue.finish()
            names = "+".join(dict.fromkeys(launch.kernel.name for launch in step.launches))
            timings.append(Timing(tuple(step.nodes), time.perf_counter() - start, names))
        self._end(outputs)
        return timings

    def _begin(self, inputs: Sequence[Array]) -> None:
        for buffer, array in zip(self._inputs, inputs, strict=True):
            self._queue.write(buffer, array.ctypes.data, array.nbytes)

    def _end(self, outputs: Sequence[Array]) -> None:
        for buffer, array in zip(self._outputs, outputs, strict=True):
            self._queue.read(buffer, array.ctypes.data, array.nbytes)
        if self._faults:
            first = _NO_FAULT.copy()
            self._queue.read(self._first_fault, first.ctypes.data, first.nbytes)
            if first != _NO_FAULT:
                self._queue.write(self._first_fault, _NO_FAULT.ctypes.data, _NO_FAULT.nbytes)
                raise Error(self._faults[first[0]])

    def _place(self, lifetimes: dict[Scratch, tuple[int, int]]) -> None:
        requests = [(start, end, part.nbytes) for part, (start, end) in lifetimes.items()]
        offsets = plan_memory(requests, alignment=max(self._memory.context.device.alignment, 16))
        self.arena_bytes = arena_bytes(requests, offsets)
        arena = self._memory.allocate(max(self.arena_bytes, 1))
        self._buffers.update({part: arena.region(at, part.nbytes) for part, at in zip(lifetimes, offsets, strict=True)})

    def _buffer(self, part: Scratch | Constant) -> Buffer:
        if part not in self._buffers:
            self._buffers[part] = (
                self._memory.upload(part) if isinstance(part, Constant) else self._memory.allocate(part.nbytes)
            )
        return self._buffers[part]

    def _bind(self, launch: Launch) -> Kernel:
        program = programs.program(self._memory.context, launch.kernel.files, launch.kernel.defines)
        arguments = [value for argument in launch.arguments for value in self._values(argument)]
        return Kernel(program, launch.kernel.name, arguments, launch.items)

    def _values(self, argument: Argument) -> list[Buffer | bytes]:
        if isinstance(argument, Scratch | Constant):
            return [self._buffer(argument)]
        if isinstance(argument, Fault):
            if not argument.message:
                return [_NULL_BUFFER, struct.pack("I", 0)]
            self._faults.append(argument.message)
            return [self._first_fault, struct.pack("I", len(self._faults) - 1)]
        if argument is None:
            return [_NULL_BUFFER]
        return [struct.pack("i", argument) if isinstance(argument, int) else bytes(argument)]


def _lifetimes(moments: Sequence[Sequence[Argument]]) -> dict[Scratch, tuple[int, int]]:
    """From the first moment that names each part of the arena to after the last."""
    found: dict[Scratch, tuple[int, int]] = {}
    for moment, arguments in enumerate(moments):
        for part in arguments:
            if isinstance(part, Scratch):
                found[part] = found.get(part, (moment,))[0], moment + 1
    return found
