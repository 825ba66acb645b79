"""`layer → batch_norm`, and `layer → mul, div, add or sub` by a constant for each channel, become the layer.

The layer is a convolution, a linear layer or a norm, with float tensors, no clamp yet and no other reader. New weights
are made, so another layer that shares the old ones is unchanged. Float16 and quantized weights are never scaled.
A batch norm that follows no such layer becomes one `mul` and one `add`.

A scale stays where it is before a floor, a comparison or the like. Whole numbers that the source divides exactly would
else come out just below the step.
"""

import numpy as np

from pocketgraph.converter.passes.matching import is_channelwise, is_float, operand_orders
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.types import Array


def fold_batch_norm(graph: Graph) -> Graph:
    folder = _Folder()

    def fold(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, ops.BatchNorm) or not is_float(node.inputs[0], node.output):
            return None
        x, *parameters = node.inputs
        if not all(value.is_constant for value in parameters):
            return None
        weight, bias, mean, variance = (value.real.astype(np.float64) for value in parameters)
        with np.errstate(all="ignore"):
            scale = weight / np.sqrt(variance + node.op.epsilon)
            shift = bias - mean * scale
        if folded := folder.fold(b, x, scale, shift):
            return folded
        return b(ops.ADD, b(ops.MUL, x, constant(scale.astype(x.dtype.numpy))), constant(shift.astype(x.dtype.numpy)))

    return rewrite(graph, fold)


def fold_affine(graph: Graph) -> Graph:
    folder, delicate = _Folder(), _before_steps(graph)

    def fold(b: Rewriter, node: Node) -> Value | None:
        if not isinstance(node.op, ops.Binary) or not is_float(node.output):
            return None
        if node.op.kind in ("mul", "div") and node.output in delicate:
            return None
        for x, other in operand_orders(node):
            if not is_channelwise(other) or x.type != node.output.type:
                continue
            c, one, zero = other.real.astype(np.float64).ravel(), np.ones(1), np.zeros(1)
            with np.errstate(all="ignore"):
                forms = {"add": (one, c), "sub": (one, -c), "mul": (c, zero), "div": (1 / c, zero)}
            if node.op.kind in forms and (folded := folder.fold(b, x, *forms[node.op.kind], copy=False)):
                return folded if node.op.clamp == ops.UNBOUNDED else b(ops.Clamp(node.op.clamp), folded)
        return None

    return rewrite(graph, fold)


def _before_steps(graph: Graph) -> set[Value]:
    """The values that reach a discontinuous op through nothing but ops that can be exact."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        op = node.op
        can_be_exact = op.selects or op.linear or isinstance(op, ops.Binary | ops.Clamp) or op.name in ("abs", "neg")
        if op.discontinuous or (can_be_exact and not found.isdisjoint(node.outputs)):
            found.update(node.inputs)
    return found


class _Folder:
    def __init__(self) -> None:
        self.scaled: dict[tuple[Value, bytes], Value] = {}
        """A layer that is called twice with the same batch norm goes on sharing one weight."""

    def fold(self, b: Rewriter, x: Value, scale: Array, shift: Array, copy: bool = True) -> Value | None:
        """`x * scale + shift` from the layer that makes `x`. `copy` allows a second copy of a shared weight."""
        layer = b.producers.get(x)
        if layer is None or not isinstance(layer.op, ops.Weighted | ops.Norm):
            return None
        source, weight, *bias = layer.inputs
        if b.uses(x) > 1 or not is_float(source):
            return None
        if layer.op.clamp != ops.UNBOUNDED or not all(value.is_constant for value in (weight, *bias)):
            return None
        if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
            return None
        if isinstance(layer.op, ops.RmsNorm) and shift.any():
            return None
        if (scale != 1).any():
            if not is_float(weight) or (b.uses(weight) > 1 and not copy):
                return None
            weight = self.scale(weight, scale)
        if bias or shift.any():
            total = np.broadcast_to((bias[0].real * scale if bias else 0) + shift, weight.type.static_shape[:1])
            bias = [constant(total.astype(x.dtype.numpy), name=bias[0].name if bias else f"{layer.name}.bias")]
        with b.named(layer.name):
            return b(layer.op, source, weight, *bias)

    def scale(self, weight: Value, scale: Array) -> Value:
        key = weight, scale.tobytes()
        if key not in self.scaled:
            by_output = scale.astype(weight.dtype.numpy).reshape(-1, *(1,) * (weight.type.rank - 1))
            self.scaled[key] = constant(weight.elements * by_output, name=weight.name)
        return self.scaled[key]
