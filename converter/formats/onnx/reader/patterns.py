"""Groups of nodes that mean one thing, gathered into one node before they are converted.

That node has the op type and the name of the group's main node, which are what an error shows, in a domain of our own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import onnx

from pocketgraph.converter.formats.onnx.nodes import op_name, schedule, source_name
from pocketgraph.converter.formats.onnx.reader.table import Datum
from pocketgraph.schema.graph import Value

DOMAIN = "pocketgraph"


def fuse(nodes: Sequence[Any], outputs: Sequence[str], names: Mapping[str, Datum]) -> Sequence[Any]:
    if not any(node.op_type in ("DynamicQuantizeLinear", "NonZero") for node in nodes):
        return nodes
    match = _Matcher({name: node for node in nodes for name in node.output}, names)
    return schedule([match.dynamic_layer(node) or match.masked_write(node) or node for node in nodes], outputs)


@dataclass(frozen=True)
class _Matcher:
    makers: Mapping[str, Any]
    names: Mapping[str, Datum]

    def dynamic_layer(self, node: Any) -> Any:
        """Dynamic quantization as ONNX Runtime's quantizer writes it, with `MatMulInteger` or `ConvInteger`:

        q, scale, zero = DynamicQuantizeLinear(x)
        y = Mul(Cast(MatMulInteger(q, weight, zero, weight_zero)), Mul(scale, weight_scale))
        """
        for left, right in permutations(node.input) if _is(node, "Mul", 2) else ():
            cast, scales = self._made(left, "Cast", 1), self._made(right, "Mul", 2)
            layer = cast and scales and self.makers.get(cast.input[0])
            if not layer or not (_is(layer, "MatMulInteger", 3, 4) or _is(layer, "ConvInteger", 3, 4)):
                continue
            source = self._made(layer.input[0], "DynamicQuantizeLinear", 1)
            if not source or not any(a.name == "to" and a.i == onnx.TensorProto.FLOAT for a in cast.attribute):
                continue
            # A vector of scales multiplies the last axis, which holds the output channels only in a matrix product.
            ranks = ((2, 0), (2, 1)) if layer.op_type == "MatMulInteger" else ((3, 0), (4, 0))
            for scale, weight_scale in permutations(scales.input):
                fits = (self._rank(layer.input[1]), self._rank(weight_scale)) in ranks
                if fits and list(source.output) == [layer.input[0], scale, layer.input[2]]:
                    return _gathered(layer, [source.input[0], layer.input[1], weight_scale, *layer.input[3:]], node)
        return None

    def masked_write(self, node: Any) -> Any:
        """PyTorch's `masked_scatter` and `x[mask] = source`. Only the sizes on the way depend on data:

        y = ScatterND(x, Transpose(NonZero(mask)), updates)

        The updates are `Slice(source, 0, count)` or `Reshape(Expand(source, ReduceSum(...)))`.
        """
        rows = self._made(node.input[1], "Transpose", 1) if _is(node, "ScatterND", 3) else None
        found = rows and self._made(rows.input[0], "NonZero", 1)
        if not (rows and found) or any(list(attribute.ints) != [1, 0] for attribute in rows.attribute):
            return None
        if any(attribute.s != b"none" for attribute in node.attribute):
            return None
        if cut := self._made(node.input[2], "Slice", 3, 4):
            source, starts, _, *axes = cut.input
            return _gathered(node, [node.input[0], found.input[0], source, starts, *axes], node)
        flat = self._made(node.input[2], "Reshape", 2)
        copies = flat and self._made(flat.input[0], "Expand", 2)
        if copies and self._made(copies.input[1], "ReduceSum", 1):
            return _gathered(node, [node.input[0], found.input[0], copies.input[0]], node)
        return None

    def _made(self, name: str, op: str, *input_counts: int) -> Any:
        maker = self.makers.get(name)
        return maker if maker is not None and _is(maker, op, *input_counts) else None

    def _rank(self, name: str) -> int | None:
        """That of a constant."""
        found = self.names.get(name)
        return found.type.rank if isinstance(found, Value) and found.is_constant else None


def _is(node: Any, op: str, *input_counts: int) -> bool:
    return op_name(node) == op and len(node.input) in input_counts


def _gathered(main: Any, inputs: Sequence[str], last: Any) -> Any:
    if not all(isinstance(name, str) for name in (*inputs, *last.output)):  # Protobuf takes only UTF-8 back.
        return None
    fields = {"input": inputs, "output": last.output, "attribute": main.attribute}
    return onnx.NodeProto(domain=DOMAIN, op_type=main.op_type, name=source_name(main), **fields)
