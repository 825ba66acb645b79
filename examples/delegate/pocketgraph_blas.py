"""An example delegate, to copy from: it runs float32 `linear` and `matmul` on the BLAS library of NumPy."""

from collections.abc import Sequence

import numpy as np

import pocketgraph as pg
from pocketgraph.runtime.delegate import Program
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node
from pocketgraph.schema.types import Array, DType

# Round figures: fast on large matrices, and slow to call. The partitioner weighs them against the CPU's.
CALL_SECONDS, MACS_PER_SECOND = 10e-6, 150e9


class BlasDelegate(pg.Delegate):
    name = "blas"

    def supports(self, node: Node) -> str | None:
        if not isinstance(node.op, ops.Linear | ops.Matmul):
            return f"BLAS has no {node.op.name}"
        for value in node.inputs + node.outputs:
            if value.dtype is not DType.FLOAT32:
                return f"BLAS takes float32, not {value.dtype}"
        return None

    def cost(self, node: Node) -> float:
        depth = node.inputs[0].type.static_shape[-1]
        return CALL_SECONDS + node.output.type.size * depth / MACS_PER_SECOND

    def load(self, graph: Graph, blob: bytes = b"") -> Program:
        return BlasProgram(graph)


class BlasProgram(Program):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.constants = {value: value.elements for node in graph.nodes for value in node.inputs if value.is_constant}
        # Tensors that stay inside the partition lie in the interpreter's arena, so that a run allocates nothing.
        self.regions = {}
        for node in graph.nodes:
            if node.output not in graph.outputs:
                self.regions[node.output] = slice(self.scratch_bytes, self.scratch_bytes + node.output.type.nbytes)
                self.scratch_bytes += node.output.type.nbytes

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], scratch: Array) -> None:
        arrays = self.constants | dict(zip(self.graph.inputs + self.graph.outputs, [*inputs, *outputs], strict=True))
        for value, region in self.regions.items():
            arrays[value] = scratch[region].view(np.float32).reshape(value.type.static_shape)
        for node in self.graph.nodes:
            compute(node.op, arrays[node.output], *(arrays[value] for value in node.inputs))


def compute(op: ops.Op, y: Array, a: Array, b: Array, bias: Array | None = None) -> None:
    if isinstance(op, ops.Matmul):
        np.matmul(a, b.swapaxes(-1, -2) if op.transpose_b else b, out=y)
        return
    assert isinstance(op, ops.Linear)
    np.matmul(a, b.T, out=y)
    if bias is not None:
        y += bias
    np.clip(y, *op.clamp, out=y)  # An activation such as ReLU that the converter fused into the layer.
