"""Tries the devices of one OpenCL library. `drivers` runs this in a child process, since some drivers crash or hang.

It takes the library's path, how many devices to skip, and whether a device that is really a CPU will do. It reports
before and after each trial, and stops at the first device that works.
"""

from __future__ import annotations

import ctypes
import sys

from pocketgraph.delegates.gpu.opencl import Context, Device, Kernel, Library, OpenClError, Queue
from pocketgraph.devices.child import report

# Integer results are exact only where floats round to the nearest, ties to even; some older mobile GPUs truncate.
# The last product is a tie, of which truncation takes the odd side.
_SOURCE = """
kernel void trial(global float* x) {
    if (get_global_id(0) == 0) vstore4(rint(vload4(0, x) * 1.5f), 0, x);
}
"""
_GIVEN, _EXPECTED = (1, 3, -7, 2**23 + 1), [2, 4, -10, 3 * 2**22 + 2]


def _trial(library: Library, device: Device) -> None:
    context = Context(library, device)
    values = (ctypes.c_float * 4)(*_GIVEN)
    queue, buffer = Queue(context), context.buffer(ctypes.sizeof(values))
    kernel = Kernel(context.compile(_SOURCE), "trial", [buffer], 1)
    queue.write(buffer, ctypes.addressof(values), ctypes.sizeof(values))
    queue.launch(kernel)
    queue.read(buffer, ctypes.addressof(values), ctypes.sizeof(values))
    if list(values) != _EXPECTED:
        raise OpenClError(f"{device.name} gives a wrong answer to a test kernel")


def main(path: str, skip: int, allow_cpu: bool) -> None:
    try:
        library = Library(path)
        devices = library.devices()
        if not devices:
            raise OpenClError("lists no device")
    except OpenClError as error:
        report(problem=str(error))
        return
    for index, device in sorted(enumerate(devices), key=lambda pair: pair[1].is_cpu)[skip:]:
        identity = {"index": index, "device": device.name, "is_cpu": device.is_cpu, "driver": device.driver}
        if device.is_cpu and not allow_cpu:
            advice = "to use it, name gpu in --delegate"
            report(**identity, problem=f"the OpenCL device {device.name} is really a CPU; {advice}")
            continue
        report(**identity, problem=None)
        try:
            _trial(library, device)
        except OpenClError as error:
            report(**identity, problem=str(error))
        else:
            report(**identity, problem="")
            return


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True")
