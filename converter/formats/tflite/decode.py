"""From bytes to a `File`. Nothing is trusted: all is decoded here, once, under a budget, and every index is checked."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from flatbuffers import flexbuffers, number_types

from pocketgraph.converter.formats.tflite.file import (
    ABSENT,
    BLOCKWISE,
    DTYPES,
    IDENTIFIER,
    Blocks,
    DeclaredTensor,
    File,
    Operator,
    Scaling,
    Signature,
    Subgraph,
    Type,
    bindings,
)
from pocketgraph.converter.formats.tflite.sparse import Level, densify
from pocketgraph.schema import limits
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.types import Array

_NEWER_BUILTINS = {209: "STABLEHLO_CASE"}
_EXTERNAL_BUFFER_SLOT = 24
"""Both are newer than the bindings."""


def read(content: bytes) -> File:
    require(content[4:8] == IDENTIFIER, "it is not a TFLite file; check the path, or export the model again")
    with decoding():
        return _Reader(content).file()


@contextmanager
def decoding() -> Iterator[None]:
    """Python's flatbuffers has no verifier. These are what it raises on meeting an offset that leads nowhere."""
    try:
        yield
    except (struct.error, AssertionError, AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise Error("the file is damaged or cut short; copy or export it again") from error


def custom_number(options: bytes, name: str) -> float | None:
    """A number from a custom op's options, which are a FlexBuffer map. Other entries are not decoded."""
    with decoding():
        try:
            entry = flexbuffers.GetRoot(options).AsMap[name]
        except KeyError:
            return None
        number = float(entry.AsFloat if entry.IsFloat else entry.AsInt)
        require(abs(number) < 1 << 31, f"its option {name} is {number}; export the model again")
        return number


@cache
def _names(enumeration: str) -> dict[int, str]:
    return {code: name for name, code in vars(getattr(bindings(), enumeration)).items() if name[0] != "_"}


@cache
def _fields(table: str) -> dict[str, str]:
    """The accessors of an options table, by the fields' names in the schema."""
    prefix = f"{table}Add"
    accessors = [name.removeprefix(prefix) for name in vars(bindings()) if name.startswith(prefix)]
    return {re.sub(r"(?<=.)(?=[A-Z])", "_", accessor).lower(): accessor for accessor in accessors}


def _union(table: str, member: Any) -> Any:
    typed = getattr(bindings(), table)()
    typed.Init(member.Bytes, member.Pos)
    return typed


def _checked(index: int, count: int, least: int = 0) -> int:
    if not least <= index < count:
        raise IndexError(index)
    return index


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._budget = 4 * len(content)
        """In bytes. Tables may share their parts, so a small file could otherwise ask for any amount of work."""
        self._model = bindings().Model.GetRootAs(content)
        self._buffers = [self._buffer(buffer) for buffer in self._tables(self._model, "Buffers")]
        self._codes = [self._code(code) for code in self._tables(self._model, "OperatorCodes")]

    def file(self) -> File:
        version = self._model.Version()
        require(version == 3, f"its schema version is {version}, and only 3 is known; export the model again")
        subgraphs = tuple(map(self._subgraph, self._tables(self._model, "Subgraphs")))
        require(subgraphs, "it holds no graph; export the model again")
        signatures = tuple(self._signature(table, subgraphs) for table in self._tables(self._model, "SignatureDefs"))
        metadata = {}
        for table in self._tables(self._model, "Metadata"):
            self._spend(len(data := self._buffers[table.Buffer()]))
            metadata[self._text(table.Name())] = data.tobytes()
        return File(subgraphs, signatures, metadata)

    def _spend(self, amount: int) -> None:
        self._budget -= amount
        if self._budget < 0:
            raise OverflowError

    def _tables(self, table: Any, name: str) -> Iterator[Any]:
        count = getattr(table, f"{name}Length")()
        self._spend(16 * count)
        return map(getattr(table, name), range(count))

    def _vector(self, table: Any, name: str) -> Array:
        if not getattr(table, f"{name}Length")():
            return np.empty(0, np.int32)
        vector: Array = getattr(table, f"{name}AsNumpy")()
        self._spend(vector.size)
        return vector

    def _integers(self, table: Any, name: str) -> tuple[int, ...]:
        return tuple(self._vector(table, name).tolist())

    def _indices(self, table: Any, name: str, count: int, least: int = 0) -> tuple[int, ...]:
        return tuple(_checked(index, count, least) for index in self._integers(table, name))

    def _text(self, text: bytes | None) -> str:
        self._spend(len(text or b""))
        return (text or b"").decode(errors="replace")

    def _buffer(self, table: Any) -> Array:
        if table.Offset() > 1:  # Large models keep their weights after the flatbuffer.
            return np.frombuffer(self._content, np.uint8, table.Size(), table.Offset())
        return self._vector(table, "Data")

    def _code(self, table: Any) -> tuple[str, bool, int]:
        code = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
        name = _names("BuiltinOperator").get(code) or _NEWER_BUILTINS.get(code, f"builtin op {code}")
        return self._text(table.CustomCode()) if name == "CUSTOM" else name, name == "CUSTOM", table.Version()

    def _subgraph(self, table: Any) -> Subgraph:
        count = table.TensorsLength()
        return Subgraph(
            self._text(table.Name()),
            tuple(self._tensor(tensor, count) for tensor in self._tables(table, "Tensors")),
            tuple(self._operator(operator, count) for operator in self._tables(table, "Operators")),
            self._indices(table, "Inputs", count),
            self._indices(table, "Outputs", count),
        )

    def _tensor(self, table: Any, count: int) -> DeclaredTensor:
        name, type, shape = self._text(table.Name()), Type(table.Type()), self._integers(table, "Shape")
        with located(f"the tensor {quoted(name)}"):
            limits.RANK.check(len(shape), "it")
            require(min(shape, default=0) >= 0, f"its shape is {shape}; export the model again")
            external = table._tab.GetSlot(_EXTERNAL_BUFFER_SLOT, 0, number_types.Uint32Flags)
            require(not external, "its weights are in another file; export the model as one file")
            data = self._buffers[table.Buffer()] if table.Buffer() else None
            if data is not None and (sparsity := table.Sparsity()) is not None:
                data = self._dense(sparsity, type, shape, data)
            elif data is not None and not data.size:
                data = None
            scaling, blocks = self._quantization(table.Quantization(), count)
        signature = self._integers(table, "ShapeSignature")
        return DeclaredTensor(name, type, shape, data, scaling, blocks, signature, bool(table.IsVariable()))

    def _quantization(self, table: Any, count: int) -> tuple[Scaling | None, Blocks | None]:
        if table is None:
            return None, None
        if table.DetailsType() == BLOCKWISE:
            scales, zero_points, size = (table.Details().GetSlot(s, 0, number_types.Int32Flags) for s in (4, 6, 8))
            return None, Blocks(_checked(scales, count), _checked(zero_points, count, ABSENT), size)
        require(not table.DetailsType(), "its kind of quantization is not supported; quantize it by channel")
        scales = self._vector(table, "Scale")
        if not scales.any():
            return None, None
        return Scaling(scales, self._vector(table, "ZeroPoint"), table.QuantizedDimension()), None

    def _dense(self, table: Any, type: Type, shape: tuple[int, ...], data: Array) -> Array:
        def indices(kind: int, member: Any) -> Array:
            return self._vector(_union(_names("SparseIndexVector")[kind], member), "Values").astype(np.int64)

        dtype = DTYPES[type].numpy
        self._spend(math.prod(shape) * dtype.itemsize // 1024)
        levels = [
            Level(0, indices(d.ArraySegmentsType(), d.ArraySegments()), indices(d.ArrayIndicesType(), d.ArrayIndices()))
            if d.Format()
            else Level(d.DenseSize())
            for d in self._tables(table, "DimMetadata")
        ]
        order, blocked = self._integers(table, "TraversalOrder"), self._integers(table, "BlockMap")
        return densify(data.view(dtype), shape, levels, order, blocked).ravel().view(np.uint8)

    def _operator(self, table: Any, count: int) -> Operator:
        code, is_custom, version = self._codes[table.OpcodeIndex()]
        name, options = "", {}
        for union in "BuiltinOptions", "BuiltinOptions2":
            kind, member = getattr(table, f"{union}Type")(), getattr(table, union)()
            if kind and kind in _names(union) and member is not None:
                name = _names(union)[kind]
                typed = _union(name, member)
                options = {field: self._option(typed, accessor) for field, accessor in _fields(name).items()}
        return Operator(
            code,
            self._indices(table, "Inputs", count, ABSENT),
            self._indices(table, "Outputs", count),
            name,
            options,
            self._vector(table, "CustomOptions").tobytes() if is_custom else None,
            self._indices(table, "Intermediates", count),
            version,
        )

    def _option(self, table: Any, accessor: str) -> Any:
        if hasattr(table, f"{accessor}AsNumpy"):
            return tuple(self._vector(table, accessor).tolist())
        if hasattr(table, f"{accessor}Length"):
            return ()
        value = getattr(table, accessor)()
        return self._text(value) if value is None or isinstance(value, bytes) else value

    def _signature(self, table: Any, subgraphs: tuple[Subgraph, ...]) -> Signature:
        count = len(subgraphs[table.SubgraphIndex()].tensors)
        inputs, outputs = (
            {self._text(entry.Name()): _checked(entry.TensorIndex(), count) for entry in self._tables(table, side)}
            for side in ("Inputs", "Outputs")
        )
        return Signature(self._text(table.SignatureKey()), table.SubgraphIndex(), inputs, outputs)
