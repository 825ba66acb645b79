"""A quantized graph whose weights, biases and scales can be learned.

It runs on eager tensors, and rounds wherever the graph does, by the same arithmetic. Gradients pass straight through
a rounding, and reach its scale as in learned step size quantization (LSQ).
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pocketgraph.converter import eager
from pocketgraph.converter.eager.capture.graphs import run_graph
from pocketgraph.converter.eager.core.tensor import Tensor
from pocketgraph.converter.quantize.layers import is_integer_layer, is_layer, is_real, weight_positions
from pocketgraph.converter.quantize.lowering import Lowering
from pocketgraph.converter.quantize.ranges import fixed_quantization, selected
from pocketgraph.converter.quantize.weights import accumulator_grid, step_range
from pocketgraph.schema import integer, ops
from pocketgraph.schema.errors import quoted, require
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.types import Array, DType, Quantization


class Trainable:
    """Dictionaries are keyed by the tensors of the graph as it was lowered."""

    def __init__(self, lowering: Lowering) -> None:
        self.graph = graph = lowering.graph
        self.constants: dict[Value, Tensor] = {}
        """Weights and biases before they are rounded."""
        self.gains: dict[Value, Tensor] = {}
        """The logarithm of each scale over its first value. Tensors that must share a scale share its gain."""
        for source, node in lowering.nodes.items():
            for i in _learned_positions(source, node):
                exact = source.inputs[i].real if i in weight_positions(source) else node.inputs[i].real
                start = _within_half_a_step(node.inputs[i], exact)
                self.constants.setdefault(node.inputs[i], eager.nn.Parameter(start))
        self._layers = {node.inputs[2]: node for node in graph.nodes if is_integer_layer(node) and len(node.inputs) > 2}
        for value in self.constants:
            if integer.is_weight(value) and value not in self._layers:
                self.gains[value] = eager.nn.Parameter(np.zeros_like(integer.quantization(value).scales))
        for group in _free_groups(graph):
            self.gains.update(dict.fromkeys(group, eager.nn.Parameter(np.zeros(1, np.float32))))

    def grid(self, value: Value) -> Quantization | None:
        """The tensor's quantization, with the scales as they are now."""
        found = value.quantization
        if value in self._layers:
            x, weight = (self.grid(operand) for operand in self._layers[value].inputs[:2])
            assert x is not None
            assert weight is not None
            return accumulator_grid(x, weight)
        if found is None or value not in self.gains:
            return found
        scales = found.scales * np.exp(self.gains[value].numpy())
        require(np.isfinite(scales).all() and scales.all(), "training has diverged; lower the learning rate")
        return Quantization(found.dtype, scales, found.zero_points, found.axis)

    def run(self, part: Graph, inputs: Sequence[Tensor], given: Mapping[Value, Tensor] | None = None) -> list[Tensor]:
        """Run the graph, or an extract of it, on real numbers. Tensors `given` for constants are taken as they are."""
        twins = {value: Value(value.name, value.type.real) for value in (*part.inputs, *part.producers)}
        originals, replaced = {twin: value for value, twin in twins.items()}, dict(given or {})
        for value in part.constants():
            if value not in replaced and (value in self.constants or value in self.gains):
                replaced[value] = self.rounded_constant(value)
        return run_graph(_retyped(part, twins), inputs, replaced, lambda twin, x: self._rounded(originals[twin], x))

    def rounded_constant(self, value: Value) -> Tensor:
        return self._rounded(value, self.constants[value] if value in self.constants else eager.tensor(value.real))

    def _rounded(self, value: Value, x: Tensor) -> Tensor:
        grid = self.grid(value)
        return x if grid is None else _Round.apply(x, self.gains.get(value), grid, value.is_constant)

    def frozen(self) -> tuple[Graph, dict[Value, Value]]:
        """The graph with what has been learned, and what each tensor that changed has become."""
        new: dict[Value, Value] = {}
        for value in (*self.constants, *self.gains):
            grid = self.grid(value)
            if not value.is_constant:
                assert grid is not None
                new[value] = Value(value.name, value.type.quantized(grid))
                continue
            real = self.constants[value].numpy() if value in self.constants else value.real
            require(np.isfinite(real).all(), f"training has made {quoted(value.name)} NaN; lower the learning rate")
            new[value] = constant(
                real.astype(value.dtype.numpy) if grid is None else _steps(real, grid, True), grid, value.name
            )
        return _retyped(self.graph, new), new


class _Round(eager.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor | None, grid: Quantization, is_weight: bool) -> Tensor:
        ctx.x, ctx.grid = x.numpy(), grid
        ctx.y = grid.dequantize(_steps(ctx.x, grid, is_weight))
        return eager.tensor(ctx.y)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Array | None, ...]:
        grad, error = grads[0].numpy(), ctx.y - ctx.x
        inside = np.abs(error) <= ctx.grid.spread(error.shape)[0] * np.float32(0.501)
        gain = None
        if ctx.needs_input_grad[1]:
            gain = (grad * np.where(inside, error, ctx.y)).reshape(ctx.grid.scales.size, -1).sum(axis=1)
        return grad * inside, gain, None, None


def _steps(real: Array, grid: Quantization, is_weight: bool) -> Array:
    steps = grid.quantize(real)
    return steps.clip(*step_range(grid.dtype)) if is_weight and not grid.per_tensor else steps


def _learned_positions(source: Node, node: Node) -> Iterable[int]:
    if is_layer(source) or isinstance(source.op, ops.Norm):
        return [i for i, value in enumerate(node.inputs) if i and value.is_constant]
    return weight_positions(source)


def _within_half_a_step(stored: Value, exact: Array) -> Array:
    """The numbers nearest to `exact` that still round to `stored`."""
    if stored.quantization is None:
        return stored.real
    reach = stored.quantization.spread(exact.shape)[0] * np.float32(0.45)
    return np.asarray(stored.real + np.clip(exact - stored.real, -reach, reach))


def _free_groups(graph: Graph) -> list[list[Value]]:
    """The activations, in groups that share a scale, less those whose scale the op or the model's caller decides."""
    groups = {value: [value] for node in graph.nodes for value in node.outputs if integer.is_activation(value)}
    fixed = {*graph.inputs, *graph.outputs}
    for node in graph.nodes:
        if node.output not in groups:
            continue
        converts = isinstance(node.op, ops.Quantize)
        if fixed_quantization(node, DType.INT8) or (converts and node.inputs[0] in graph.inputs):
            fixed.add(node.output)
        same = converts and node.inputs[0].dtype.bits == 8 and node.output.dtype is DType.UINT8
        for value in filter(is_real, node.inputs if same or isinstance(node.op, ops.AveragePool) else selected(node)):
            if (other := groups.get(value, [value])) is not groups[node.output]:
                groups[node.output] += other
                groups.update(dict.fromkeys(other, groups[node.output]))
    return [group for group in {id(group): group for group in groups.values()}.values() if fixed.isdisjoint(group)]


def _retyped(graph: Graph, new: Mapping[Value, Value]) -> Graph:
    def swapped(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(new.get(value, value) for value in values)

    nodes = [replace(node, inputs=swapped(node.inputs), outputs=swapped(node.outputs)) for node in graph.nodes]
    for i, node in enumerate(nodes):
        if isinstance(node.op, ops.Quantize) and node.output.quantization is None:
            nodes[i] = replace(node, op=ops.Dequantize())
    return Graph(swapped(graph.inputs), tuple(nodes), swapped(graph.outputs))
