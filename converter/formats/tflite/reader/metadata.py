"""Class names and image normalization from `TFLITE_METADATA`, a flatbuffer of its own, and the zip after the model."""

from __future__ import annotations

import io
import lzma
import warnings
import zipfile
import zlib
from dataclasses import dataclass, replace

import numpy as np
from flatbuffers import encode, number_types, packer, table

from pocketgraph.converter.formats.annotations import UNREADABLE, Annotations
from pocketgraph.converter.formats.tflite.decode import decoding
from pocketgraph.converter.formats.tflite.file import File
from pocketgraph.schema.errors import Error, Notice, require
from pocketgraph.schema.model import Layout, Model, Preprocessing
from pocketgraph.schema.types import DType
from pocketgraph.schema.verify import check_preprocessing

# The positions of fields in their tables, and two enumerations' values. No bindings install without TensorFlow.
_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _FILES = 3, 2, 3, 4, 6
_UNIT_KIND, _UNIT_OPTIONS, _MEAN, _STD, _FILE_NAME, _FILE_KIND = 0, 1, 0, 1, 0, 2
_NORMALIZATION, _AXIS_LABELS = 1, 2

_MOST_ITEMS, _MOST_LABEL_BYTES, _MOST_ATTACHED_BYTES = 64, 16 << 20, 256 << 20


@dataclass(frozen=True)
class _Table:
    raw: table.Table

    def _offset(self, field: int) -> int:
        return int(self.raw.Offset(4 + 2 * field))

    def _at(self, position: int) -> _Table:
        return _Table(table.Table(self.raw.Bytes, self.raw.Indirect(position)))

    def child(self, field: int) -> _Table:
        return self._at(self.raw.Pos + self._offset(field))

    def children(self, field: int) -> list[_Table]:
        count = min(self.raw.VectorLen(offset), _MOST_ITEMS) if (offset := self._offset(field)) else 0
        return [self._at(self.raw.Vector(offset) + 4 * i) for i in range(count)]

    def byte(self, field: int) -> int:
        return int(self.raw.GetSlot(4 + 2 * field, 0, number_types.Uint8Flags))

    def text(self, field: int) -> str:
        return str(self.raw.String(self.raw.Pos + self._offset(field)).decode())

    def fractions(self, field: int) -> tuple[float, ...]:
        """Of the brightest pixel."""
        pixels = self.raw.GetVectorAsNumpy(number_types.Float32Flags, self._offset(field))
        return tuple((pixels[:_MOST_ITEMS].astype(np.float64) / 255).tolist())


def _preprocessing(model: Model, described: _Table) -> Preprocessing | None:
    """An 8-bit input takes the pixels as they are."""
    inputs = list(model.entry().inputs.values())
    if len(inputs) != 1 or inputs[0].dtype is not DType.FLOAT32 or inputs[0].type.rank != 4:
        return None
    for unit in described.children(_PROCESS_UNITS):
        if unit.byte(_UNIT_KIND) == _NORMALIZATION:
            options = unit.child(_UNIT_OPTIONS)
            check_preprocessing(
                found := Preprocessing(options.fractions(_MEAN), options.fractions(_STD), 0, Layout.NHWC)
            )
            return found
    return None


def _labels(model: Model, described: _Table, content: bytes) -> tuple[str, ...]:
    for file in described.children(_FILES):
        if file.byte(_FILE_KIND) == _AXIS_LABELS:
            with zipfile.ZipFile(io.BytesIO(content)) as archive, archive.open(file.text(_FILE_NAME)) as member:
                labels = tuple(member.read(_MOST_LABEL_BYTES).decode(errors="replace").splitlines())
            return labels if model.graph.outputs[0].shape[-1:] == (len(labels),) else ()
    return ()


def _attachments(content: bytes) -> dict[str, bytes]:
    """The files in the zip after the model, such as a vocabulary."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        require(sum(member.file_size for member in members) <= _MOST_ATTACHED_BYTES, "its files are too large")
        return {member.filename: archive.read(member) for member in members}


def annotated(model: Model, file: File, content: bytes) -> Model:
    """The model runs without these, so damage to them is only a notice."""
    if (data := file.metadata.get("TFLITE_METADATA")) is None:
        return Annotations.parse(file.metadata).on(model)
    try:
        with decoding(), np.errstate(invalid="ignore"):
            for subgraph in _Table(table.Table(data, encode.Get(packer.uoffset, data, 0))).children(_SUBGRAPHS)[:1]:
                for described in subgraph.children(_INPUTS)[:1]:
                    model = replace(model, preprocessing=_preprocessing(model, described))
                for described in subgraph.children(_OUTPUTS)[:1]:
                    model = replace(model, labels=_labels(model, described, content))
            model = replace(model, attachments=_attachments(content))
    except (Error, EOFError, OSError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error):
        warnings.warn(UNREADABLE, Notice, stacklevel=1)
    return model
