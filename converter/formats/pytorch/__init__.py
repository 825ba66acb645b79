"""PyTorch models, from `.pt2` files and live modules, through `torch.export`.

Reading a `.pt2` file can run code that the file holds, as importing a `.py` file does.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pocketgraph.converter.formats.pytorch import (  # noqa: F401 (each module adds its ops to the table)
    chance,
    control,
    counting,
    dense,
    elementwise,
    indexing,
    movement,
    pooling,
    recurrent,
    reduction,
    resizing,
    signal,
    spatial,
)
from pocketgraph.converter.formats.pytorch.builder import CONVERTERS
from pocketgraph.converter.formats.pytorch.export import read_program
from pocketgraph.converter.formats.pytorch.module import export_module
from pocketgraph.converter.formats.pytorch.program import import_program
from pocketgraph.schema.model import InputShapes, Model

__all__ = ["from_module", "from_program", "read_program", "supported_ops"]


def from_program(program: Any, shapes: InputShapes | None = None) -> Model:
    """Import a `torch.export.ExportedProgram`. `shapes` can only narrow the sizes that it left free."""
    return import_program(program, shapes or {})


def from_module(
    module: Any, example_inputs: Sequence[Any] | Mapping[str, Any], shapes: InputShapes | None = None
) -> Model:
    """Import a `torch.nn.Module`, in evaluation mode, at the sizes of its example inputs or those in `shapes`."""
    program, original = export_module(module, example_inputs, shapes or {})
    return import_program(program, shapes or {}, original)


def supported_ops() -> frozenset[str]:
    """The ATen ops that are read whole. PyTorch decomposes most others into these."""
    return frozenset(name.partition(".")[0] for name in CONVERTERS)
