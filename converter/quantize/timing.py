"""An estimate of the CPU's time for a mix of precisions. It needs no clock, so a conversion always repeats.

The unit is an instruction of a Cortex-A76. The figures are fitted to counts of our kernels under qemu, call by call, in
seven mobile networks. `benchmarks.app_models --table instructions` shows whether they still keep widening in bounds.
"""

from collections.abc import Mapping

from pocketgraph.converter.quantize.affine import Affine
from pocketgraph.converter.quantize.layers import activations, is_depthwise, is_layer, rearranges
from pocketgraph.converter.quantize.precision import Widths, epilogues
from pocketgraph.schema import ops
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.specialize import specialize
from pocketgraph.schema.work import multiply_accumulates

# Each pair is for int8, and then for float. Unless it is named for something else, it is for an element.
_PRODUCT, _WEIGHT, _RESULT, _ROW = (0.076, 0.32), (0.18, 0.57), (2.2, 1.0), (2, 9)
_DEPTHWISE_PRODUCT, _DEPTHWISE_RESULT, _DEPTHWISE_INPUT = (0.19, 0.29), (2.4, 5.1), (0.27, 1.25)
_THIN, _THIN_INPUT = 4, (0.8, 0.9)
"""With fewer output channels, a layer takes this for the products of one, as most lanes of its vectors are idle."""
_MOVE, _OTHER = (0.7, 1.2), (3.0, 8.0)
_BY_NAME = {
    "add": (5.0, 2.0),
    "sub": (5.0, 2.0),
    "mul": (3.2, 2.7),
    "prelu": (7.0, 4.3),
    "resize": (9.3, 7.6),
    "max_pool": (1.6, 1.8),
    "average_pool": (4.7, 3.3),
    "mean": (0.7, 1.5),
    "reshape": (0.0, 0.0),
}
_HARD_SWISH_IN_EPILOGUE = 1.1
_QUANTIZE, _DEQUANTIZE, _AFFINE = 2.45, 2.5, 3.5
_QUANTIZE_IN_EPILOGUE, _AFFINE_BEFORE_QUANTIZE = 0.6, 1.6
_DYNAMIC_INPUT, _DYNAMIC_RESULT = 2.8, 1.3


class Timing:
    def __init__(self, graph: Graph, free_sizes: Mapping[str, int]) -> None:
        static = specialize(graph, free_sizes)
        self._sizes = {value: sized.type.size for value, sized in zip(graph.inputs, static.inputs, strict=True)}
        for node, sized in zip(graph.nodes, static.nodes, strict=True):
            self._sizes.update((value, each.type.size) for value, each in zip(node.outputs, sized.outputs, strict=True))
        self._epilogues, self._affines = epilogues(graph), set(filter(Affine.of, graph.nodes))
        self._layers: dict[Node | None, Node] = {layer: layer for layer in filter(is_layer, graph.nodes)}
        """The layer in whose call each node can be."""
        for node in graph.nodes:
            reader = graph.sole_consumer(node.output) if node in self._layers else None
            if reader in self._epilogues or reader in self._affines:
                self._layers[reader] = self._layers[node]
        products = map(multiply_accumulates, static.nodes)
        self._times = {node: self._of_kinds(node, count) for node, count in zip(graph.nodes, products, strict=True)}

    def _of_kinds(self, node: Node, products: int) -> tuple[float, float, float]:
        """In int8, in float, and with a scale for each row."""
        given, taken = self._sizes[node.output], max((self._sizes.get(value, 0) for value in node.inputs), default=0)
        terms: list[tuple[float, tuple[float, float]]]
        if not is_layer(node):
            rates = _BY_NAME.get(node.op.name, _MOVE if rearranges(node) else _OTHER)
            if isinstance(node.op, ops.Resize) and node.op.interpolation is ops.Interpolation.NEAREST:
                rates = _MOVE
            elif node in self._affines:  # In float, it counts among the conversions.
                rates = rates[0], 0
            elif node in self._epilogues and node.op.name == ops.UnaryKind.HARD_SWISH:
                rates = rates[0], _HARD_SWISH_IN_EPILOGUE
            terms = [(max(given, taken), rates), (products, _PRODUCT)]
        elif is_depthwise(node):
            terms = [(products, _DEPTHWISE_PRODUCT), (given, _DEPTHWISE_RESULT), (taken, _DEPTHWISE_INPUT)]
        else:
            weight = node.inputs[1].type
            outputs = weight.static_shape[0]
            terms = [(products / outputs, _THIN_INPUT) if outputs < _THIN else (products, _PRODUCT)]
            terms += [(weight.size, _WEIGHT), (given, _RESULT), (given / outputs, _ROW)]
        narrow, wide = (sum(count * rates[i] for count, rates in terms) for i in range(2))
        return narrow, wide, narrow + taken * _DYNAMIC_INPUT + given * _DYNAMIC_RESULT

    def of_node(self, node: Node, widths: Widths) -> float:
        narrow, wide, by_row = self._times[node]
        return (by_row if widths.rounds_input(node) else wide) if widths.is_wide(node) else narrow

    def of_conversion(self, value: Value, widths: Widths) -> float:
        """What it takes to give a tensor's readers the type that its maker does not."""
        maker, readers = widths.graph.producers.get(value), widths.graph.consumers(value)
        wide = [reader for reader in readers if widths.is_wide(reader)]
        if not widths.is_made_wide(value):
            return self._sizes[value] * _DEQUANTIZE * (bool(wide) or value in widths.graph.outputs)
        if readers and not wide:
            layer = self._layers.get(maker)
            is_fused = layer is not None and (is_depthwise(layer) or not widths.is_wide(layer))
            rounding = _QUANTIZE_IN_EPILOGUE if is_fused else _QUANTIZE
            return self._sizes[value] * (rounding + _AFFINE_BEFORE_QUANTIZE * (maker in self._affines))
        is_own_pass = maker in self._affines and not self._affines.issuperset(wide)
        return self._sizes[value] * (_QUANTIZE * (len(wide) < len(readers)) + _AFFINE * is_own_pass)

    def total(self, widths: Widths) -> float:
        nodes = sum(self.of_node(node, widths) for node in widths.graph.nodes)
        return nodes + sum(self.of_conversion(value, widths) for value in activations(self._sizes))
