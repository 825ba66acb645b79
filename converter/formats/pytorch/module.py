"""A live module with its example inputs: exporting it, and running it at other sizes."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pocketgraph.converter.formats.common import check_input_names
from pocketgraph.converter.formats.foreign import delegated
from pocketgraph.converter.formats.pytorch.export import recurrence_of_any_length
from pocketgraph.converter.formats.pytorch.names import argument_names
from pocketgraph.converter.formats.pytorch.tensors import constant_of, torch
from pocketgraph.runtime.data.metrics import sqnr
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.schema.model import InputShapes, Model
from pocketgraph.schema.specialize import specialize

_SAME_DB, _SAME_IN_HALF_DB = 60, 25
"""The signal to noise from which two results count as those of the same computation."""
_FIXED_SIZE = re.compile(r"marked L(?P<input>\S+)\.size\(\)\[(?P<axis>\d+)\] as dynamic .*? constant \((?P<size>\d+)\)")


class Module:
    def __init__(self, module: Any, examples: Sequence[Any] | Mapping[str, Any], shapes: InputShapes) -> None:
        require(
            not isinstance(module, torch().jit.ScriptModule), "TorchScript cannot be exported; give the plain module"
        )
        module = getattr(module, "_orig_mod", module)  # Inside torch.compile.
        self._module, self._shapes, self._pytree = module, shapes, torch().utils._pytree
        args, kwargs = ((), dict(examples)) if isinstance(examples, Mapping) else (tuple(examples), {})
        signature = inspect.signature(module.forward)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Error(f"the example inputs do not fit the module's forward ({error}); give one for each") from None
        leaves, self._structure = self._pytree.tree_flatten((args, kwargs))
        names = argument_names({**signature.bind_partial(*args).arguments, **kwargs})
        self._examples = dict(zip(names, map(self._tensor_of, leaves), strict=True))
        check_input_names(shapes, (name for name, x in self._examples.items() if torch().is_tensor(x)))

    def export(self) -> Any:
        hints = self._hints()
        leaves, free = self._leaves(hints), torch().export.ShapesCollection()
        for name, x in zip(self._examples, leaves, strict=True):
            if not dims.is_static(shape := self._shapes.get(name, ())):
                free[x] = {i: _free_axis(size) for i, size in enumerate(shape) if isinstance(size, dims.Expr)}
        args, kwargs = self._pytree.tree_unflatten(leaves, self._structure)
        way_out = "branch on a tensor with torch.cond, and see the torch.export manual"
        with (
            self._evaluating(),
            delegated("PyTorch cannot export the module", way_out),
            recurrence_of_any_length(bool(hints)),
        ):
            try:
                return torch().export.export(self._module, args, kwargs, dynamic_shapes=free if hints else None)
            except Exception as error:
                if not (fixed := _FIXED_SIZE.search(str(error))):
                    raise
                name = "_".join(re.findall(r"\w+", fixed["input"]))
                raise Error(
                    f"the module fixes axis {fixed['axis']} of {quoted(name)} to {fixed['size']}, as len(), int() and "
                    "a layer's weights do; read sizes from .shape, or give that number in --input-shape"
                ) from error

    def agrees(self, model: Model, sizes: Mapping[str, int]) -> bool:
        """Whether both have a result at these sizes, and it is the same."""
        leaves = [_varied(x) for x in self._leaves(sizes)]
        inputs = [constant_of(x).elements for x in leaves if torch().is_tensor(x)]
        states = [model.states[name].elements for name in model.entry().reads]
        try:
            found = evaluate_graph(specialize(model.graph, sizes), [*inputs, *states])
            with delegated("the module fails", ""):
                expected = [torch().as_tensor(x) for x in self._call(leaves) if x is not None]
        except Error:
            return False
        return all(map(_same, expected, found))

    def _call(self, leaves: list[Any]) -> list[Any]:
        args, kwargs = self._pytree.tree_unflatten(leaves, self._structure)
        buffers = {name: buffer.clone() for name, buffer in self._module.named_buffers()}  # The call may change them.
        with self._evaluating(), torch().no_grad():
            return list(self._pytree.tree_leaves(torch().func.functional_call(self._module, buffers, args, kwargs)))

    def _tensor_of(self, example: Any) -> Any:
        """NumPy makes float64 unasked, so an array of that type gets the type of the module's weights."""
        if not isinstance(example, np.ndarray):
            return example
        x, weight = torch().from_numpy(np.array(example, order="C")), next(self._module.parameters(), None)
        return x.to(torch().float32 if weight is None else weight.dtype) if example.dtype == np.float64 else x

    def _hints(self) -> dict[str, int]:
        """The size at which to trace each symbol: the example's if that is allowed. PyTorch fixes sizes of 0 and 1."""
        hints: dict[str, int] = {}
        for name, shape in self._shapes.items():
            found = tuple(self._examples[name].shape)
            require(
                len(shape) == len(found), f"--input-shape gives {quoted(name)} the shape {shape}, but it is {found}"
            )
            for size, example in zip(shape, found, strict=True):
                for symbol in dims.symbols([size]):
                    wanted = example if dims.as_symbol(size) else 0
                    hints.setdefault(symbol.name, min(max(wanted, symbol.low, 2), symbol.high))
        return hints

    def _leaves(self, sizes: Mapping[str, int]) -> list[Any]:
        return [_resized(name, x, self._shapes.get(name, ()), sizes) for name, x in self._examples.items()]

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Evaluation mode for a while. Setting the flags also serves modules from `ExportedProgram.module()`."""
        modes = {part: part.training for part in self._module.modules()}
        try:
            for part in modes:
                part.training = False
            yield
        finally:
            for part, training in modes.items():
                part.training = training


def _free_axis(size: dims.Expr) -> Any:
    low, high = size.bounds
    return torch().export.Dim.DYNAMIC(min=low, max=None if high >= dims.DEFAULT_HIGH else high)


def _resized(name: str, x: Any, shape: dims.Shape, sizes: Mapping[str, int]) -> Any:
    """A new tensor, cut or repeated to the shape. Export would take one tensor that is given twice for one input."""
    if not torch().is_tensor(x):
        return x
    for axis, size in enumerate(shape):
        require(x.shape[axis], f"the example for {quoted(name)} is empty; give one with data")
        x = x.index_select(axis, torch().arange(int(dims.substitute(size, sizes)), device=x.device) % x.shape[axis])
    return x.detach().clone(memory_format=torch().contiguous_format)


def _varied(x: Any) -> Any:
    """On an example of zeros, different computations give the same result."""
    if torch().is_tensor(x) and x.is_floating_point() and x.numel() and x.min() == x.max():
        return x + torch().from_numpy(np.random.default_rng(0).random(tuple(x.shape))).to(x)
    return x


def _same(expected: Any, found: Any) -> bool:
    least = _SAME_IN_HALF_DB if expected.is_floating_point() and expected.element_size() < 4 else _SAME_DB
    return tuple(expected.shape) == found.shape and sqnr(constant_of(expected).elements, found) >= least
