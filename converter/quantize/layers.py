"""What the quantizer needs to know about nodes: which have weights, and which tensors hold real numbers."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType


def is_float(value: Value) -> bool:
    return value.dtype is DType.FLOAT32


def is_real(value: Value) -> bool:
    """Whether it stands for float32 numbers, however it is stored."""
    return value.type.real.dtype is DType.FLOAT32


def activations(values: Iterable[Value]) -> list[Value]:
    """The float tensors among `values` that are computed as the model runs."""
    return [value for value in values if is_float(value) and not value.is_constant]


def all_activations(graph: Graph) -> list[Value]:
    return activations([*graph.inputs, *(value for node in graph.nodes for value in node.outputs)])


def is_layer(node: Node) -> bool:
    """Whether it is a convolution or a linear layer whose weight and bias are known ahead of time."""
    return (
        isinstance(node.op, ops.Weighted)
        and is_real(node.inputs[0])
        and not node.inputs[0].is_constant
        and all(value.is_constant and value.type.size > 0 for value in node.inputs[1:])
    )


def is_integer_layer(node: Node) -> bool:
    return is_layer(node) and integer.is_integer_layer(node)


def is_depthwise(node: Node) -> bool:
    """Whether each output channel of a layer reads one input channel of several."""
    return groups(node) > 1 and node.inputs[1].shape[-1] == 1


def is_pointwise(node: Node) -> bool:
    """Whether a layer is a linear one, or a convolution that computes what a linear one would."""
    if isinstance(node.op, ops.Conv):
        return node.op == ops.Conv(clamp=node.op.clamp) and node.inputs[1].shape[1:3] == (1, 1)
    return isinstance(node.op, ops.Linear)


def groups(node: Node) -> int:
    return node.op.groups if isinstance(node.op, ops.Weighted) else 1


def is_embedding(node: Node) -> bool:
    if node.op != ops.Gather(0):
        return False
    table = node.inputs[0]
    return table.is_constant and is_real(table) and table.type.rank == 2


def has_statistics(node: Node) -> bool:
    """Whether it is a batch norm that has seen data."""
    if not isinstance(node.op, ops.BatchNorm) or not all(value.is_constant for value in node.inputs[1:]):
        return False
    mean, variance = (value.real for value in node.inputs[3:])
    return bool(variance.any()) and not ((mean == 0) & (variance == 1)).all()


def weight_positions(node: Node) -> tuple[int, ...]:
    """Which of the node's inputs are constant matrices or filters, with one output channel to each row."""
    candidates = (0,) if is_embedding(node) else node.op.weight_inputs
    return tuple(i for i in candidates if node.inputs[i].is_constant and is_real(node.inputs[i]))


def moved(node: Node) -> tuple[Value, ...]:
    """The inputs whose elements reach the output unchanged. Empty for an op that computes."""
    return node.inputs[node.op.moved_inputs]


def channel_count(value: Value) -> int:
    """The size of the last axis, or 1 where that is not a fixed, modest number."""
    size = value.shape[-1] if value.shape else 1
    return size if isinstance(size, int) and 0 < size <= 1 << 16 else 1


def rearranges(node: Node) -> bool:
    """Whether it only moves elements about, so that nothing is gained by doing that in integers."""
    return bool(moved(node)) and not isinstance(node.op, ops.MaxPool | ops.Resize)


def all_nodes(model: Model) -> list[Node]:
    return [node for entry in model.entries for node in entry.graph.walk()]


def is_quantized(model: Model) -> bool:
    """Whether it has layers, and they all compute in integers already."""
    layers = list(filter(is_layer, all_nodes(model)))
    return bool(layers) and all(map(is_integer_layer, layers))


def shared_constants(model: Model) -> set[Value]:
    """Those that several nodes read."""
    uses = Counter(value for node in all_nodes(model) for value in node.inputs if value.is_constant)
    return {value for value, count in uses.items() if count > 1}


def with_graph(model: Model, graph: Graph) -> Model:
    """The model with another graph for its first entry point."""
    return replace(model, entries=(model.entry().with_graph(graph), *model.entries[1:]))
