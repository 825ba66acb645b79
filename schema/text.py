"""Other names for `Graph.text` and `Op.stated_attributes`."""

from pocketgraph.schema.graph import Graph
from pocketgraph.schema.op import Op

format_graph = Graph.text


def format_attributes(op: Op) -> list[str]:
    return op.stated_attributes
