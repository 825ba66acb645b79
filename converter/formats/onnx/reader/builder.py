"""The builder that converters get, which also holds what the import knows beyond the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pocketgraph.schema import ops
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.folding import FoldingBuilder
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import Quantization


class OnnxBuilder(FoldingBuilder):
    """A tensor that is float to ONNX may be a float16 constant or a quantized value here: see `widened`."""

    def __init__(self, producer: str) -> None:
        super().__init__()
        self.opset = 0
        self.wanted: tuple[bool, ...] = ()
        """For each output that the source node declares, whether anything reads it."""
        self.four_bit: set[Value] = set()
        """The constants that are int4 or uint4 in the source, and take a byte each here."""
        self.weights: dict[tuple[Value, Quantization], Value] = {}
        """Constants that were given a quantization, so that one that is dequantized twice is stored once."""
        self.resized: set[tuple[int, int, Dim]] = set()
        """Each fixed size of an input that the user replaced: its axis, the source's size and the new one."""
        self.batches: set[Dim] = set()
        """The first size of each input whose shape the user left alone."""
        self.squeezed: dict[Dim, str] = {}
        """The free sizes that a node takes for 1, and that node's name."""
        self.dynamic: dict[tuple[Value | None, ...], Value] = {}
        """For the three outputs of each `DynamicQuantizeLinear`, its input."""
        self.blends: dict[Value, tuple[Value, Callable[[Value], Value]]] = {}
        """For each result of blending integers, the input and the same blend for floats."""
        self.producer = producer
        """The program that wrote the file."""

    def inherited_quantization(self, op: ops.Op, inputs: Sequence[Value]) -> Quantization | None:
        """A result stays quantized only if that rounds nothing, as the source computes it in float."""
        return super().inherited_quantization(op, inputs) if op.rearranges or isinstance(op, ops.MaxPool) else None

    def apply(
        self, op: ops.Op, inputs: Sequence[Value], quantizations: Sequence[Quantization | None] = ()
    ) -> tuple[Value, ...]:
        outputs = super().apply(op, inputs, quantizations)
        if op.rearranges and outputs[0].is_constant and self.four_bit.issuperset(inputs[op.moved_inputs]):
            self.four_bit.update(outputs)
        return outputs
