"""The exact arithmetic of integer ops under `fixed` rounding. Ops without a kernel here use those of `integer.py`."""

from pocketgraph.schema import ops
from pocketgraph.schema.integer import Kernel

KERNELS: dict[type[ops.Op], Kernel] = {}
