"""The part of OpenCL 1.2 that the delegate uses, bound with ctypes.

Each object releases its handle when it is collected, and keeps alive the objects that the handle depends on.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from pocketgraph.schema.errors import Error

# Parameters: p is a pointer or handle, u a cl_uint, b a cl_bitfield and z a size_t. A function whose name begins with
# clCreate returns a handle, and takes a pointer to its status last; the others return their status.
_TYPES = {"p": c_void_p, "u": c_uint32, "b": c_uint64, "z": c_size_t}
_SIGNATURES = {
    "clGetPlatformIDs": "upp",
    "clGetPlatformInfo": "puzpp",
    "clGetDeviceIDs": "pbupp",
    "clGetDeviceInfo": "puzpp",
    "clCreateContext": "puppp",
    "clCreateCommandQueue": "ppb",
    "clCreateBuffer": "pbzp",
    "clCreateSubBuffer": "pbup",
    "clCreateProgramWithSource": "pupp",
    "clCreateProgramWithBinary": "pupppp",
    "clBuildProgram": "pupppp",
    "clGetProgramBuildInfo": "ppuzpp",
    "clGetProgramInfo": "puzpp",
    "clCreateKernel": "pp",
    "clSetKernelArg": "puzp",
    "clEnqueueNDRangeKernel": "ppupppupp",
    "clEnqueueReadBuffer": "ppuzzpupp",
    "clEnqueueWriteBuffer": "ppuzzpupp",
    "clFinish": "p",
    **{f"clRelease{kind}": "p" for kind in ("Context", "CommandQueue", "MemObject", "Program", "Kernel")},
}
_STATUS_NAMES = {
    -2: "the device is not available",
    -3: "the driver has no compiler",
    -4: "out of device memory",
    -5: "out of resources",
    -6: "out of host memory",
    -42: "invalid binary",
    -54: "the kernel needs more registers than a group of work items has",
    -61: "invalid buffer size",
}
BUILD_OPTIONS = "-cl-std=CL1.2 -w"  # Some drivers print their count of warnings on standard error.
_DEVICE_TYPE_CPU, _DEVICE_TYPE_ALL = 2, 0xFFFFFFFF
_PLATFORM_NAME, _PLATFORM_VERSION = 0x0902, 0x0901
_DEVICE_TYPE, _DEVICE_MAX_MEM_ALLOC_SIZE, _DEVICE_MEM_BASE_ADDR_ALIGN = 0x1000, 0x1010, 0x1019
_DEVICE_NAME, _DRIVER_VERSION, _DEVICE_VERSION = 0x102B, 0x102D, 0x102F
_MEM_READ_WRITE, _BUFFER_CREATE_TYPE_REGION = 1, 0x1220
_PROGRAM_BINARY_SIZES, _PROGRAM_BINARIES, _PROGRAM_BUILD_LOG = 0x1165, 0x1166, 0x1183


class OpenClError(Error):
    """The driver is missing, or refused a call."""


@dataclass(frozen=True)
class Device:
    handle: int
    name: str
    driver: str  # The platform and every version, which together decide whether a compiled program still serves.
    is_cpu: bool
    max_buffer_bytes: int
    alignment: int  # Of a sub-buffer's start, in bytes.


class Library:
    """A driver, or a loader of installed drivers. The empty path means one that was preloaded into this process."""

    def __init__(self, path: str) -> None:
        self._process = os.getpid()
        try:
            library = ctypes.CDLL(path or None)
            self._functions = {name: _bind(library, name) for name in _SIGNATURES}
        except (OSError, AttributeError) as error:
            raise OpenClError(str(error)) from None

    def call(self, name: str, *arguments: Any) -> None:
        _check(name, self._function(name)(*arguments))

    def create(self, name: str, *arguments: Any) -> int:
        status = c_int32()
        handle: int = self._function(name)(*arguments, byref(status))
        _check(name, status.value)
        return handle

    def text(self, name: str, *arguments: Any) -> str:
        size = c_size_t()
        self.call(name, *arguments, 0, None, byref(size))
        value = ctypes.create_string_buffer(size.value + 1)
        self.call(name, *arguments, size.value, value, None)
        return value.value.decode(errors="replace").strip()

    def number(self, kind: type[c_uint32 | c_uint64 | c_size_t], name: str, *arguments: Any) -> int:
        value = kind()
        self.call(name, *arguments, ctypes.sizeof(value), byref(value), None)
        return value.value

    def devices(self) -> list[Device]:
        return [
            self._describe(platform, device)
            for platform in self._handles("clGetPlatformIDs")
            for device in self._handles("clGetDeviceIDs", platform, _DEVICE_TYPE_ALL)
        ]

    def _function(self, name: str) -> Any:
        if os.getpid() != self._process:  # The driver's threads are gone, and a call would wait for them for ever.
            raise OpenClError("OpenCL does not work after a fork; start worker processes with the spawn method")
        return self._functions[name]

    def _handles(self, name: str, *arguments: Any) -> list[int]:
        """Drivers report an empty list as an error."""
        count = c_uint32()
        if self._functions[name](*arguments, 0, None, byref(count)) != 0 or count.value == 0:
            return []
        handles = (c_void_p * count.value)()
        self.call(name, *arguments, count.value, handles, None)
        return list(handles)

    def _describe(self, platform: int, device: int) -> Device:
        versions = [self.text("clGetPlatformInfo", platform, key) for key in (_PLATFORM_NAME, _PLATFORM_VERSION)]
        versions += [self.text("clGetDeviceInfo", device, key) for key in (_DEVICE_VERSION, _DRIVER_VERSION)]
        return Device(
            handle=device,
            name=self.text("clGetDeviceInfo", device, _DEVICE_NAME),
            driver="; ".join(versions),
            is_cpu=bool(self.number(c_uint64, "clGetDeviceInfo", device, _DEVICE_TYPE) & _DEVICE_TYPE_CPU),
            max_buffer_bytes=self.number(c_uint64, "clGetDeviceInfo", device, _DEVICE_MAX_MEM_ALLOC_SIZE),
            alignment=self.number(c_uint32, "clGetDeviceInfo", device, _DEVICE_MEM_BASE_ADDR_ALIGN) // 8,
        )


class _Object:
    def __init__(self, library: Library, kind: str, handle: int, parent: _Object | None = None) -> None:
        self.library, self.handle = library, handle
        # At exit the driver may be gone already, and the system frees everything anyway.
        weakref.finalize(self, _release, library, kind, handle, parent).atexit = False


class Context(_Object):
    def __init__(self, library: Library, device: Device) -> None:
        handle = library.create("clCreateContext", None, 1, byref(c_void_p(device.handle)), None, None)
        super().__init__(library, "Context", handle)
        self.device = device

    def buffer(self, size: int) -> Buffer:
        handle = self.library.create("clCreateBuffer", self.handle, _MEM_READ_WRITE, size, None)
        return Buffer(self.library, "MemObject", handle, self)

    def compile(self, source: str) -> Program:
        text = c_char_p(source.encode())
        return Program(self, self.library.create("clCreateProgramWithSource", self.handle, 1, byref(text), None))

    def load_binary(self, binary: bytes) -> Program:
        arguments = byref(c_void_p(self.device.handle)), byref(c_size_t(len(binary))), byref(c_char_p(binary))
        return Program(self, self.library.create("clCreateProgramWithBinary", self.handle, 1, *arguments, None))


class Buffer(_Object):
    def region(self, offset: int, size: int) -> Buffer:
        region = (c_size_t * 2)(offset, size)
        handle = self.library.create("clCreateSubBuffer", self.handle, 0, _BUFFER_CREATE_TYPE_REGION, region)
        return Buffer(self.library, "MemObject", handle, self)


class Program(_Object):
    def __init__(self, context: Context, handle: int) -> None:
        super().__init__(context.library, "Program", handle, context)
        self.device = context.device
        try:
            self.library.call("clBuildProgram", handle, 0, None, BUILD_OPTIONS.encode(), None, None)
        except OpenClError as error:
            log: list[str] = []
            with contextlib.suppress(OpenClError):
                query = handle, self.device.handle, _PROGRAM_BUILD_LOG
                log = self.library.text("clGetProgramBuildInfo", *query).splitlines()
            cause = next((line for line in log if "error" in line.lower()), log[0] if log else str(error))
            raise OpenClError(f"{self.device.name} cannot compile: {cause}") from None

    def binary(self) -> bytes:
        size = self.library.number(c_size_t, "clGetProgramInfo", self.handle, _PROGRAM_BINARY_SIZES)
        binary = ctypes.create_string_buffer(size)
        pointer = ctypes.cast(binary, c_void_p)
        self.library.call(
            "clGetProgramInfo", self.handle, _PROGRAM_BINARIES, ctypes.sizeof(pointer), byref(pointer), None
        )
        return binary.raw


class Kernel(_Object):
    """A kernel with its arguments bound (buffers, or the bytes of values), to run over at least `items` work items."""

    # As in kernels/common.cl. A whole number of waves on Mali and Adreno; and one size is one compilation on PoCL.
    GROUP_SIZE = 64

    def __init__(self, program: Program, name: str, arguments: Sequence[Buffer | bytes], items: int) -> None:
        library = program.library
        super().__init__(library, "Kernel", library.create("clCreateKernel", program.handle, name.encode()), program)
        self._arguments = arguments  # OpenCL does not keep them alive.
        for index, argument in enumerate(arguments):
            value = bytes(c_void_p(argument.handle)) if isinstance(argument, Buffer) else argument
            library.call("clSetKernelArg", self.handle, index, len(value), value)
        self.sizes = byref(c_size_t(items + -items % self.GROUP_SIZE)), byref(c_size_t(self.GROUP_SIZE))


class Queue(_Object):
    """Runs commands in order. `write` and `read` return when their copy is done."""

    def __init__(self, context: Context) -> None:
        handle = context.library.create("clCreateCommandQueue", context.handle, context.device.handle, 0)
        super().__init__(context.library, "CommandQueue", handle, context)

    def write(self, buffer: Buffer, address: int, size: int) -> None:
        self.library.call("clEnqueueWriteBuffer", self.handle, buffer.handle, True, 0, size, address, 0, None, None)

    def read(self, buffer: Buffer, address: int, size: int) -> None:
        self.library.call("clEnqueueReadBuffer", self.handle, buffer.handle, True, 0, size, address, 0, None, None)

    def launch(self, kernel: Kernel) -> None:
        self.library.call("clEnqueueNDRangeKernel", self.handle, kernel.handle, 1, None, *kernel.sizes, 0, None, None)

    def finish(self) -> None:
        self.library.call("clFinish", self.handle)


def _bind(library: ctypes.CDLL, name: str) -> Any:
    if hasattr(library, "loadOpenCLPointer"):  # A Pixel's driver hands out its functions by name, once enabled.
        library.enableOpenCL()
        library.loadOpenCLPointer.restype = c_void_p
        address = library.loadOpenCLPointer(name.encode())
    else:
        address = ctypes.cast(getattr(library, name), c_void_p).value
    if not address:
        raise OSError(f"the driver has no {name}")
    parameters = [_TYPES[letter] for letter in _SIGNATURES[name]]
    if name.startswith("clCreate"):
        return ctypes.CFUNCTYPE(c_void_p, *parameters, c_void_p)(address)
    return ctypes.CFUNCTYPE(c_int32, *parameters)(address)


def _check(name: str, status: int) -> None:
    if status != 0:
        raise OpenClError(f"{name} failed: {_STATUS_NAMES.get(status, f'OpenCL status {status}')}")


def _release(library: Library, kind: str, handle: int, parent: _Object | None) -> None:
    """Takes `parent` only so that it outlives the handle."""
    with contextlib.suppress(OpenClError):
        library.call(f"clRelease{kind}", handle)
