"""Gives the last steps of an embedding model, which divide, forms that an NPU computes in integers.

    sum(x * mask) / sum(mask)   →   matmul(mask / sum(mask), x)
    x / sqrt(sum(x * x))        →   rms_norm(x) with the weight 1 / sqrt(length)

Each result has 16 bits and a scale that follows from its form, so it needs no calibration and cannot saturate: a mean
lies within the range of `x`, and a unit vector within ±1. Only the mask is still divided in float, before all layers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from pocketgraph.converter.passes.matching import operand_orders, scalar_of
from pocketgraph.schema import dims, integer, integer_norm, ops
from pocketgraph.schema.builder import Builder, rewrite
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Quantization

_STEPS = 32767
_UNIT = Quantization(DType.INT16, 1 / _STEPS)
_MOST_TOKENS = 1024
"""Rounding a token's share then changes the mean by at most 1.6%."""
_CONVERSIONS = ops.Quantize, ops.Dequantize
_ABS = ops.Unary(ops.UnaryKind.ABS)


def with_embedding_forms(model: Model, keep_float: Sequence[str] = ()) -> Model:
    """Steps with a node that one of the globs in `keep_float` names stay as they are."""
    entries = (entry.with_graph(_rewritten(entry.graph, keep_float)) for entry in model.entries)
    return replace(model, entries=tuple(entries))


def _rewritten(graph: Graph, keep_float: Sequence[str]) -> Graph:
    results: set[Value] = set()

    def rule(b: Builder, node: Node) -> Value | None:
        matcher = _Matcher(b, keep_float)
        if matcher.is_kept(node):
            return None
        if isinstance(node.op, ops.Quantize) and (source := matcher.before(node.inputs[0])) in results:
            return b.quantized(source, node.output.quantization)
        if (result := _masked_mean(matcher, node) or _unit_vector(matcher, node)) is None:
            return None
        results.add(result)
        return b.quantized(result, node.output.quantization) if node.output.quantization else b.widened(result)

    return rewrite(graph, rule)


class _Guarded(NamedTuple):
    """A divisor that is kept from zero. It is within `addend` above the greater of `value` and `floor`."""

    value: Value
    floor: float = 0.0
    addend: float = 0.0


@dataclass(frozen=True)
class _Matcher:
    """Looks backwards from a value, and never past a node that is to stay in float."""

    b: Builder
    keep_float: Sequence[str]

    def is_kept(self, node: Node) -> bool:
        return any(fnmatchcase(node.name, glob) for glob in self.keep_float)

    def maker(self, value: Value) -> Node | None:
        node = self.b.producers.get(value)
        return None if node is None or self.is_kept(node) else node

    def before(self, value: Value, *kinds: type[ops.Op]) -> Value:
        """What it is made from by changes of scale, casts to float, and ops of these kinds."""
        while (node := self.maker(value)) is not None:
            if not (isinstance(node.op, _CONVERSIONS + kinds) or node.op == ops.Cast(DType.FLOAT32)):
                break
            value = node.inputs[0]
        return value

    def guarded(self, value: Value) -> _Guarded:
        value = self.before(value, ops.Reshape)
        if (node := self.maker(value)) is None:
            return _Guarded(value)
        if isinstance(node.op, ops.Clamp) and node.op.output_bounds[1] == math.inf:
            return _Guarded(self.before(node.inputs[0], ops.Reshape), floor=max(node.op.output_bounds[0], 0))
        for operand, small in operand_orders(node) if node.op == ops.ADD else ():
            if (addend := scalar_of(small)) is not None and addend > 0:
                return _Guarded(self.before(operand, ops.Reshape), addend=addend)
        return _Guarded(value)

    def summed(self, value: Value, axis: int) -> Value | None:
        """What it is the sum of, along that axis alone."""
        node = self.maker(value)
        if node is None or not isinstance(node.op, ops.Reduce):
            return None
        return node.inputs[0] if (node.op.kind, node.op.axes) == (ops.ReduceKind.SUM, (axis,)) else None

    def factors(self, value: Value | None) -> list[tuple[Value, Value]]:
        """Those of a product, in both orders."""
        node = value and self.maker(self.before(value))
        return list(operand_orders(node)) if node and node.op == ops.MUL else []

    def is_square(self, value: Value | None, of: Value) -> bool:
        """Some exporters take the magnitude first."""
        for first, second in self.factors(value):
            if (root := self.before(first)) is self.before(second):
                node = self.maker(root)
                return self.before(of) in (root, self.before(node.inputs[0]) if node and node.op == _ABS else None)
        return False

    def in_integers(self, value: Value) -> Value | None:
        """Its quantized form. If it is picked in float from a quantized tensor, as a first token is, that is redone."""
        value = self.before(value)
        if not dims.is_static(value.shape) or not value.type.size:
            return None
        if integer.is_activation(value):
            return value
        node = self.maker(value)
        if node is None or not isinstance(node.op, ops.Slice | ops.Reshape | ops.Transpose):
            return None
        source = self.in_integers(node.inputs[0])
        return source and self.b(node.op, source)


def _masked_mean(matcher: _Matcher, node: Node) -> Value | None:
    """Over the tokens of a tensor of (batch, tokens, channels), with a mask of integers or truth values."""
    if node.op != ops.DIV:
        return None
    total, divisor = matcher.before(node.inputs[0]), matcher.before(node.inputs[1], ops.Broadcast)
    count = matcher.guarded(divisor)
    products, counted = matcher.summed(total, 1), matcher.summed(count.value, 1)
    if products is None or counted is None or products.type.rank != 3 or total.shape != node.output.shape:
        return None
    batch, tokens, _ = products.shape
    if not isinstance(tokens, int) or tokens > _MOST_TOKENS or count.floor > 1 or count.addend > 1 / _STEPS:
        return None
    narrow = matcher.before(counted, ops.Broadcast)
    mask = matcher.before(narrow, ops.Reshape)
    by_token = narrow.shape[:2] == (batch, tokens) and narrow.type.rank == counted.type.rank
    by_sentence = batch == 1 or (divisor.type.rank == total.type.rank and divisor.shape[0] == batch)
    if not (by_token and by_sentence) or mask.type.real.dtype.is_float:  # A float's shares might not be 0 to 1.
        return None
    for first, second in matcher.factors(products):
        factor = matcher.before(second, ops.Broadcast)
        is_masked = factor.shape == (batch, tokens, 1) and matcher.before(factor, ops.Reshape) is mask
        if is_masked and first.shape == products.shape and (x := matcher.in_integers(first)):
            return matcher.b.reshape(_mean(matcher.b, x, mask), node.output.shape)
    return None


def _mean(b: Builder, x: Value, mask: Value) -> Value:
    batch, tokens, _ = x.shape
    shown = b.cast(b.reshape(mask, (batch, 1, tokens)), DType.FLOAT32)
    shares = b.binary("div", shown, b(ops.Clamp((1.0, math.inf)), b.reduce("sum", shown, [2])))
    grid, (low, high) = integer.quantization(x), x.dtype.range
    reach = float(grid.scale) * max(high - grid.zero_point, grid.zero_point - low)
    return b(ops.Matmul(), b.quantized(shares, _UNIT), x, quantization=Quantization(DType.INT16, reach / _STEPS))


def _unit_vector(matcher: _Matcher, node: Node) -> Value | None:
    """Along the last axis. What guards the length must be less than the step that `x` is rounded by anyway."""
    if node.op not in (ops.DIV, ops.MUL):
        return None
    root_op = ops.Unary(ops.UnaryKind.SQRT if node.op == ops.DIV else ops.UnaryKind.RSQRT)
    for first, second in operand_orders(node):
        factor = matcher.before(second, ops.Broadcast)
        length = matcher.guarded(factor) if node.op == ops.DIV else _Guarded(matcher.before(factor, ops.Reshape))
        root = matcher.maker(length.value)
        if root is None or root.op != root_op or first.shape != node.output.shape:
            continue
        power = matcher.guarded(root.inputs[0])
        squares = matcher.summed(power.value, first.type.rank - 1)
        if not matcher.is_square(squares, of=first) or (x := matcher.in_integers(first)) is None:
            continue
        *rows, channels = x.type.static_shape
        by_row = factor.shape == (*rows, 1) or math.prod(rows) == 1
        is_slight = max(length.floor, length.addend, math.sqrt(power.floor)) <= integer.quantization(x).scale
        if by_row and is_slight and channels <= integer_norm.LONGEST_ROW:
            weight = matcher.b.constant(np.full(channels, channels**-0.5, np.float32))
            return matcher.b(ops.RmsNorm(power.addend / channels, integer=True), x, weight, quantization=_UNIT)
    return None
