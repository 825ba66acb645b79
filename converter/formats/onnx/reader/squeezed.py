"""A rank cannot depend on a size. So a model that squeezes a free size takes only the inputs that make that size 1."""

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Mapping

from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.errors import Error, Notice, quoted
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.specialize import specialize

SETTLE = "fix the sizes with --input-shape, or give bounds there that rule 1 out"


def narrowed(graph: Graph, squeezed: Mapping[Dim, str]) -> Graph:
    """`squeezed` holds the sizes that the import took for 1, each with the name of the node that drops it."""
    sizes: dict[str, Dim] = {}
    for size, node in squeezed.items():
        if (size := dims.substitute(size, sizes)) == 1:
            continue
        problem = f"the rank of {quoted(node)} depends on {' and '.join(sorted(map(str, dims.symbols([size]))))}"
        if not (fitting := _making_one(size)):
            raise Error(f"{problem}; {SETTLE}")
        (free,) = dims.symbols([size])
        sizes[free.name] = dims.symbol(free.name, fitting[0], fitting[-1])
        taken = f"= {fitting[0]}" if len(fitting) == 1 else f"from {fitting[0]} to {fitting[-1]}"
        message = f"{problem}, so the model takes only {free} {taken}; for others, give the sizes with --input-shape"
        warnings.warn(message, Notice, stacklevel=1)
    return specialize(graph, sizes)


def _making_one(size: Dim) -> range:
    """The values of its one symbol at which a size is 1. They are found only if the size grows with the symbol."""
    if len(symbols := dims.symbols([size])) != 1:
        return range(0)
    (free,) = symbols
    values = range(free.low, free.high + 1)

    def size_at(value: int) -> int:
        return int(dims.substitute(size, {free.name: value}))

    fitting = values[bisect_left(values, 1, key=size_at) : bisect_right(values, 1, key=size_at)]
    return fitting if fitting and size_at(fitting[0]) == size_at(fitting[-1]) == 1 else range(0)
