"""From a `File` to bytes."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np

from pocketgraph.converter.formats.tflite.file import (
    BLOCKWISE,
    IDENTIFIER,
    DeclaredTensor,
    File,
    Operator,
    Signature,
    Subgraph,
    bindings,
)
from pocketgraph.schema.errors import require
from pocketgraph.schema.types import Array

_ALIGNMENT = 16
_MOST_BYTES = (2 << 30) - (64 << 20)
"""Of weights: a flatbuffer ends at 2 GiB."""
_LAST_SHORT_CODE = 127
"""Older runtimes read an op's code from a field of one byte."""


def write(file: File) -> bytes:
    return _Writer().file(file)


class _Writer:
    def __init__(self) -> None:
        self._builder = flatbuffers.Builder(1 << 16)
        self._bindings = bindings()
        self._buffers = [self._table("Buffer")]
        self._by_digest: dict[bytes, int] = {}
        self._codes: dict[tuple[str, bool, int], int] = {}

    def file(self, file: File) -> bytes:
        subgraphs = [self._subgraph(subgraph) for subgraph in file.subgraphs]
        metadata = [
            self._table("Metadata", name=name, buffer=self._buffer(np.frombuffer(content, np.uint8)))
            for name, content in file.metadata.items()
        ]
        root = self._table(
            "Model",
            version=3,
            description="pocketgraph",
            operator_codes=[self._code(*code) for code in self._codes],
            subgraphs=subgraphs,
            buffers=self._buffers,
            metadata=metadata,
            signature_defs=[self._signature(signature) for signature in file.signatures],
        )
        self._builder.Finish(root, IDENTIFIER)
        return bytes(self._builder.Output())

    def _table(self, table: str, /, **fields: Any) -> int:
        """Fields go by their names in the schema. A tuple holds int32s, a list tables, and None is left out."""
        written = {name: self._field(value) for name, value in fields.items() if value is not None}
        getattr(self._bindings, f"{table}Start")(self._builder)
        for name, value in written.items():
            getattr(self._bindings, f"{table}Add{name.title().replace('_', '')}")(self._builder, value)
        return int(self._builder.EndObject())

    def _field(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._builder.CreateString(value, errors="replace")
        if isinstance(value, tuple | np.ndarray):
            return self._builder.CreateNumpyVector(np.array(value, np.int32) if isinstance(value, tuple) else value)
        return self._tables(value) if isinstance(value, list) else value

    def _tables(self, offsets: Sequence[int]) -> int:
        self._builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())

    def _buffer(self, data: Array | None) -> int:
        """Equal contents are stored once, also across subgraphs."""
        if data is None or not data.size:
            return 0
        digest = hashlib.sha256(data.data).digest()
        if digest not in self._by_digest:
            require(
                self._builder.Offset() + data.size < _MOST_BYTES, "it is over 2 GiB; make it smaller with --quantize"
            )
            self._builder.Prep(_ALIGNMENT, data.size)
            self._by_digest[digest] = len(self._buffers)
            self._buffers.append(self._table("Buffer", data=data))
        return self._by_digest[digest]

    def _code(self, name: str, is_custom: bool, version: int) -> int:
        code = getattr(self._bindings.BuiltinOperator, "CUSTOM" if is_custom else name)
        return self._table(
            "OperatorCode",
            builtin_code=code,
            deprecated_builtin_code=min(code, _LAST_SHORT_CODE),
            custom_code=name if is_custom else None,
            version=version,
        )

    def _subgraph(self, subgraph: Subgraph) -> int:
        return self._table(
            "SubGraph",
            name=subgraph.name,
            tensors=[self._tensor(tensor) for tensor in subgraph.tensors],
            operators=[self._operator(operator) for operator in subgraph.operators],
            inputs=subgraph.inputs,
            outputs=subgraph.outputs,
        )

    def _tensor(self, tensor: DeclaredTensor) -> int:
        return self._table(
            "Tensor",
            name=tensor.name,
            type=int(tensor.type),
            shape=tensor.shape,
            shape_signature=tensor.signature or None,
            has_rank=True,
            buffer=self._buffer(tensor.data),
            quantization=self._quantization(tensor),
            is_variable=tensor.is_variable,
        )

    def _quantization(self, tensor: DeclaredTensor) -> int | None:
        if (blocks := tensor.blocks) is not None:
            self._builder.StartObject(3)  # The table is newer than the bindings.
            for slot, number in enumerate((blocks.scales, blocks.zero_points, blocks.size)):
                self._builder.PrependInt32Slot(slot, number, 0)
            return self._table("QuantizationParameters", details_type=BLOCKWISE, details=self._builder.EndObject())
        if (scaling := tensor.scaling) is None:
            return None
        return self._table(
            "QuantizationParameters",
            scale=scaling.scales.astype(np.float32),
            zero_point=scaling.zero_points.astype(np.int64),
            quantized_dimension=scaling.axis,
        )

    def _operator(self, operator: Operator) -> int:
        custom, options = operator.custom_options, {}
        if table := operator.options_table:
            union = "" if hasattr(self._bindings.BuiltinOptions, table) else "2"
            options[f"builtin_options{union}_type"] = getattr(getattr(self._bindings, f"BuiltinOptions{union}"), table)
            options[f"builtin_options{union}"] = self._table(table, **operator.options)
        return self._table(
            "Operator",
            opcode_index=self._codes.setdefault(
                (operator.code, custom is not None, operator.version), len(self._codes)
            ),
            inputs=operator.inputs,
            outputs=operator.outputs,
            intermediates=operator.intermediates or None,
            custom_options=None if custom is None else np.frombuffer(custom, np.uint8),
            **options,
        )

    def _signature(self, signature: Signature) -> int:
        def entries(names: Mapping[str, int]) -> list[int]:
            return [self._table("TensorMap", name=name, tensor_index=index) for name, index in names.items()]

        return self._table(
            "SignatureDef",
            signature_key=signature.key,
            subgraph_index=signature.subgraph,
            inputs=entries(signature.inputs),
            outputs=entries(signature.outputs),
        )
