"""The CPU: libpocketgraph, in `native/`, and Python as its client.

The names here load on first use, since running a file that has a stored program needs none of the op definitions.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_HOMES = {"CpuDelegate": "delegate", "supported_ops": "support", "usable_kernel_sets": "library"}

__all__ = ["CpuDelegate", "supported_ops", "usable_kernel_sets"]

if TYPE_CHECKING:
    from pocketgraph.delegates.cpu.delegate import CpuDelegate
    from pocketgraph.delegates.cpu.library import usable_kernel_sets
    from pocketgraph.delegates.cpu.support import supported_ops
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
