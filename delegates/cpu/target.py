"""What a graph is lowered for: a kernel set, a count of threads and a size of cache."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from pocketgraph.delegates.cpu import _native
from pocketgraph.schema.errors import Error, quoted
from pocketgraph.schema.records import record
from pocketgraph.schema.types import Rounding

_CACHE_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
_USUAL_CACHE_BYTES = 512 << 10


@record
class KernelSet:
    """The facts of a header in `native/isa/` that packing follows from."""

    name: str
    lanes: int
    panel: int
    """Vectors across a matrix tile."""
    dot: int = 0
    """Bytes that a dot-product instruction sums into a lane; 0 if int8 is multiplied as pairs of int16."""
    dot_offset: int = 0
    """What is added to activations for that instruction."""

    @property
    def tiling(self) -> tuple[int, int, int]:
        return self.lanes, self.panel, self.dot

    @property
    def has_vnni(self) -> bool:
        """Whether a step of int16 pairs is one instruction. Elsewhere it is two."""
        return self.dot_offset != 0

    @property
    def columns(self) -> int:
        return self.lanes * self.panel


KERNEL_SETS = {
    kernels.name: kernels
    for kernels in (
        KernelSet("portable", lanes=1, panel=4),
        KernelSet("avx2", lanes=8, panel=2),
        KernelSet("avxvnni", lanes=8, panel=2, dot=4, dot_offset=128),
        KernelSet("avx512", lanes=16, panel=4),
        KernelSet("avx512vnni", lanes=16, panel=4, dot=4, dot_offset=128),
        KernelSet("neon", lanes=4, panel=4),
        KernelSet("dotprod", lanes=4, panel=4, dot=4),
        KernelSet("i8mm", lanes=4, panel=4, dot=8),
    )
}


@record
class Target:
    kernels: KernelSet
    threads: int = 1
    cache_bytes: int = _USUAL_CACHE_BYTES
    """One core's second-level cache. Strips and chunks, and so working space, are sized by it."""
    rounding: Rounding = Rounding.FLOAT32
    shared_cycles: int = 12_000
    """Below about this much work, handing out tasks and moving data between cores costs more than it saves."""
    lean: bool = False
    """Whether int8 layers should take little memory and code rather than little time, as on a microcontroller."""


def usable_kernel_sets() -> tuple[str, ...]:
    """The values of `POCKETGRAPH_ISA` that this build can run on this processor, slowest first."""
    return tuple(_native.kernel_sets())


def host_kernel_set() -> KernelSet:
    usable = usable_kernel_sets()
    name = os.environ.get("POCKETGRAPH_ISA") or usable[-1]
    if name not in usable:
        raise Error(f"POCKETGRAPH_ISA is {quoted(name)}, but this machine runs only {', '.join(usable)}; unset it")
    return KERNEL_SETS[name]


@functools.cache
def host_cache_bytes() -> int:
    """A cache of more than 2 MiB is shared between cores, so no more is counted on."""
    try:
        return min(max(int(_CACHE_SIZE.read_text().strip().removesuffix("K")) << 10, 256 << 10), 2 << 20)
    except (OSError, ValueError):
        return _USUAL_CACHE_BYTES
