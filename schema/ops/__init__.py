"""The ops, each defined once: attributes, nature, type rule and NumPy reference. `op.Op` says how.

Whatever a family's module defines is a name of this package, so a new op needs no line here.
"""

# ruff: noqa: F403
from pocketgraph.schema.op import *
from pocketgraph.schema.op import OPS
from pocketgraph.schema.ops.chance import *
from pocketgraph.schema.ops.control import *
from pocketgraph.schema.ops.conversion import *
from pocketgraph.schema.ops.counting import *
from pocketgraph.schema.ops.decoding import *
from pocketgraph.schema.ops.dense import *
from pocketgraph.schema.ops.elementwise import *
from pocketgraph.schema.ops.families import *
from pocketgraph.schema.ops.indexing import *
from pocketgraph.schema.ops.movement import *
from pocketgraph.schema.ops.recurrent import *
from pocketgraph.schema.ops.reduction import *
from pocketgraph.schema.ops.signal import *
from pocketgraph.schema.ops.spatial import *

NAMES: tuple[str, ...] = tuple(name for op in OPS.values() for name in op.names())
"""Every value that `Op.name` takes."""
