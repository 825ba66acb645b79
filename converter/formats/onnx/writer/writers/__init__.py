"""The writers, by op family. Importing them fills `WRITERS`; `table.py` says how one is written."""

from pocketgraph.converter.formats.onnx.writer.writers import (
    control,
    counting,
    dense,
    elementwise,
    indexing,
    movement,
    reduction,
    spatial,
)

__all__ = ["control", "counting", "dense", "elementwise", "indexing", "movement", "reduction", "spatial"]
