"""SiLU, hard-swish, hard-sigmoid, both GELUs and leaky ReLU, written out as arithmetic, become one node.

Each is a polynomial in `x` and a gate `g`, whose argument is a polynomial in `x`. Only float tensors are matched.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pocketgraph.converter.passes.matching import ancestors, is_float, operand_orders, scalar_of
from pocketgraph.converter.passes.polynomial import agrees, polynomial
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.ops import UnaryKind
from pocketgraph.schema.ops.elementwise import GELU_CUBIC, GELU_SCALE


@dataclass(frozen=True)
class _Form:
    kind: UnaryKind
    argument: Mapping[str, float]
    result: Mapping[str, float]


_GELU_BEND = {"x": GELU_SCALE, "xxx": GELU_SCALE * GELU_CUBIC}
_HALF_GATED = {"x": 0.5, "gx": 0.5}
_UNIT_CLAMP = ops.Clamp((0.0, 1.0))

_FORMS: dict[ops.Op, tuple[_Form, ...]] = {
    ops.Unary(UnaryKind.SIGMOID): (_Form(UnaryKind.SILU, {"x": 1}, {"gx": 1}),),
    ops.Unary(UnaryKind.HARD_SIGMOID): (_Form(UnaryKind.HARD_SWISH, {"x": 1}, {"gx": 1}),),
    ops.Unary(UnaryKind.ERF): (_Form(UnaryKind.GELU, {"x": math.sqrt(0.5)}, _HALF_GATED),),
    ops.Unary(UnaryKind.TANH): (_Form(UnaryKind.GELU_TANH, _GELU_BEND, _HALF_GATED),),
    ops.RELU6: (
        _Form(UnaryKind.HARD_SWISH, {"x": 1, "": 3}, {"gx": 1 / 6}),
        _Form(UnaryKind.HARD_SIGMOID, {"x": 1, "": 3}, {"g": 1 / 6}),
    ),
    _UNIT_CLAMP: (_Form(UnaryKind.HARD_SIGMOID, {"x": 1 / 6, "": 0.5}, {"g": 1}),),
}
"""By the op of the gate."""


def fuse_activations(graph: Graph) -> Graph:
    return rewrite(graph, _fuse)


def _fuse(b: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, ops.Binary | ops.Clamp) or not is_float(node.output):
        return None
    if _gate_op(node) == _UNIT_CLAMP:
        return _match(b, node, gate=node)
    if not isinstance(node.op, ops.Binary) or node.op.clamp != ops.UNBOUNDED:
        return None
    if node.op.name == "maximum":
        return _leaky_relu(b, node)
    gates = (b.producers.get(value) for operand in node.inputs for value in ancestors(b, operand, 2))
    return next((fused for gate in gates if gate and (fused := _match(b, node, gate))), None)


def _gate_op(node: Node) -> ops.Op:
    return ops.Clamp(node.op.clamp) if isinstance(node.op, ops.Binary) else node.op


def _match(b: Rewriter, node: Node, gate: Node) -> Value | None:
    if not is_float(gate.output):
        return None
    for form in _FORMS.get(_gate_op(gate), ()):
        argument = gate if isinstance(gate.op, ops.Binary) else gate.inputs[0]
        for x in (value for operand in gate.inputs for value in ancestors(b, operand, 4)):
            if x.type == node.output.type and agrees(polynomial(b, argument, {x: "x"}), form.argument):
                result = polynomial(b, gate.output if node is gate else node, {x: "x", gate.output: "g"})
                if agrees(result, form.result):
                    return b(ops.Unary(form.kind), x)
    return None


def _leaky_relu(b: Rewriter, node: Node) -> Value | None:
    """`maximum(x, slope * x)` with a slope between 0 and 1."""
    for x, other in operand_orders(node):
        scaled = b.producers.get(other)
        if scaled is not None and scaled.op == ops.MUL and x.type == other.type == node.output.type:
            for same, factor in operand_orders(scaled):
                if same is x and 0 < (slope := scalar_of(factor) or 0) < 1:
                    return b(ops.LeakyRelu(slope), x)
    return None
