"""`layer → clamp` becomes the layer with a fused clamp, for convolutions, linear layers, arithmetic and other clamps.

Nothing else may read the layer's output. If that is quantized, the clamp's output must be quantized the same way.
`maximum` and `minimum` with a constant number count as clamps.
"""

import math

from pocketgraph.converter.passes.matching import is_float, operand_orders, scalar_of
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value

_ARITHMETIC = "add", "sub", "mul", "div"
"""The binary ops that every target can give an activation."""


def fuse_clamps(graph: Graph) -> Graph:
    return rewrite(graph, _fuse)


def _fuse(b: Rewriter, node: Node) -> Value | None:
    found = _as_clamp(node)
    if found is None or found[0].type != node.output.type:
        return None
    x, bounds = found
    layer = b.producers.get(x)
    if layer is not None and b.uses(x) == 1 and x.type.real.dtype.is_float and (op := _clamped(layer.op, bounds)):
        with b.named(layer.name):
            return b(op, *layer.inputs, quantization=x.quantization)
    return None if isinstance(node.op, ops.Clamp) else b(ops.Clamp(bounds), x)


def _as_clamp(node: Node) -> tuple[Value, ops.Bounds] | None:
    if isinstance(node.op, ops.Clamp):
        return node.inputs[0], node.op.bounds
    if isinstance(node.op, ops.Binary) and node.op.name in ("maximum", "minimum") and is_float(node.output):
        for x, other in operand_orders(node):
            if (bound := scalar_of(other)) is not None and math.isfinite(bound):
                return x, _then((bound, math.inf) if node.op.name == "maximum" else (-math.inf, bound), node.op.clamp)
    return None


def _clamped(op: ops.Op, bounds: ops.Bounds) -> ops.Op | None:
    if isinstance(op, ops.Clamp):
        return ops.Clamp(_then(op.bounds, bounds))
    if isinstance(op, ops.Weighted) or (isinstance(op, ops.Binary) and op.kind in _ARITHMETIC):
        return op.changed(clamp=_then(op.clamp, bounds))
    return None


def _then(first: ops.Bounds, second: ops.Bounds) -> ops.Bounds:
    """The one clamp that does what the two do in turn."""
    low, high = (min(max(bound, second[0]), second[1]) for bound in first)
    return low, high
