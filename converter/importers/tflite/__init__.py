"""TFLite files in: `reader` decodes the flatbuffer, `entries` walks it, and a module per family converts the ops."""

from pocketgraph.converter.importers.tflite import (
    arithmetic,
    control,
    detection,
    indexing,
    layers,
    mediapipe,
    movement,
    recurrent,
    signal,
    slicing,
)
from pocketgraph.converter.importers.tflite.call import CONVERTERS
from pocketgraph.converter.importers.tflite.entries import model_of
from pocketgraph.converter.importers.tflite.metadata import annotated
from pocketgraph.converter.importers.tflite.reader import read
from pocketgraph.schema.files import PathLike, read_bytes
from pocketgraph.schema.model import InputShapes, Model

__all__ = ["from_bytes", "load", "supported_ops"]

_FAMILIES = arithmetic, control, detection, indexing, layers, mediapipe, movement, recurrent, signal, slicing
"""Importing them fills `CONVERTERS`."""


def load(path: PathLike, shapes: InputShapes | None = None) -> Model:
    return from_bytes(read_bytes(path), shapes)


def from_bytes(content: bytes, shapes: InputShapes | None = None) -> Model:
    file = read(content)
    return annotated(model_of(file, shapes or {}), file, content)


def supported_ops() -> frozenset[str]:
    return frozenset(CONVERTERS)
