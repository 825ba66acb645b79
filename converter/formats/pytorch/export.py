"""What PyTorch itself does to a program: reading it from a file, and decomposing the ops that we lack."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from pocketgraph.converter.formats.foreign import delegated
from pocketgraph.converter.formats.pytorch.builder import CONVERTERS
from pocketgraph.converter.formats.pytorch.tensors import torch
from pocketgraph.converter.formats.pytorch.walker import op_name
from pocketgraph.schema.errors import require
from pocketgraph.schema.files import PathLike, reading

_ALSO_DECOMPOSED = (
    *("grid_sampler_2d", "addmv", "dist", "narrow_copy", "unbind_copy", "unfold_backward"),
    *("_euclidean_dist", "_weight_norm_interface"),
)
"""PyTorch knows how to take these apart, but leaves them whole by default."""


def read_program(path: PathLike) -> Any:
    """The `ExportedProgram` in a `.pt2` file."""
    with reading(path), open(path, "rb") as file:
        require(zipfile.is_zipfile(file), "it is cut short, or is not a .pt2 file; export it again")
        file.seek(0)
        way_out = f"write it with torch.export.save, in PyTorch {torch().__version__}"
        with delegated("PyTorch cannot read it", way_out):
            return torch().export.load(file)


def functional(program: Any) -> Any:
    """The program without in-place ops, and with each op that has no converter decomposed as far as PyTorch can."""
    with (
        delegated("PyTorch cannot decompose the program", "export it again with this version of PyTorch"),
        recurrence_of_any_length(bool(program.range_constraints)),
    ):
        return program.run_decompositions(dict(_decompositions()))


@cache
def _decompositions() -> dict[Any, Any]:
    table = dict(torch().export.default_decompositions().items())
    table.update(torch()._decomp.get_decompositions([getattr(torch().ops.aten, name) for name in _ALSO_DECOMPOSED]))
    return {op: decomposition for op, decomposition in table.items() if op_name(op) not in CONVERTERS}


@contextmanager
def recurrence_of_any_length(wanted: bool) -> Iterator[None]:
    """PyTorch finds the shapes of an LSTM or GRU by unrolling it, which fixes its length, unless told to loop."""
    with ExitStack() as stack:
        if wanted and torch().__version__ >= "2.10":
            patches = import_module("torch.export._patches")
            stack.enter_context(patches.register_lstm_while_loop_decomposition())
            stack.enter_context(patches.register_gru_while_loop_decomposition())
        yield
