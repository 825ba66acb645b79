"""The GPU delegate, on OpenCL 1.2.

`rules` lowers a partition to launches of the kernels in kernels/, and `executor` runs them on the device that `drivers`
found. The child process that tries a driver imports this package, so it loads the rest only on use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pocketgraph.delegates.gpu.delegate import GpuDelegate

__all__ = ["GpuDelegate", "supported_ops"]


def supported_ops() -> frozenset[str]:
    from pocketgraph.delegates.gpu.rules import BY_PARTS, RULES
    from pocketgraph.schema.decomposition import with_compounds

    return with_compounds([*RULES, *BY_PARTS])


def __getattr__(name: str) -> Any:
    if name != "GpuDelegate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pocketgraph.delegates.gpu.delegate import GpuDelegate

    return GpuDelegate
