"""From a graph of ops to a network of layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pocketgraph.delegates.npu.compiler.lowering import movement, spatial, vector
from pocketgraph.delegates.npu.compiler.lowering.state import Lowering
from pocketgraph.delegates.npu.compiler.network import Layer, Network, Operand, Storage
from pocketgraph.delegates.npu.machine import Machine
from pocketgraph.schema import ops
from pocketgraph.schema.errors import Error, located
from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.types import Rounding

LOWERINGS: dict[type[ops.Op], Callable[[Lowering, Node, Any], Layer | None]] = {
    ops.Conv: spatial.conv,
    ops.Linear: spatial.linear,
    ops.Matmul: spatial.matmul,
    ops.MaxPool: spatial.max_pool,
    ops.AveragePool: spatial.average_pool,
    ops.Unary: vector.lookup,
    ops.Clamp: vector.lookup,
    ops.LeakyRelu: vector.lookup,
    ops.Quantize: vector.lookup,
    ops.Binary: vector.binary,
    ops.Reduce: vector.reduce,
    ops.Softmax: vector.softmax,
    ops.Reshape: movement.reshape,
    ops.Reinterpret: movement.reshape,
    ops.Transpose: movement.transpose,
    ops.Slice: movement.slice_,
    ops.Broadcast: movement.broadcast,
    ops.Concat: movement.concat,
    ops.Pad: movement.pad,
    ops.Resize: movement.resize,
}
"""A lowering gives the layer that makes the node's output, or None if it needs none, as a reshape does not.

It appends any layers that must come before that one to `Lowering.layers`.
"""


def supported_ops() -> frozenset[str]:
    with_kinds = (ops.Unary, ops.Binary, ops.Reduce)
    tables = (kind for kind in ops.UnaryKind if kind is not ops.UnaryKind.NOT)
    kinds = (*tables, *vector.ARITHMETIC, *vector.REDUCTIONS, ops.RELU.name, ops.RELU6.name)
    return frozenset([*(op.key for op in LOWERINGS if op not in with_kinds), *map(str, kinds)])


def lower(graph: Graph, machine: Machine, rounding: Rounding, fuse_tables: bool = True) -> Network:
    lowering = Lowering(graph, machine, rounding, fuse_tables)
    layers = lowering.layers
    for node in graph.nodes:
        with located(str(node)):
            if type(node.op) not in LOWERINGS:
                raise Error(f"the NPU has no {node.op.name}")
            if node not in lowering.fused and (layer := LOWERINGS[type(node.op)](lowering, node, node.op)):
                layers.append(layer)
    unclaimed = {layer.output.tensor for layer in layers}
    outputs: list[Storage] = []
    for value in graph.outputs:
        source = lowering.operand(value)
        if source.tensor not in unclaimed:  # It is an input or another output, reshaped.
            fresh = Operand.dense(replace(source.tensor, constant=None), source.shape)
            layers.append(movement.copy(graph.producers[value], source, fresh))
            source = fresh
        unclaimed.discard(source.tensor)
        outputs.append(source.tensor)
    return Network(tuple(map(lowering.tensor, graph.inputs)), tuple(layers), tuple(outputs), graph.nodes)
