"""The writers, by op family. Importing them fills `WRITERS`; `table.py` says how one is written."""

from pocketgraph.converter.formats.onnx.writer.table import WRITERS, has_writer, inline
from pocketgraph.converter.formats.onnx.writer.writers import (
    control,
    dense,
    elementwise,
    indexing,
    movement,
    reduction,
    spatial,
)

__all__ = [
    "WRITERS",
    "control",
    "dense",
    "elementwise",
    "has_writer",
    "indexing",
    "inline",
    "movement",
    "reduction",
    "spatial",
]
