"""Everything that PyTorch itself does: reading a file, exporting a module, and decomposing the ops that we lack."""

import inspect
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np

from pocketgraph.converter.importers.common import check_input_names
from pocketgraph.converter.importers.pytorch.context import CONVERTERS
from pocketgraph.converter.importers.pytorch.tensors import torch
from pocketgraph.converter.importers.pytorch.walker import op_name
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error, printable, quoted, require
from pocketgraph.schema.files import PathLike, reading
from pocketgraph.schema.model import InputShapes

_ALSO_DECOMPOSED = "grid_sampler_2d", "_cdist_forward", "_euclidean_dist"
"""PyTorch knows how to take these apart, but leaves them whole by default."""


@contextmanager
def _delegated(task: str, way_out: str) -> Iterator[None]:
    """PyTorch raises anything, and prints whole graphs as it does. Make one line of it, and keep the cause."""
    torch()
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        reason = [*str(error).strip().splitlines(), type(error).__name__][0][:300].rstrip(".")
        raise Error(f"PyTorch cannot {task} ({printable(reason)}); {way_out}") from error
    finally:
        logging.disable(level)


def read_program(path: PathLike) -> Any:
    """The `ExportedProgram` in a `.pt2` file."""
    with reading(path), open(path, "rb") as file:
        require(zipfile.is_zipfile(file), f"{quoted(path)} is cut short, or is not a .pt2 file; export it again")
        file.seek(0)
        with _delegated(f"read {quoted(path)}", f"write it with torch.export.save, in PyTorch {torch().__version__}"):
            return torch().export.load(file)


def functional(program: Any) -> Any:
    """The program without in-place ops, and with each op that has no converter decomposed as far as PyTorch can."""
    with _delegated("decompose the program", "export it again with this version of PyTorch"):
        table = torch().export.default_decompositions()
        extra = [getattr(torch().ops.aten, name) for name in _ALSO_DECOMPOSED]
        table.update(torch()._decomp.get_decompositions(extra))
        for op in [op for op in table.keys() if op_name(op) in CONVERTERS]:  # noqa: SIM118 (not a dictionary)
            table.pop(op)
        return program.run_decompositions(table)


def export_module(module: Any, example_inputs: Sequence[Any] | Mapping[str, Any], shapes: InputShapes) -> Any:
    args, kwargs = ((), dict(example_inputs)) if isinstance(example_inputs, Mapping) else (tuple(example_inputs), {})
    pytree = torch().utils._pytree
    leaves, structure = pytree.tree_flatten(pytree.tree_map_only(np.ndarray, _tensor_of, (args, kwargs)))
    names = _input_names(module, args, kwargs)
    check_input_names(shapes, (name for name, x in zip(names, leaves, strict=True) if torch().is_tensor(x)))

    def examples(sizes: Mapping[str, int]) -> Any:
        resized = (_resized(name, x, shapes.get(name), sizes) for name, x in zip(names, leaves, strict=True))
        return pytree.tree_unflatten(list(resized), structure)

    hints = _hints(shapes, dict(zip(names, leaves, strict=True)))
    args, kwargs = examples(hints)
    free = torch().export.ShapesCollection()
    for name, x in zip(names, pytree.tree_leaves((args, kwargs)), strict=True):
        if not dims.is_static(shapes.get(name, ())):
            free[x] = {i: _free_axis(size) for i, size in enumerate(shapes[name]) if isinstance(size, dims.Expr)}
    way_out = "change --input-shape, or the code that fixes the size" if shapes else "see the torch.export manual"
    with _evaluating(module), _delegated("export the module", way_out):
        program = torch().export.export(module, args, kwargs, dynamic_shapes=free if hints else None)
        for symbol in dims.symbols(size for shape in shapes.values() for size in shape):
            if symbol.low <= 1:
                _check_size_one(module, program, examples({**hints, symbol.name: 1}), symbol.name)
    return program


def _tensor_of(array: Any) -> Any:
    return torch().from_numpy(np.array(array, order="C"))


def _input_names(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """The name that `torch.export` gives each leaf of the arguments."""
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise Error(f"the example inputs do not fit the module's forward ({error}); give one for each") from None
    named = signature.bind_partial(*args).arguments
    paths = torch().utils._pytree.tree_flatten_with_path({**named, **kwargs})[0]
    return ["_".join(re.findall(r"\w+", torch().utils._pytree.keystr(path))).lower() for path, _ in paths]


def _hints(shapes: InputShapes, examples: Mapping[str, Any]) -> dict[str, int]:
    """The size at which to trace each symbol: the example's if that is allowed. PyTorch fixes sizes of 0 and 1."""
    hints: dict[str, int] = {}
    for name, shape in shapes.items():
        found = tuple(examples[name].shape)
        require(len(shape) == len(found), f"--input-shape gives {quoted(name)} the shape {shape}, but it is {found}")
        for size, example in zip(shape, found, strict=True):
            for symbol in dims.symbols([size]):
                hints.setdefault(
                    symbol.name, min(max(example if dims.as_symbol(size) else 0, symbol.low, 2), symbol.high)
                )
    return hints


def _free_axis(size: dims.Expr) -> Any:
    low, high = size.bounds
    return torch().export.Dim.DYNAMIC(min=low, max=None if high >= dims.DEFAULT_HIGH else high)


def _resized(name: str, x: Any, shape: dims.Shape | None, sizes: Mapping[str, int]) -> Any:
    """A new tensor, cut or repeated to the shape. Export would take one tensor that is given twice for one input."""
    if not torch().is_tensor(x):
        return x
    for axis, size in enumerate(shape or ()):
        require(x.shape[axis], f"the example for {quoted(name)} is empty; give one with data")
        x = x.index_select(axis, torch().arange(int(dims.substitute(size, sizes)), device=x.device) % x.shape[axis])
    return x.detach().clone(memory_format=torch().contiguous_format)


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Evaluation mode for a while. Setting the flags also serves modules from `ExportedProgram.module()`."""
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def _check_size_one(module: Any, program: Any, inputs: Any, symbol: str) -> None:
    """Tracing assumes that no free size is 1, and records nothing of it. So run both at 1, and compare."""
    pytree = torch().utils._pytree

    def run(model: Any) -> Any:
        args, kwargs = pytree.tree_map_only(torch().Tensor, torch().clone, inputs)
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}  # The call may change them.
        with torch().no_grad():
            return pytree.tree_leaves(torch().func.functional_call(model, buffers, args, kwargs))

    try:
        expected = run(module)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return  # The source has no answer at this size either.
    found = run(program.module(check_guards=False))
    for a, b in zip(expected, found, strict=True):
        if torch().is_tensor(a) and (a.shape != b.shape or not torch().allclose(a, b, 1e-3, 1e-4, equal_nan=True)):
            raise Error(f"the module takes another path when {symbol} is 1; give bounds from 2 in --input-shape")
