"""From a graph of ops to a network of layers."""

from collections.abc import Callable
from typing import Any

from pocketgraph.delegates.npu.compiler.lowering import joining, movement, spatial, vector
from pocketgraph.delegates.npu.compiler.lowering.state import Lowering
from pocketgraph.delegates.npu.compiler.network import Layer, Network, Storage
from pocketgraph.delegates.npu.compiler.settings import Settings
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error, located
from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.types import Rounding

LOWERINGS: dict[type[ops.Op], Callable[[Lowering, Node[Any], Any], Layer | None]] = {
    ops.Conv: spatial.conv,
    ops.Linear: spatial.linear,
    ops.Matmul: spatial.matmul,
    ops.MaxPool: spatial.max_pool,
    ops.AveragePool: spatial.average_pool,
    ops.Unary: vector.lookup,
    ops.Clamp: vector.lookup,
    ops.LeakyRelu: vector.lookup,
    ops.Quantize: vector.requantize,
    ops.Binary: vector.binary,
    ops.Reduce: vector.reduce,
    ops.Softmax: vector.softmax,
    ops.LayerNorm: vector.norm,
    ops.RmsNorm: vector.norm,
    ops.Reshape: movement.reshape,
    ops.Reinterpret: movement.reshape,
    ops.Transpose: movement.transpose,
    ops.Slice: movement.slice_,
    ops.Broadcast: movement.broadcast,
    ops.Concat: joining.concat,
    ops.Gather: movement.gather,
    ops.Pad: movement.pad,
    ops.Resize: movement.resize,
}
"""A lowering gives the layer that makes the node's output, or None if it needs none, as a reshape does not.

It adds any layers that must come before that one to the `Lowering`.
"""


def supported_ops() -> frozenset[str]:
    with_kinds = (ops.Unary, ops.Binary, ops.Reduce)
    tables = (kind for kind in ops.UnaryKind if kind is not ops.UnaryKind.NOT)
    kinds = (*tables, *vector.ARITHMETIC, *vector.REDUCTIONS, ops.RELU.name, ops.RELU6.name)
    return frozenset([*(op.key for op in LOWERINGS if op not in with_kinds), *map(str, kinds)])


def lower(graph: Graph, machine: Machine, rounding: Rounding, settings: Settings | None = None) -> Network:
    lowering = Lowering(graph, machine, rounding, settings or Settings())
    for node in graph.nodes:
        with located(str(node)):
            if type(node.op) not in LOWERINGS:
                raise Error(f"the NPU has no {node.op.name}")
            if node not in lowering.fused and (layer := LOWERINGS[type(node.op)](lowering, node, node.op)):
                lowering.add(layer)
    outputs: list[Storage] = []
    for value in graph.outputs:
        layout = lowering.layout(value)
        if not layout.is_dense or layout.tensor not in lowering.layers or layout.tensor in outputs:
            lowering.copy_out(value, layout)
        outputs.append(lowering.layout(value).tensor)
    needed, layers = set(outputs), []
    for layer in reversed(lowering.layers.values()):
        if layer.output.tensor in needed:
            layers.append(layer)
            needed.update(read.operand.tensor for read in layer.features)
    inputs = tuple(lowering.layout(value).tensor for value in graph.inputs)
    return Network(inputs, tuple(reversed(layers)), tuple(outputs), graph.nodes)
