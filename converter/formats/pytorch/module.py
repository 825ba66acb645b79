"""Exporting a live module with its example inputs, and saying why where PyTorch cannot."""

import inspect
import re
import traceback
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from pocketgraph.converter.formats.common import check_input_names
from pocketgraph.converter.formats.foreign import quietly, reason
from pocketgraph.converter.formats.pytorch.export import recurrence_of_any_length
from pocketgraph.converter.formats.pytorch.names import argument_names
from pocketgraph.converter.formats.pytorch.original import Original, evaluating, resized
from pocketgraph.converter.formats.pytorch.tensors import torch
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error, printable, quoted, require
from pocketgraph.schema.model import InputShapes

_FIXED_SIZE = re.compile(r"marked L(?P<input>\S+)\.size\(\)\[(?P<axis>\d+)\] as dynamic .*? constant \((?P<size>\d+)\)")


def export_module(
    module: Any, examples: Sequence[Any] | Mapping[str, Any], shapes: InputShapes
) -> tuple[Any, Original]:
    """The exported program, and the module for trying it at other sizes."""
    require(not isinstance(module, torch().jit.ScriptModule), "TorchScript cannot be exported; give the plain module")
    module, pytree = getattr(module, "_orig_mod", module), torch().utils._pytree  # Inside torch.compile.
    args, kwargs = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise Error(f"the example inputs do not fit the module's forward ({error}); give one for each") from None
    leaves, structure = pytree.tree_flatten((args, kwargs))
    names = argument_names({**signature.bind_partial(*args).arguments, **kwargs})
    named = {name: _tensor_of(module, leaf) for name, leaf in zip(names, leaves, strict=True)}
    tensors = {name: x for name, x in named.items() if torch().is_tensor(x)}
    check_input_names(shapes, tensors)

    hints, free = _hints(tensors, shapes), torch().export.ShapesCollection()
    for name, x in tensors.items():
        shape = shapes.get(name, ())
        tensors[name] = resized(x, tuple(dims.substitute(size, hints) for size in shape))
        if not dims.is_static(shape):
            free[tensors[name]] = {i: _free_axis(size) for i, size in enumerate(shape) if isinstance(size, dims.Expr)}
    args, kwargs = pytree.tree_unflatten(list((named | tensors).values()), structure)
    pooling = _pooling_of_any_length() if hints else nullcontext()
    try:
        with evaluating(module), quietly(), recurrence_of_any_length(bool(hints)), pooling:
            program = torch().export.export(module, args, kwargs, dynamic_shapes=free if hints else None)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise Error(_explained(error)) from error
    return program, Original(lambda: module, list(named.values()), structure)


def _tensor_of(module: Any, example: Any) -> Any:
    """NumPy makes float64 unasked, so an array of that type gets the type of the module's weights."""
    if not isinstance(example, np.ndarray):
        return example
    x, weight = torch().from_numpy(np.array(example, order="C")), next(module.parameters(), None)
    return x.to(torch().float32 if weight is None else weight.dtype) if example.dtype == np.float64 else x


def _hints(examples: Mapping[str, Any], shapes: InputShapes) -> dict[str, int]:
    """The size at which to trace each symbol: the example's if that is allowed. PyTorch fixes sizes of 0 and 1."""
    hints: dict[str, int] = {}
    for name, shape in shapes.items():
        found = tuple(examples[name].shape)
        require(len(shape) == len(found), f"--input-shape gives {quoted(name)} the shape {shape}, but it is {found}")
        require(0 not in found, f"the example for {quoted(name)} is empty; give one with data")
        for size, example in zip(shape, found, strict=True):
            for symbol in dims.symbols([size]):
                require(symbol.high > 1, f"PyTorch cannot leave {symbol} free below 2; widen it in --input-shape")
                wanted = example if dims.as_symbol(size) else 0
                hints.setdefault(symbol.name, min(max(wanted, symbol.low, 2), symbol.high))
    return hints


def _free_axis(size: dims.Expr) -> Any:
    low, high = size.bounds
    return torch().export.Dim.DYNAMIC(min=low, max=None if high >= dims.DEFAULT_HIGH else high)


def _pooling_of_any_length() -> Any:
    """Tracing `max_pool1d` fixes its input's sizes, which tracing the form that also gives indices does not."""
    functional = torch().nn.functional

    def call(_: object, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function in (functional.max_pool1d, torch().max_pool1d):
            return functional.max_pool1d_with_indices(*args, **(kwargs or {}))[0]
        return function(*args, **(kwargs or {}))

    return type("Pooling", (torch().overrides.TorchFunctionMode,), {"__torch_function__": call})()


def _explained(error: Exception) -> str:
    if fixed := _FIXED_SIZE.search(str(error)):
        name = "_".join(re.findall(r"\w+", fixed["input"]))
        return (
            f"the module fixes axis {fixed['axis']} of {quoted(name)} to {fixed['size']}, as len(), int() and "
            "a layer's weights do; read sizes from .shape, or give that number in --input-shape"
        )
    if "Constraints violated" in str(error):
        return "the module's code does not hold for all the sizes asked for; narrow or fix them in --input-shape"
    failure = f"PyTorch cannot export the module{_place(error)}"
    if isinstance(error, torch().fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        return f"{failure}, where Python code depends on a tensor's values; use torch.cond or torch.where there"
    return f"{failure} ({reason(error)}); check that it runs on the example inputs, and under torch.export.export"


def _place(error: Exception) -> str:
    """The innermost line of the module's own code."""
    libraries = Path(torch().__file__).parent, Path(__file__).parent
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.line and not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    return f" at {printable(Path(frames[-1].filename).name)}:{frames[-1].lineno}" if frames else ""
