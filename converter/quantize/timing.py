"""An estimate of the CPU's time for a mix of precisions. It needs no clock, so a conversion always repeats.

The unit is an instruction of a Cortex-A76. The figures follow counts of our kernels under qemu, with a surcharge on
float tensors for the four times as many bytes that they move.
"""

from collections.abc import Mapping

from pocketgraph.converter.quantize.layers import activations, is_depthwise, is_layer, rearranges
from pocketgraph.converter.quantize.precision import Widths
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.specialize import specialize
from pocketgraph.schema.work import multiply_accumulates

# Each pair is for int8, and then for float.
_PRODUCT, _DEPTHWISE_PRODUCT = (0.085, 0.32), (0.3, 0.42)
_WEIGHT = 0.1, 0.6
_RESULT = 2.0, 2.0
"""For each element that a layer gives."""
_MOVE, _ARITHMETIC, _PRELU = (0.4, 1.0), (2.0, 1.6), (5.5, 1.6)

_QUANTIZE, _DEQUANTIZE, _WIDE_RESULT = 2.2, 2.2, 1.0
_DYNAMIC_ELEMENT, _DYNAMIC_RESULT, _DYNAMIC_ROW = 5.5, 2.0, 60.0


class Timing:
    def __init__(self, graph: Graph, free_sizes: Mapping[str, int]) -> None:
        static = specialize(graph, free_sizes)
        self._products = dict(zip(graph.nodes, map(multiply_accumulates, static.nodes), strict=True))
        self._sizes = {value: sized.type.size for value, sized in zip(graph.inputs, static.inputs, strict=True)}
        for node, sized in zip(graph.nodes, static.nodes, strict=True):
            self._sizes.update((value, each.type.size) for value, each in zip(node.outputs, sized.outputs, strict=True))
        self._times = {node: self._of_kinds(node) for node in graph.nodes}

    def _of_kinds(self, node: Node) -> tuple[float, float, float]:
        """In int8, in float, and with a scale for each row."""
        elements, products = self._sizes[node.output], self._products[node]
        if not is_layer(node):
            rates = _PRELU if node.op.name == ops.BinaryKind.PRELU else _MOVE if rearranges(node) else _ARITHMETIC
            elements = max([elements, *(self._sizes.get(value, 0) for value in node.inputs)])
            elements *= not isinstance(node.op, ops.Reshape)
            narrow, wide = (elements * rates[i] + products * _PRODUCT[i] for i in range(2))
            return narrow, wide, wide
        x, weight = node.inputs[:2]
        rates = _DEPTHWISE_PRODUCT if is_depthwise(node) else _PRODUCT
        narrow, wide = (products * rates[i] + weight.type.size * _WEIGHT[i] + elements * _RESULT[i] for i in range(2))
        ranging = self._sizes[x] * (_DYNAMIC_ELEMENT + _DYNAMIC_ROW / int(weight.shape[-1]))
        return narrow, wide, narrow + ranging + elements * (_DYNAMIC_RESULT + _WIDE_RESULT)

    def of_node(self, node: Node, widths: Widths) -> float:
        narrow, wide, by_row = self._times[node]
        if widths.is_wide(node):
            return by_row if widths.rounds_input(node) else wide
        return narrow + self._sizes[node.output] * _WIDE_RESULT * widths.is_made_wide(node.output)

    def of_conversion(self, value: Value, widths: Widths) -> float:
        """What it takes to give a tensor's readers the type that its maker does not."""
        are_wide = [widths.is_wide(reader) for reader in widths.graph.consumers(value)]
        if widths.is_made_wide(value):
            return self._sizes[value] * _QUANTIZE * (not all(are_wide))
        return self._sizes[value] * _DEQUANTIZE * (any(are_wide) or value in widths.graph.outputs)

    def total(self, widths: Widths) -> float:
        nodes = sum(self.of_node(node, widths) for node in widths.graph.nodes)
        return nodes + sum(self.of_conversion(value, widths) for value in activations(self._sizes))
