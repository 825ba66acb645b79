"""What every use of the C library needs: the choice of kernels, the limits, and its failures as errors."""

import functools
import os
from pathlib import Path

from pocketgraph.delegates.cpu import _native
from pocketgraph.schema import limits
from pocketgraph.schema.errors import Error, printable, quoted

NATIVE = (Path(__file__).parent / "native").resolve()
"""The library's source."""

BAD_ARGUMENT, _UNSUPPORTED = 1, 4
"""Of `pg_status`."""
_LIMIT_NAMES = {"max_tensor_bytes": limits.TENSOR_BYTES, "max_loop_trips": limits.LOOP_TRIPS}


class Unsupported(Error):
    """The model is sound, but the library has no kernel for it, or none at these sizes."""


@functools.cache
def usable_kernel_sets() -> tuple[str, ...]:
    """The values of `POCKETGRAPH_ISA` that this build can run on this processor, slowest first."""
    return tuple(_native.usable_sets())


def known_kernel_sets() -> tuple[str, ...]:
    """Those of any processor, for the C export."""
    return tuple(_native.known_sets())


def host_kernel_set() -> str:
    usable = usable_kernel_sets()
    name = os.environ.get("POCKETGRAPH_ISA") or usable[-1]
    if name not in usable:
        raise Error(f"POCKETGRAPH_ISA is {quoted(name)}, but this machine runs only {', '.join(usable)}; unset it")
    return name


def current_limits() -> tuple[int, int]:
    """To the library, 0 would mean its default."""
    tensor_bytes, trips = (min(max(limit.value, 1), 2**63 - 1) for limit in _LIMIT_NAMES.values())
    return tensor_bytes, trips


def as_error(failure: _native.Failure) -> Error:
    """In Python a limit is an environment variable, and a node with no kernel can run in NumPy."""
    status, message = failure.args
    for option, limit in _LIMIT_NAMES.items():
        message = message.replace(f"raise {option}", f"raise {limit.variable}")
    if status == _UNSUPPORTED:
        return Unsupported(printable(message.removesuffix("; run it from Python")))
    return Error(printable(message))
