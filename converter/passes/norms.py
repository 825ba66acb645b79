"""Layer norm and RMS norm over the last axis, written out as means and arithmetic, become one node.

With `m = mean(x)`, they are `(x - m) * r` where `r = rsqrt(mean((x - m)**2) + epsilon)`, and the same without `m`.
A weight and bias that come afterwards are left to `fold_affine`. Only float tensors are matched.
"""

import numpy as np

from pocketgraph.converter.passes.matching import ancestors, is_float, operand_orders, producer, scalar_of
from pocketgraph.converter.passes.polynomial import Polynomial, agrees, polynomial
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.types import Array


def fuse_norms(graph: Graph) -> Graph:
    return rewrite(graph, _fuse)


def _fuse(b: Rewriter, node: Node) -> Value | None:
    if node.op not in (ops.ADD, ops.SUB, ops.MUL, ops.DIV) or not is_float(node.output):
        return None
    if not node.output.shape or not isinstance(node.output.shape[-1], int):
        return None
    if node.op == ops.DIV:
        variance = _root_of(b, node.inputs[1], 0.5)
        return variance and _match(b, node, node.inputs[1], variance)
    for r in (value for operand in node.inputs for value in ancestors(b, operand, 3)):
        if (variance := _root_of(b, r, -0.5)) and (fused := _match(b, node, r, variance)):
            return fused
    return None


def _root_of(b: Rewriter, value: Value, exponent: float) -> Value | None:
    """What `value` is the square root of (0.5), or the inverse square root of (-0.5)."""
    node = b.producers.get(value)
    if node is None or not is_float(value) or node.op.clamp != ops.UNBOUNDED:
        return None
    if node.op.name == "reciprocal" or (node.op == ops.DIV and scalar_of(node.inputs[0]) == 1):
        return _root_of(b, node.inputs[-1], 0.5) if exponent < 0 else None
    power = scalar_of(node.inputs[1]) if node.op.name == "pow" else {"sqrt": 0.5, "rsqrt": -0.5}.get(node.op.name)
    return node.inputs[0] if power == exponent else None


def _mean_of(b: Rewriter, value: Value) -> Value | None:
    """What `value` is the mean of, over the last axis, which it keeps."""
    node, factor = b.producers.get(value), 1.0
    if node is not None and node.op in (ops.MUL, ops.DIV) and (number := scalar_of(node.inputs[1])):
        factor = number if node.op == ops.MUL else 1 / number
        node = b.producers.get(node.inputs[0])
    if node is None or not isinstance(node.op, ops.Reduce) or not is_float(value, node.output, node.inputs[0]):
        return None
    x = node.inputs[0]
    if node.op.axes != (x.type.rank - 1,) or value.shape != (*x.shape[:-1], 1) or not isinstance(x.shape[-1], int):
        return None
    weight = {"mean": factor, "sum": factor * x.shape[-1]}.get(node.op.name, 0)
    return x if node.op.keep_dims and abs(weight - 1) < 1e-6 else None


def _match(b: Rewriter, node: Node, r: Value, variance: Value) -> Value | None:
    """The norm that `node` is, where `r` is the inverse root of `variance`, or for a division the root."""
    found = _squares_and_epsilon(b, variance)
    if found is None or r.type.rank > node.output.type.rank:
        return None
    squares, epsilon = found

    def result(variables: dict[Value, str]) -> Polynomial:
        if node.op == ops.DIV:
            return {"".join(sorted(term + "r")): c for term, c in polynomial(b, node.inputs[0], variables).items()}
        return polynomial(b, node, {**variables, r: "r"})

    def parameter(coefficient: Array | float) -> Value:
        return b.constant(np.broadcast_to(coefficient, node.output.shape[-1:]).astype(node.output.dtype.numpy))  # type: ignore[arg-type]

    candidates = ancestors(b, squares, 3)
    for m in candidates:
        x = _mean_of(b, m)
        if x is None or x.type != node.output.type:
            continue
        if agrees(polynomial(b, squares, {x: "x", m: "m"}), {"xx": 1, "mx": -2, "mm": 1}):
            terms = result({x: "x", m: "m"})
            if terms.keys() - {""} == {"rx", "mr"} and not (terms["rx"] + terms["mr"]).any():
                return b(ops.LayerNorm(epsilon), x, parameter(terms["rx"]), parameter(terms.get("", 0.0)))
    for x in candidates:
        if x.type == node.output.type and agrees(polynomial(b, squares, {x: "x"}), {"xx": 1}):
            terms = result({x: "x"})
            if terms.keys() == {"rx"}:
                return b(ops.RmsNorm(epsilon), x, parameter(terms["rx"]))
    return None


def _squares_and_epsilon(b: Rewriter, variance: Value) -> tuple[Value, float] | None:
    """`squares` and `epsilon` in `mean(squares) + epsilon`."""
    if not producer(b, variance, ops.Binary) or b.producers[variance].op != ops.ADD or not is_float(variance):
        return None
    for mean, small in operand_orders(b.producers[variance]):
        if (squares := _mean_of(b, mean)) and (epsilon := scalar_of(small)) is not None:
            return squares, epsilon
    return None
