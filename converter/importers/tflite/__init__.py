"""TFLite files in: `reader` decodes the flatbuffer, `entries` walks it, and a module per family converts the ops."""

from pocketgraph.converter.importers.tflite import arithmetic, control, indexing, layers, movement
from pocketgraph.converter.importers.tflite.entries import model_of
from pocketgraph.converter.importers.tflite.reader import read
from pocketgraph.converter.importers.tflite.scope import CONVERTERS
from pocketgraph.schema.errors import located, quoted
from pocketgraph.schema.files import PathLike, read_bytes
from pocketgraph.schema.model import InputShapes, Model

__all__ = ["from_bytes", "load", "supported_ops"]

_FAMILIES = arithmetic, control, indexing, layers, movement
"""Importing them fills `CONVERTERS`."""


def load(path: PathLike, shapes: InputShapes | None = None) -> Model:
    content = read_bytes(path)
    with located(quoted(path)):
        return from_bytes(content, shapes)


def from_bytes(content: bytes, shapes: InputShapes | None = None) -> Model:
    return model_of(read(content), shapes or {})


def supported_ops() -> frozenset[str]:
    return frozenset(CONVERTERS)
