"""From a `Model` to a `.pocket` file. The same model always gives the same bytes."""

import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, TypeAlias

import flatbuffers
import numpy as np

from pocketgraph.schema import dims, files
from pocketgraph.schema.container import FORMAT_VERSION, IDENTIFIER, SEGMENT_ALIGNMENT, frame
from pocketgraph.schema.dims import Dim, Expr
from pocketgraph.schema.errors import Error
from pocketgraph.schema.generated import model_generated as fb
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.model import Entry, Model, Partition, Plan, StoredProgram
from pocketgraph.schema.ops.attributes import attributes
from pocketgraph.schema.specialize import free_sizes
from pocketgraph.schema.types import DType, Quantization, pack_int4
from pocketgraph.schema.verify import verify

_SMALL_BYTES, _SMALL_ALIGNMENT = 256, 16
_PROGRAM_VERSION = 1

Span: TypeAlias = tuple[int, int]


def save(model: Model, path: files.PathLike, programs: Sequence[StoredProgram] = ()) -> None:
    """`programs` has one for each entry. Without them, only Python can run the file."""
    files.write_bytes(path, _pieces(model, programs))


def serialize(model: Model, programs: Sequence[StoredProgram] = ()) -> bytes:
    return b"".join(_pieces(model, programs))


def lend(model: Model, programs: Sequence[StoredProgram]) -> tuple[bytes, list[Value]]:
    """For the C library in this process: a flatbuffer of the programs alone, whose spans are positions in the list."""
    lent: list[Value] = []

    def place(value: Value) -> Span:
        lent.append(value)
        return len(lent) - 1, value.type.nbytes

    return _Writer(place, with_portable_graphs=False).finish(model, programs), lent


def stored_bytes(value: Value) -> memoryview:
    assert value.data is not None
    return value.data.reshape(-1).view(np.uint8).data


def _pieces(model: Model, programs: Sequence[StoredProgram]) -> Iterator[bytes | memoryview]:
    verify(model)
    segment = _Segment()
    flatbuffer = _Writer(lambda value: segment.place(stored_bytes(value))).finish(model, programs)
    return frame(flatbuffer, segment.pieces)


class _Segment:
    def __init__(self) -> None:
        self.pieces: list[bytes | memoryview] = []
        self._size = 0
        self._placed: dict[tuple[int, int], tuple[int, memoryview]] = {}

    def place(self, content: memoryview) -> Span:
        """The offset and size of `content`, which is added unless the same bytes are there already."""
        key = len(content), zlib.crc32(content)
        if key in self._placed and np.array_equal(self._placed[key][1], content):
            return self._placed[key][0], len(content)
        gap = -self._size % (_SMALL_ALIGNMENT if len(content) < _SMALL_BYTES else SEGMENT_ALIGNMENT)
        offset = self._size + gap
        self.pieces += [bytes(gap), content]
        self._size, self._placed[key] = offset + len(content), (offset, content)
        return offset, len(content)


class _Writer:
    """Each method adds one table to the flatbuffer, and returns its offset."""

    def __init__(self, place: Callable[[Value], Span], with_portable_graphs: bool = True) -> None:
        self.builder = flatbuffers.Builder()
        self._place, self._with_portable_graphs = place, with_portable_graphs
        self._constants: dict[Value, int] = {}
        self._quantizations: dict[tuple[Quantization, tuple[int, ...]], int] = {}
        self._written: dict[Hashable, int] = {}
        """Tensors, nodes and graphs, which a stored program shares with the portable graph where it can."""

    def finish(self, model: Model, programs: Sequence[StoredProgram]) -> bytes:
        self.builder.Finish(self._model(model, programs), IDENTIFIER)
        return bytes(self.builder.Output())

    def _model(self, model: Model, programs: Sequence[StoredProgram]) -> int:
        entries = [self._entry(entry, program) for entry, program in zip_longest(model.entries, programs)]
        attachments = [
            self._table("Attachment", Name=n, Data=self._span(data)) for n, data in model.attachments.items()
        ]
        states = [self._table("State", Name=name, Initial=self._constant(v)) for name, v in model.states.items()]
        preprocessing = model.preprocessing and self._table(
            "Preprocessing",
            Mean=np.array(model.preprocessing.mean, np.float64),
            Std=np.array(model.preprocessing.std, np.float64),
            Resize=model.preprocessing.resize,
            Layout=getattr(fb.Layout, model.preprocessing.layout.name) if model.preprocessing.layout else None,
        )
        return self._table(
            "Model",
            FormatVersion=FORMAT_VERSION,
            Entries=entries,
            Constants=[self._tensor(value) for value in self._constants],
            States=states,
            Rounding=getattr(fb.Rounding, model.rounding.name),
            Preprocessing=preprocessing,
            Labels=list(model.labels),
            Profile=model.profile,
            Metadata=[self._table("Metadata", Key=key, Value=value) for key, value in model.metadata.items()],
            Attachments=attachments or None,
            Arithmetic=getattr(fb.Arithmetic, model.arithmetic.name),
        )

    def _entry(self, entry: Entry, program: StoredProgram | None) -> int:
        symbols = *free_sizes(entry.graph.inputs), *entry.graph.binders
        return self._table(
            "Entry",
            Name=entry.name,
            Symbols=[self._table("Symbol", Name=s.name, Low=s.low, High=min(s.high, 2**63 - 1)) for s in symbols],
            Graph=self._graph(entry.graph, {}) if self._with_portable_graphs else None,
            InputNames=list(entry.input_names),
            Reads=list(entry.reads),
            OutputNames=list(entry.output_names),
            Writes=list(entry.writes),
            Partitions=entry.plan and [self._partition(part, entry.plan) for part in entry.plan.partitions],
            Program=program and self._program(program),
        )

    def _program(self, program: StoredProgram) -> int:
        graph = program.graph and self._graph(program.graph, program.tables)
        return self._table("Program", Version=_PROGRAM_VERSION, Graph=graph, Refusal=program.refusal or None)

    def _span(self, content: bytes) -> Span:
        return self._place(constant(np.frombuffer(content, np.uint8)))

    def _once(self, key: Hashable, write: Callable[[], int]) -> int:
        if key not in self._written:
            self._written[key] = write()
        return self._written[key]

    def _partition(self, partition: Partition, plan: Plan) -> int:
        return self._table(
            "Partition",
            Delegate=partition.delegate,
            Nodes=np.array(partition.nodes, np.int32),
            Reasons=[plan.placements[index].reason for index in partition.nodes],
            Version=partition.version,
            Blob=self._span(partition.blob) if partition.blob else None,
        )

    def _graph(self, graph: Graph, tables: Mapping[Node, Value]) -> int:
        tensors = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        positions = {value: i for i, value in enumerate(tensors)}

        def references(values: Sequence[Value]) -> tuple[int, ...]:
            return tuple(-1 - self._constant(v) if v.is_constant else positions[v] for v in values)

        def node_table(node: Node) -> int:
            stated = [
                (name, self._graph(value, tables) if isinstance(value, Graph) else value, attribute.element)
                for name, attribute in attributes(node.op.key).items()
                if (value := getattr(node.op, name)) != getattr(type(node.op), name, None) or attribute.required
            ]
            inputs, outputs = references(node.inputs), references(node.outputs)
            (lookup,) = references([tables[node]]) if node in tables else (None,)
            key = node, inputs, outputs, lookup, *(value for _, value, element in stated if element is Graph)
            return self._once(key, lambda: self._node(node, stated, inputs, outputs, lookup))

        nodes = [node_table(node) for node in graph.nodes]
        return self._once(
            (graph, *nodes),
            lambda: self._table(
                "Graph",
                Tensors=[self._once(value, partial(self._tensor, value)) for value in tensors],
                Nodes=nodes,
                Inputs=np.array(references(graph.inputs), np.int32),
                Outputs=np.array(references(graph.outputs), np.int32),
            ),
        )

    def _node(
        self, node: Node, stated: Sequence[Any], inputs: Sequence[int], outputs: Sequence[int], lookup: int | None
    ) -> int:
        return self._table(
            "Node",
            Name=node.name,
            Op=node.op.key,
            Attributes=[self._attribute(*attribute) for attribute in stated],
            Inputs=np.array(inputs, np.int32),
            Outputs=np.array(outputs, np.int32),
            Lookup=lookup,
        )

    def _attribute(self, name: str, value: Any, element: object) -> int:
        """A subgraph has been written, and is given by its offset."""
        if element is Graph:
            return self._table("Attribute", Name=name, Graph=value)
        if isinstance(value, str):
            return self._table("Attribute", Name=name, Text=str(value))
        items = value if isinstance(value, tuple) else (value,)
        if element is float:
            return self._table("Attribute", Name=name, Floats=np.array(items, np.float64))
        integers, expressions = _sizes(items)
        return self._table("Attribute", Name=name, Integers=integers, Expressions=expressions)

    def _constant(self, value: Value) -> int:
        return self._constants.setdefault(value, len(self._constants))

    def _tensor(self, value: Value) -> int:
        shape, expressions = _sizes(value.shape)
        return self._table(
            "Tensor",
            Name=value.name,
            Dtype=getattr(fb.DType, value.dtype.name),
            Shape=shape,
            Expressions=expressions,
            Quantization=value.quantization and self._quantization(value.quantization),
            Data=None if value.data is None else self._place(value),
        )

    def _quantization(self, quantization: Quantization) -> int:
        key = quantization, quantization.scales.shape
        if key not in self._quantizations:
            scales, zero_points = quantization.scales.ravel(), quantization.zero_points.ravel()
            has_nibbles = quantization.compact and quantization.dtype is DType.INT4
            shared = zero_points[:1] if (zero_points == zero_points[0]).all() else zero_points
            self._quantizations[key] = self._table(
                "Quantization",
                Scales=None if quantization.compact else scales,
                HalfScales=self._place(constant(scales.astype(np.float16))) if quantization.compact else None,
                ZeroPoints=None if has_nibbles else shared,
                Int4ZeroPoints=self._place(constant(pack_int4(zero_points))) if has_nibbles else None,
                Axis=quantization.axis,
                BlockSize=quantization.block_size,
            )
        return self._quantizations[key]

    def _table(self, kind: str, **values: Any) -> int:
        """A tuple is a `Span`, an array a vector of numbers, a list one of strings or tables, and None is left out."""
        ready = {name: self._child(value) for name, value in values.items() if value is not None}
        getattr(fb, f"{kind}Start")(self.builder)
        for name, value in ready.items():
            field = fb.CreateSpan(self.builder, *value) if isinstance(value, tuple) else value
            getattr(fb, f"{kind}Add{name}")(self.builder, field)
        return int(getattr(fb, f"{kind}End")(self.builder))

    def _child(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.builder.CreateSharedString(value, errors="backslashreplace")
        if isinstance(value, np.ndarray):
            return self.builder.CreateNumpyVector(value)
        if isinstance(value, list):
            offsets = [self._child(item) for item in value]
            self.builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                self.builder.PrependUOffsetTRelative(offset)
            return self.builder.EndVector()
        return value


def _sizes(sizes: Sequence[Dim]) -> tuple[Any, list[str] | None]:
    try:
        integers = np.array([0 if isinstance(size, Expr) else size for size in sizes], np.int64)
    except OverflowError:
        raise Error(f"the numbers {tuple(sizes)} do not fit in 64 bits") from None
    if dims.is_static(sizes):
        return integers, None
    return integers, [str(size) if isinstance(size, Expr) else "" for size in sizes]
