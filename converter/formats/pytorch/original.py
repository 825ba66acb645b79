"""Running the PyTorch source beside its converted model, at sizes that its trace does not vouch for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from pocketgraph.converter.formats.foreign import delegated
from pocketgraph.converter.formats.pytorch.tensors import constant_of, torch
from pocketgraph.runtime.data.metrics import sqnr
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error
from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import specialize

_SAME_DB, _SAME_IN_HALF_DB = 60, 25
"""The signal to noise from which two results count as those of the same computation."""


@dataclass(frozen=True)
class Original:
    module: Callable[[], Any]
    """Gives the module, which for an exported program takes time."""
    examples: Sequence[Any]
    """The leaves of its arguments, tensors or not."""
    structure: Any
    """What makes `(args, kwargs)` of them."""
    is_traced: bool = False
    """Whether it holds only the path that the trace took, and so cannot speak for sizes that a guard excludes."""

    @staticmethod
    def of_program(program: Any, placeholders: Sequence[Any]) -> "Original":
        """A program that was saved without its examples is run on zeros."""
        if program.example_inputs is not None:
            examples = torch().utils._pytree.tree_leaves(program.example_inputs)
        else:
            examples = [torch().zeros([1] * x.ndim, dtype=x.dtype) if torch().is_tensor(x) else x for x in placeholders]
        return Original(lambda: program.module(check_guards=False), examples, program.call_spec.in_spec, is_traced=True)

    def agrees(self, model: Model, sizes: Mapping[str, int]) -> bool:
        """Whether both have a result at these sizes, and it is the same."""
        try:
            graph = specialize(model.graph, sizes)
            shapes = (value.shape for value in graph.inputs)
            with delegated("the module fails", ""):
                leaves = [_varied(resized(x, next(shapes))) if torch().is_tensor(x) else x for x in self.examples]
                inputs = [constant_of(x).elements for x in leaves if torch().is_tensor(x)]
                expected = [torch().as_tensor(x) for x in self._call(leaves) if x is not None]
            found = evaluate_graph(graph, [*inputs, *(model.states[name].elements for name in model.entry().reads)])
        except Error:
            return False
        return all(map(_same, expected, found))

    def _call(self, leaves: list[Any]) -> list[Any]:
        module, pytree = self.module(), torch().utils._pytree
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}  # The call may change them.
        with evaluating(module), torch().no_grad():
            return list(pytree.tree_leaves(torch().func.functional_call(module, buffers, args, kwargs)))


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Evaluation mode for a while. Setting the flags also serves modules from `ExportedProgram.module()`."""
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def resized(x: Any, shape: dims.Shape) -> Any:
    """A new tensor, cut or repeated to the shape. Export would take one tensor that is given twice for one input."""
    for axis, size in enumerate(dims.static(shape)):
        x = x.index_select(axis, torch().arange(size, device=x.device) % max(x.shape[axis], 1))
    return x.detach().clone(memory_format=torch().contiguous_format)


def _varied(x: Any) -> Any:
    """On an example of zeros, different computations give the same result."""
    if x.is_floating_point() and x.numel() and x.min() == x.max():
        return x + torch().from_numpy(np.random.default_rng(0).random(tuple(x.shape))).to(x)
    return x


def _same(expected: Any, found: Any) -> bool:
    least = _SAME_IN_HALF_DB if expected.is_floating_point() and expected.element_size() < 4 else _SAME_DB
    return tuple(expected.shape) == found.shape and sqnr(constant_of(expected).elements, found) >= least
