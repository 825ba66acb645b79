"""What writers append ONNX nodes with.

A writer computes on real numbers, as our ops do. Each read of a quantized value becomes a `DequantizeLinear` of its
own and each quantized result a `QuantizeLinear`, which is the pattern that vendors' compilers match.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from pocketgraph.converter.formats.common import Unsupported
from pocketgraph.converter.formats.onnx.tables import CODES, COMPARISONS
from pocketgraph.converter.formats.size_writer import SizeWriter
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import Array, DType, Quantization, TensorType, pack_int4

BASE_OPSET = 18
_INDEXING = "ArgMax", "ArgMin", "NonMaxSuppression", "Shape", "Size"
_ACTIVATIONS = DType.INT8, DType.UINT8, DType.INT16, DType.UINT16


@dataclass(frozen=True)
class TensorRef:
    """A tensor of the ONNX graph."""

    name: str
    dtype: DType


Operand: TypeAlias = TensorRef | Value | Array | float | Sequence[int] | None
"""A number takes the type of the node's other operands, a sequence is int64, and None leaves an input out."""


@dataclass
class Document:
    """What all the graphs of one file share. Subgraphs see the main graph's initializers and sizes."""

    opset: int = BASE_OPSET
    initializers: list[Any] = field(default_factory=list)
    constants: dict[object, TensorRef] = field(default_factory=dict)
    """The initializers, by the value or the contents that each holds."""
    size_nodes: list[Any] = field(default_factory=list)
    """They read only the inputs' shapes and the main graph's counts, so every subgraph can see them."""
    sizes: SizeWriter[TensorRef] = field(init=False)
    unsupported: Unsupported = field(default_factory=Unsupported)
    _names: set[str] = field(default_factory=set)
    _repeats: Counter[str] = field(default_factory=Counter)

    def unique(self, stem: str) -> str:
        """A name that no tensor has. ONNX takes an empty one for an absent input."""
        name = stem = stem.encode(errors="backslashreplace").decode() or "tensor"
        while name in self._names:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self._names.add(name)
        return name


class Emitter:
    """One graph or subgraph: `w("Mul", x, 0.5)` appends a node and gives its output."""

    def __init__(self, document: Document, name: str = "", nodes: list[Any] | None = None) -> None:
        self.document = document
        self.name = name
        """The source layer that is being written."""
        self.nodes = [] if nodes is None else nodes
        self.tensors: dict[Value, TensorRef] = {}
        """Each value that is not a constant, as it is stored."""

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> TensorRef:
        return self.several(op_type, inputs, 1, **attributes)[0]

    def several(
        self, op_type: str, inputs: Sequence[Operand], outputs: int | Sequence[DType], **attributes: Any
    ) -> list[TensorRef]:
        """`outputs` is their types, or how many there are of the type that the op gives for its inputs."""
        read = [self.widened(x) if isinstance(x, Value) else x for x in inputs]
        dtype = next((x.dtype for x in read[op_type == "Where" :] if isinstance(x, TensorRef)), DType.INT64)
        names = ["" if x is None else self._tensor(x, dtype).name for x in read]
        while names and not names[-1]:
            names.pop()
        if isinstance(outputs, int):
            given = DType.BOOL if op_type in COMPARISONS else DType.INT64 if op_type in _INDEXING else dtype
            outputs = [given] * outputs
        results = [TensorRef(self.document.unique(f"{self.name}/{op_type}"), dtype) for dtype in outputs]
        stated = {key: value for key, value in attributes.items() if value is not None}
        self.nodes.append(helper.make_node(op_type, names, [x.name for x in results], results[0].name, **stated))
        return results

    def needs(self, opset: int) -> None:
        """Every op that is written means the same from `BASE_OPSET` on, so the file's opset can rise at any time."""
        self.document.opset = max(self.document.opset, opset)

    def cast(self, x: TensorRef | Value, dtype: DType) -> TensorRef:
        x = self.widened(x)
        return x if x.dtype is dtype else self.several("Cast", [x], [dtype], to=CODES[dtype])[0]

    def subgraph(
        self,
        inputs: Iterable[TensorType],
        build: Callable[[Emitter, list[TensorRef]], Sequence[TensorRef]],
        outputs: Iterable[TensorType],
    ) -> Any:
        inner, types = Emitter(self.document, self.name), list(inputs)
        given = [TensorRef(self.document.unique(f"{self.name}/input"), type.dtype) for type in types]
        results = [inner("Identity", x) for x in build(inner, given)]  # A subgraph must make its own outputs.
        sides = [list(map(declared, side, types)) for side, types in ((given, types), (results, list(outputs)))]
        return helper.make_graph(inner.nodes, self.document.unique(f"{self.name}/graph"), *sides)

    # Constants.

    def literal(self, array: Array, name: str = "") -> TensorRef:
        """An initializer. Equal ones are stored once."""
        dtype = DType.of(array.dtype)
        key = dtype, array.shape, array.tobytes()
        if key not in self.document.constants:
            self.document.constants[key] = self._initializer(array, dtype, name or f"{self.name}/constant")
        return self.document.constants[key]

    def _initializer(self, array: Array, dtype: DType, name: str) -> TensorRef:
        name = self.document.unique(name)
        if dtype is DType.INT4:
            packed = pack_int4(array).tobytes()
            proto = TensorProto(name=name, data_type=TensorProto.INT4, dims=array.shape, raw_data=packed)
        else:
            proto = numpy_helper.from_array(np.asarray(array, dtype.numpy), name)
        self.document.initializers.append(proto)
        return TensorRef(name, dtype)

    def _tensor(self, x: TensorRef | Array | float | Sequence[int], dtype: DType) -> TensorRef:
        if isinstance(x, TensorRef):
            return x
        if isinstance(x, np.ndarray):
            return self.literal(x)
        with np.errstate(over="ignore"):
            return self.literal(np.array(x, np.int64 if isinstance(x, Sequence) else dtype.numpy))

    # Between how a value is stored and the numbers that it stands for.

    def stored(self, value: Value, dtype: DType | None = None) -> TensorRef:
        """`dtype` narrows a constant whose elements all fit."""
        if not value.is_constant:
            return self.tensors[value]
        key = value, dtype or value.dtype
        if key not in self.document.constants:
            self.document.constants[key] = self._initializer(value.elements, key[1], value.name or self.name)
        return self.document.constants[key]

    def widened(self, x: TensorRef | Value) -> TensorRef:
        if isinstance(x, TensorRef):
            return x
        if (found := x.quantization) is None:
            return self.cast(self.stored(x), x.type.real.dtype)
        if x.dtype in (*_ACTIVATIONS, DType.INT4):
            return self._converted("DequantizeLinear", self.stored(x), found, DType.FLOAT32)
        if x.is_constant and found.symmetric and np.array_equal(x.elements, x.elements.astype(np.int32)):
            bias = Quantization(DType.INT32, found.scales, 0, found.axis, found.block_size)
            return self._converted("DequantizeLinear", self.stored(x, DType.INT32), bias, DType.FLOAT32)
        scales, zero_points = found.spread(x.type.static_shape if found.axis is not None else ())
        return self(
            "Mul", self("Sub", self.cast(self.stored(x), DType.FLOAT32), zero_points.astype(np.float32)), scales
        )

    def store(self, real: TensorRef, type: TensorType) -> TensorRef:
        if type.quantization is None:
            return self.cast(real, type.dtype)
        require(type.dtype in _ACTIVATIONS, f"it quantizes to {type.dtype}, and ONNX only to 8 or 16 bits")
        return self._converted("QuantizeLinear", real, type.quantization, type.dtype)

    def _converted(self, op_type: str, x: TensorRef, found: Quantization, dtype: DType) -> TensorRef:
        if found.dtype.bits in (4, 16) or found.block_size:
            self.needs(21)
        shape = () if found.per_tensor else found.scales.shape
        scales = self.literal(found.scales.reshape(shape), name=f"{x.name}/scale")
        # ONNX Runtime cannot make weights unsigned, as it must on older x86, if they share their zero points.
        zero_points = self._initializer(found.zero_points.reshape(shape), found.dtype, f"{x.name}/zero_point")
        inputs = x, scales, zero_points
        return self.several(op_type, inputs, [dtype], axis=found.axis, block_size=found.block_size or None)[0]


def declared(tensor: TensorRef, type: TensorType) -> Any:
    """A graph's input or output."""
    shape = [size if isinstance(size, int) else str(size) for size in type.shape]
    return helper.make_tensor_value_info(tensor.name, CODES[type.dtype], shape)
