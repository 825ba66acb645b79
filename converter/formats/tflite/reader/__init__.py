"""TFLite files in: `entries` and `walk` go through the file, and a module for each family converts its ops."""

from pocketgraph.converter.formats.tflite.decode import read
from pocketgraph.converter.formats.tflite.reader import (
    arithmetic,
    control,
    counting,
    detection,
    indexing,
    layers,
    mediapipe,
    movement,
    recurrent,
    signal,
    slicing,
)
from pocketgraph.converter.formats.tflite.reader.call import CONVERTERS
from pocketgraph.converter.formats.tflite.reader.entries import model_of
from pocketgraph.converter.formats.tflite.reader.metadata import annotated
from pocketgraph.schema.files import PathLike, read_bytes
from pocketgraph.schema.model import InputShapes, Model

__all__ = ["from_bytes", "load", "supported_ops"]

_FAMILIES = arithmetic, control, counting, detection, indexing, layers, mediapipe, movement, recurrent, signal, slicing
"""Importing them fills `CONVERTERS`."""


def load(path: PathLike, shapes: InputShapes | None = None) -> Model:
    return from_bytes(read_bytes(path), shapes)


def from_bytes(content: bytes, shapes: InputShapes | None = None) -> Model:
    file = read(content)
    return annotated(model_of(file, shapes or {}), file, content)


def supported_ops() -> frozenset[str]:
    return frozenset(CONVERTERS)
