"""From a float graph and a recipe to the quantized graph, node for node, with conversions where precisions meet."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pocketgraph.converter.quantize import weights
from pocketgraph.converter.quantize.layers import is_float, is_layer, is_real, weight_positions
from pocketgraph.converter.quantize.precision import NodePrecision
from pocketgraph.converter.quantize.ranges import Ranges, fixed_quantization, in_type, selected
from pocketgraph.converter.quantize.rounding import Moments
from pocketgraph.schema import integer, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Array, DType, Quantization

_WEIGHT_TYPES = {
    NodePrecision.INT4_WEIGHTS: DType.INT4,
    NodePrecision.FP16_WEIGHTS: DType.FLOAT16,
    NodePrecision.FLOAT: DType.FLOAT32,
}


@dataclass
class Recipe:
    """All that is decided about a model. Lowering only carries it out."""

    precisions: Mapping[Node, NodePrecision]
    """Of the nodes of every graph and subgraph. One that is missing stays as it is."""
    float_accumulators: bool = True
    integer_weights: DType = DType.INT8
    """How integer layers store their weights."""
    ranges: Mapping[Graph, Ranges] = field(default_factory=dict)
    """Of the graphs that were calibrated."""
    weights: dict[tuple[Value, DType], Value] = field(default_factory=dict)
    """Each weight as it is stored in each type. Those that are missing are rounded to nearest, and added."""
    bias_shifts: dict[tuple[Node, DType], Array] = field(default_factory=dict)
    """What is added to a layer's bias to make up for the rounding of its weight to that type."""
    moments: Mapping[Node, Moments] = field(default_factory=dict)
    """Of the layers' inputs, if their weights are to be rounded again."""
    int16_accumulators: bool = False
    """Whether an int8 layer may give int16, for the nodes that read that."""
    boundary: Mapping[Value, DType] = field(default_factory=dict)
    """The inputs and outputs of the model that are to be 8-bit integers."""

    def precision(self, node: Node) -> NodePrecision:
        return self.precisions.get(node, NodePrecision.FLOAT)

    def weight_type(self, node: Node) -> DType:
        precision = self.precision(node)
        return self.integer_weights if precision.is_integer else _WEIGHT_TYPES.get(precision, DType.INT8)

    def weight(self, source: Value, dtype: DType) -> Value:
        if source.dtype.bits <= dtype.bits:
            return source
        if (source, dtype) not in self.weights:
            self.weights[source, dtype] = self._nearest(source, dtype)
        return self.weights[source, dtype]

    def _nearest(self, source: Value, dtype: DType) -> Value:
        if dtype is DType.FLOAT16:
            return weights.halved(source)
        narrow = weights.narrow_channel_scales if self.integer_weights is DType.INT4 else weights.block_scales
        return weights.rounded(source, (weights.channel_scales if dtype is DType.INT8 else narrow)(source.real))


class Lowering:
    """The quantized form of one graph."""

    def __init__(self, source: Graph, recipe: Recipe) -> None:
        self.source, self.recipe = source, recipe
        self.stored: dict[Value, Value] = {value: self._input(value) for value in source.inputs}
        """Each tensor of the source, as the node that makes it leaves it."""
        self.nodes: dict[Node, Node] = {}
        """What each node of the source became."""
        self._builder = Builder()
        self._converted: dict[Value, dict[Quantization | None, Value]] = {}
        for node in source.nodes:
            with self._builder.named(node.name):
                outputs = self._integer(node) if recipe.precision(node).is_integer else self._float(node)
            self.stored.update(zip(node.outputs, outputs, strict=True))
            self.nodes[node] = self._builder.nodes[-1]
        results = tuple(map(self._output, source.outputs))
        self.graph = Graph(tuple(self.stored[value] for value in source.inputs), tuple(self._builder.nodes), results)

    def quantizations(self, value: Value) -> list[Quantization]:
        """Those that a tensor of the source is made in or converted to."""
        return [form.quantization for form in self._forms(value) if form.quantization is not None]

    def sources(self) -> dict[Value, Value]:
        """The tensor of the source that each activation stands for."""
        return {form: value for value in self.stored for form in self._forms(value)}

    def _forms(self, value: Value) -> list[Value]:
        return [self.stored[value], *self._converted.get(value, {}).values()]

    def _input(self, value: Value) -> Value:
        if value not in self.recipe.boundary:
            return value
        grid = in_type(self._wanted(value, DType.INT8), self.recipe.boundary[value])
        return Value(value.name, value.type.quantized(grid))

    def _output(self, value: Value) -> Value:
        if value not in self.recipe.boundary:
            return self._as_given(value)
        return self._as(value, in_type(self._current(value, DType.INT8), self.recipe.boundary[value]))

    def _float(self, node: Node) -> tuple[Value, ...]:
        precision, op = self.recipe.precision(node), node.op
        inputs = [self._as_given(value) for value in node.inputs]
        if precision is not NodePrecision.FLOAT:
            for i in weight_positions(node):
                inputs[i] = self.recipe.weight(node.inputs[i], self.recipe.weight_type(node))
            is_shifted = (node, self.recipe.weight_type(node)) in self.recipe.bias_shifts
            if is_shifted and (bias := self._bias(node)) is not None:
                inputs[2:] = [constant(bias, name=f"{node.name}.bias")]
        was_requantized = op.dynamic and inputs[1] is not node.inputs[1]
        if was_requantized or (precision is NodePrecision.DYNAMIC and isinstance(op, ops.Conv | ops.Linear)):
            op = op.changed(dynamic=weights.suits_integer_kernels(inputs[1]))
        if op.subgraphs:
            op = op.map_subgraphs(lambda subgraph: Lowering(subgraph, self.recipe).graph)
        return self._builder.apply(op, inputs, [value.quantization for value in node.outputs])

    def _integer(self, node: Node) -> tuple[Value, ...]:
        dtype = self.recipe.precision(node).activations
        if is_layer(node):
            return self._layer(node, dtype)
        shared = selected(node)
        if shared and not self._brings_numbers(node):
            output = self._current(shared[0], dtype)
        elif isinstance(node.op, ops.AveragePool):  # TFLite's does not rescale.
            output = self._current(node.inputs[0], dtype)
        else:
            narrows = self.recipe.int16_accumulators and (node.op == ops.MUL or isinstance(node.op, ops.Norm))
            made = DType.INT8 if narrows and self._read_as(node.output) == {DType.INT8} else dtype
            output = fixed_quantization(node, made) or self._wanted(node.output, made)
        # A norm's weights and an attention's mask stay float.
        rounded = node.inputs[
            : 1 if isinstance(node.op, ops.Norm) else 3 if isinstance(node.op, ops.Attention) else None
        ]
        inputs = [
            self._as(value, output if value in shared else self._current(value, dtype))
            if is_real(value) and value in rounded
            else self._as_given(value)
            for value in node.inputs
        ]
        return self._builder.apply(node.op, inputs, [output])

    def _layer(self, node: Node, dtype: DType) -> tuple[Value, ...]:
        x = self._current(node.inputs[0], dtype)
        readers = self._read_as(node.output)
        if self.recipe.float_accumulators and readers != {dtype}:
            output = None
        else:
            is_wide = self.recipe.int16_accumulators and readers != {DType.INT8} and DType.INT16 in readers
            output = self._wanted(node.output, DType.INT16 if is_wide else dtype)
        bias = self._bias(node)
        weight = weights.made_safe(
            self.recipe.weight(node.inputs[1], self.recipe.weight_type(node)), weights.least_scales(bias, x, output)
        )
        inputs = [self._as(node.inputs[0], x), weight]
        if bias is not None:
            grid = weights.accumulator_grid(x, integer.quantization(weight))
            inputs.append(constant(grid.quantize(bias), grid, f"{node.name}.bias"))
        op = node.op.changed(dynamic=False) if node.op.dynamic else node.op
        return self._builder.apply(op, inputs, [output])

    def _read_as(self, value: Value) -> set[DType]:
        readers = {self.recipe.precision(reader).activations for reader in self.source.consumers(value)}
        if value in self.source.outputs:
            readers.add(DType.INT8 if value in self.recipe.boundary else DType.FLOAT32)
        return readers

    def _bias(self, node: Node) -> Array | None:
        shift = self.recipe.bias_shifts.get((node, self.recipe.weight_type(node)))
        if len(node.inputs) < 3:
            return shift
        return node.inputs[2].real if shift is None else node.inputs[2].real + shift

    @staticmethod
    def _brings_numbers(node: Node) -> bool:
        """Whether a selecting node's output may hold numbers that its first input's range does not."""
        return len(set(selected(node))) > 1 or (isinstance(node.op, ops.Pad) and node.op.value != 0)

    def _wanted(self, value: Value, dtype: DType) -> Quantization:
        """The quantization to make `value` in. One that only goes into a concatenation is made in that one's."""
        ranges, last = self.recipe.ranges[self.source], value
        while value not in ranges.pinned and (reader := self.source.sole_consumer(last)) is not None:
            if last not in selected(reader) or self.recipe.precision(reader).activations is not dtype:
                break
            last = reader.output
            if self._brings_numbers(reader) or last in ranges.pinned:
                value = last
        return ranges.quantization(value, dtype)

    def _current(self, value: Value, dtype: DType) -> Quantization:
        """The quantization in which an integer node reads `value`: the one that it has, if that will do."""
        found = self.stored.get(value, value).quantization
        if found is not None and found.dtype is dtype and found.per_tensor:
            return found
        if found is not None and value in self.stored and (found.dtype, dtype) == (DType.INT8, DType.INT16):
            return Quantization(dtype, found.scale / 128)  # Exact.
        return self._wanted(value, dtype)

    def _as_given(self, value: Value) -> Value:
        """`value` in the type that it has in the source."""
        return self._as(value, None) if is_float(value) else self.stored.get(value, value)

    def _as(self, value: Value, quantization: Quantization | None) -> Value:
        stored = self.stored.get(value, value)
        if stored.quantization == quantization:
            return stored
        forms = self._converted.setdefault(value, {})
        if quantization not in forms:
            if quantization is not None and stored.is_constant:
                converted = weights.rounded(stored, quantization)
            else:
                op = ops.Dequantize() if quantization is None else ops.Quantize()
                with self._builder.named(f"{stored.name}/{op.name}"):
                    converted = self._builder(op, stored, quantization=quantization)
            forms[quantization] = converted
        return forms[quantization]


def lower(model: Model, recipe: Recipe) -> Model:
    return replace(
        model, entries=tuple(entry.with_graph(Lowering(entry.graph, recipe).graph) for entry in model.entries)
    )
