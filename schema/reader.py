"""From a `.pocket` file to a verified `Model` whose constants are views of the memory-mapped file.

Python's flatbuffers has no verifier. It does raise on any read past the end, so the file is decoded once, under a
budget of work, into plain objects, and `verify` then judges those.
"""

import struct
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache
from typing import Any, TypeVar

import numpy as np

from pocketgraph.schema import dims, files, limits
from pocketgraph.schema.container import FORMAT_VERSION, unframe
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.generated import model_generated as fb
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Entry, Layout, Model, Partition, Placement, Plan, Preprocessing
from pocketgraph.schema.ops import OPS, Op
from pocketgraph.schema.ops.attributes import Attribute, attributes
from pocketgraph.schema.types import Arithmetic, Array, DType, Quantization, Rounding, TensorType, unpack_int4
from pocketgraph.schema.verify import verify

T = TypeVar("T")
E = TypeVar("E", bound=Enum)

_NEWER = "it was made by a newer pocketgraph; upgrade, or convert the model again with this one"
_WORK_PER_BYTE = 64
"""Tables may share strings and vectors, so a small file could ask for endless decoding. Real ones need about 2."""
_TABLE_WORK = 256


def load(path: files.PathLike, *, checksum: bool = True) -> Model:
    content = files.mapped(path)
    with located(quoted(path)):
        return parse(content, checksum=checksum)


def parse(content: bytes | memoryview, *, checksum: bool = True) -> Model:
    flatbuffer, segment = unframe(memoryview(content), checksum)
    try:
        model = _Reader(flatbuffer, segment).model()
    except (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Error("it is damaged: its graph cannot be decoded; copy or convert it again") from error
    verify(model)
    return model


class _Reader:
    def __init__(self, flatbuffer: memoryview, segment: memoryview) -> None:
        self._root, self._segment = fb.Model.GetRootAs(flatbuffer), segment
        self._work = _WORK_PER_BYTE * (len(flatbuffer) + len(segment)) + (1 << 20)
        self._constants: Sequence[Value] = ()
        self._symbols: dict[str, Dim] = {}
        self._expressions: dict[str, Dim] = {}
        self._depth = 0

    def model(self) -> Model:
        root = self._root
        version = root.FormatVersion()
        require(version <= FORMAT_VERSION, f"its format is version {version}, not {FORMAT_VERSION}: {_NEWER}")
        require(version, "it states no format version; copy or convert it again")
        self._constants = self._each(root, "Constants", self._tensor)
        require(all(value.is_constant for value in self._constants), "a constant has no data")
        return Model(
            entries=self._each(root, "Entries", self._entry),
            states=dict(self._each(root, "States", lambda t: (self._text(t.Name()), self._constants[t.Initial()]))),
            rounding=_member(Rounding, fb.Rounding, root.Rounding()),
            preprocessing=root.Preprocessing() and self._preprocessing(root.Preprocessing()),
            labels=self._each(root, "Labels", self._text),
            profile=self._text(root.Profile()),
            metadata=dict(self._each(root, "Metadata", lambda t: (self._text(t.Key()), self._text(t.Value())))),
            attachments=dict(self._each(root, "Attachments", lambda t: (self._text(t.Name()), self._copy(t.Data())))),
            arithmetic=_member(Arithmetic, fb.Arithmetic, root.Arithmetic()),
        )

    def _preprocessing(self, table: Any) -> Preprocessing:
        layout = _member(Layout, fb.Layout, table.Layout()) if table.Layout() else None
        return Preprocessing(
            self._numbers(table.MeanAsNumpy()), self._numbers(table.StdAsNumpy()), table.Resize(), layout
        )

    def _entry(self, table: Any) -> Entry:
        symbols = self._each(table, "Symbols", lambda t: (self._text(t.Name()), t.Low(), t.High()))
        self._symbols, self._expressions = {name: dims.symbol(name, low, high) for name, low, high in symbols}, {}
        names = (self._each(table, field, self._text) for field in ("InputNames", "OutputNames", "Reads", "Writes"))
        inputs, outputs, reads, writes = names
        return Entry(
            self._text(table.Name()), self._graph(table.Graph()), inputs, outputs, reads, writes, self._plan(table)
        )

    def _plan(self, entry: Any) -> Plan | None:
        if entry.PartitionsIsNone():
            return None
        placements: dict[int, Placement] = {}

        def partition(table: Any) -> Partition:
            delegate, nodes = self._text(table.Delegate()), self._numbers(table.NodesAsNumpy())
            for index, reason in zip(nodes, self._each(table, "Reasons", self._text), strict=True):
                placements[index] = Placement(delegate, reason)
            return Partition(delegate, nodes, table.Version(), self._copy(table.Blob()))

        partitions = self._each(entry, "Partitions", partition)
        return Plan(tuple(placements[index] for index in range(len(placements))), partitions)

    def _graph(self, table: Any) -> Graph:
        limits.NESTING.check(self._depth, "it")
        limits.NODES.check(table.NodesLength(), "it")
        tensors = self._each(table, "Tensors", self._tensor)

        def values(vector: Any) -> tuple[Value, ...]:
            return tuple(tensors[i] if i >= 0 else self._constants[-1 - i] for i in self._numbers(vector))

        def node(table: Any) -> Node:
            name = self._text(table.Name())
            with located(f"node {quoted(name)}"):
                return Node(self._op(table), values(table.InputsAsNumpy()), values(table.OutputsAsNumpy()), name)

        self._depth += 1
        nodes = self._each(table, "Nodes", node)
        self._depth -= 1
        return Graph(values(table.InputsAsNumpy()), nodes, values(table.OutputsAsNumpy()))

    def _op(self, node: Any) -> Op:
        key = self._text(node.Op())
        if key not in OPS:
            raise Error(f"the op {quoted(key)} is unknown: {_NEWER}")
        declared = attributes(key)

        def attribute(table: Any) -> tuple[str, Any]:
            name = self._text(table.Name())
            if name not in declared:
                raise Error(f"{key} has no attribute {quoted(name)}: {_NEWER}")
            return name, self._attribute(table, declared[name])

        return OPS[key](**dict(self._each(node, "Attributes", attribute)))

    def _attribute(self, table: Any, declared: Attribute) -> Any:
        if declared.element is Graph:
            return self._graph(table.Graph())
        if declared.element is float:
            items = self._numbers(table.FloatsAsNumpy())
        elif declared.element in (int, bool):
            items = tuple(map(declared.element, self._numbers(table.IntegersAsNumpy())))
        elif declared.element == Dim:
            items = self._sizes(table, table.IntegersAsNumpy())
        else:
            text = self._text(table.Text())
            require(text in list(declared.element), f"{quoted(text)} is unknown: {_NEWER}")
            return declared.element(text)
        require(declared.length in (None, len(items)), f"an attribute has {len(items)} items, not {declared.length}")
        return items if declared.is_tuple else items[0]

    def _tensor(self, table: Any) -> Value:
        name, dtype = self._text(table.Name()), _member(DType, fb.DType, table.Dtype())
        shape, quantization, span = self._sizes(table, table.ShapeAsNumpy()), table.Quantization(), table.Data()
        limits.RANK.check(len(shape), "a tensor")
        type = TensorType(dtype, shape, quantization and self._quantization(quantization, dtype, shape))
        return Value(name, type, span and self._data(span, type))

    def _data(self, span: Any, type: TensorType) -> Array:
        content = self._span(span)
        if span.Offset() % 16 or len(content) != type.nbytes:
            raise Error(f"a constant of {type} has the wrong storage")
        if type.dtype is DType.INT4:
            return np.frombuffer(content, np.uint8)
        if type.dtype is DType.BOOL:
            self._spend(len(content))
            require(np.frombuffer(content, np.uint8).max(initial=0) <= 1, "a bool constant holds other numbers")
        return np.frombuffer(content, type.dtype.numpy).reshape(type.static_shape)

    def _quantization(self, table: Any, dtype: DType, shape: Shape) -> Quantization:
        scales, zero_points = table.ScalesAsNumpy(), table.ZeroPointsAsNumpy()
        axis, block_size = table.Axis(), table.BlockSize()
        if compact := table.ScalesIsNone():
            scales = np.frombuffer(self._span(table.HalfScales()), np.float16)
            if dtype is DType.INT4:
                zero_points = unpack_int4(np.frombuffer(self._span(table.Int4ZeroPoints()), np.uint8), scales.shape)
        self._spend(scales.size)
        if block_size:
            blocks = dims.static((*shape[:axis], dims.ceil_div(shape[axis], block_size), *shape[axis + 1 :]))
            scales, zero_points = scales.reshape(blocks), zero_points.reshape(blocks if zero_points.size > 1 else ())
        return Quantization(dtype, scales, zero_points, None if axis < 0 else axis, block_size, compact)

    def _sizes(self, table: Any, vector: Any) -> Shape:
        integers, texts = self._numbers(vector), self._each(table, "Expressions", self._text)
        if not texts:
            return integers
        for text in set(texts) - self._expressions.keys() - {""}:
            self._spend(_TABLE_WORK * len(text) // 8)
            self._expressions[text] = dims.parse(text, self._symbols)
        return tuple(self._expressions.get(text, size) for size, text in zip(integers, texts, strict=True))

    def _span(self, span: Any) -> memoryview:
        start = span.Offset()
        end = start + span.Size()
        require(end <= len(self._segment), "some of its weights lie outside it; copy or convert it again")
        return self._segment[start:end]

    def _copy(self, span: Any) -> bytes:
        content = self._span(span) if span else b""
        self._spend(len(content))
        return bytes(content)

    def _each(self, table: Any, field: str, decode: Callable[[Any], T]) -> tuple[T, ...]:
        count, item = getattr(table, f"{field}Length")(), getattr(table, field)
        self._spend(_TABLE_WORK * count)
        return tuple(decode(item(i)) for i in range(count))

    def _numbers(self, vector: Any) -> tuple[Any, ...]:
        if not isinstance(vector, np.ndarray):  # The bindings give 0 for a vector that is absent.
            return ()
        self._spend(8 * vector.size)
        return tuple(vector.tolist())

    def _text(self, raw: bytes | None) -> str:
        self._spend(len(raw or b""))
        return raw.decode() if raw else ""

    def _spend(self, work: int) -> None:
        self._work -= work
        if self._work < 0:
            raise Error("it is damaged: it lists more than it can hold; copy or convert it again")


def _member(kind: type[E], stored: type, number: int) -> E:
    """The member of `kind` that has the name which the schema's enumeration gives to `number`."""
    members: dict[int, E] = _members(kind, stored)
    if number not in members:
        raise Error(f"its {kind.__name__} {number} is unknown: {_NEWER}")
    return members[number]


@cache
def _members(kind: type[Enum], stored: type) -> dict[int, Any]:
    return {getattr(stored, member.name): member for member in kind}
