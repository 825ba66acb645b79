"""Models that are Python objects: capturing a module or function, and calling it as it is to check the capture."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pocketgraph.converter import eager
from pocketgraph.converter.eager.capture import model as eager_model
from pocketgraph.converter.eager.core import trees
from pocketgraph.converter.formats.common import check_input_names
from pocketgraph.converter.runners import PythonRunner
from pocketgraph.converter.user_code import user_code
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import Entry, InputShapes, Model
from pocketgraph.schema.types import Array


class Arguments(NamedTuple):
    """The example inputs of one call."""

    by_position: Sequence[Any]
    by_name: Mapping[str, Any]


def is_torch(thing: Any, *path: str) -> bool:
    """Whether `thing` is of that class of PyTorch's, which is not imported to find out."""
    kind = sys.modules.get("torch")
    for name in path:
        kind = getattr(kind, name, None)
    return isinstance(kind, type) and isinstance(thing, kind)


def is_hub_generator(module: Any) -> bool:
    """Whether it is a model of transformers that generates."""
    return is_torch(module, "nn", "Module") and hasattr(module, "save_pretrained") and hasattr(module, "generate")


def arguments(function: Any, examples: Any) -> Any:
    """The example inputs of one module or function, by position or by name."""
    require(callable(function), f"a {type(function).__name__} is not a model; give a module, a function or a path")
    require(not isinstance(function, type), "the model is a class; give an instance of it")
    require(examples is not None, "a module or function needs `example_inputs`, a tuple of arrays to run it on")
    if not isinstance(examples, Mapping):
        examples = tuple(examples) if isinstance(examples, tuple | list) else (examples,)
    require(
        not examples or not _is_plain(examples),
        "`example_inputs` holds no tensor; give arrays or tensors themselves, not their shapes, lists or a function",
    )
    return examples


def capture(source: Any, examples: Any, shapes: InputShapes) -> Model:
    """`source` is a module or function, or a dict of them with a dict of `examples`, one for each entry point."""
    functions = source.values() if isinstance(source, Mapping) else [source]
    if not any(is_torch(function, "nn", "Module") for function in functions):
        with _refusing_torch_functions(examples):
            return eager_model.capture(source, examples, shapes)
    if isinstance(source, Mapping):
        return _torch_entries(source, examples, shapes)
    from pocketgraph.converter.formats import pytorch

    return pytorch.from_module(source, examples, shapes)


def _torch_entries(modules: Mapping[str, Any], examples: Mapping[str, Any], shapes: InputShapes) -> Model:
    """Each module is exported alone. The file stores a weight that they share once."""
    entries: list[Entry] = []
    states: dict[str, Value] = {}
    for name, module in modules.items():
        with located(f"entry {quoted(name)}"):
            require(is_torch(module, "nn", "Module"), "it is no PyTorch module, as the others are; put it in one")
            model = capture(module, examples[name], {})
            if own := {key: shape for key, shape in shapes.items() if key in model.entry().input_names}:
                model = capture(module, examples[name], own)
            others = {id(x) for key, each in modules.items() if key != name for x in _tensors(each).values()}
            for state in model.states:
                advice = "give one module that does both jobs, or write the model with pocketgraph.nn"
                shared = id(_tensors(module).get(state)) in others
                require(not shared, f"it changes {quoted(state)}, which another entry point holds too; {advice}")
        entry = model.entry()
        reads, writes = (tuple(f"{name}.{state}" for state in used) for used in (entry.reads, entry.writes))
        entries.append(replace(entry, name=name, reads=reads, writes=writes))
        states |= {f"{name}.{state}": value for state, value in model.states.items()}
    check_input_names(shapes, (key for entry in entries for key in entry.input_names))
    return Model(tuple(entries), states)


def _tensors(module: Any) -> dict[str, Any]:
    return dict([*module.named_parameters(), *module.named_buffers()]) if is_torch(module, "nn", "Module") else {}


def runner(function: Any, examples: Arguments, model: Model, entry: Entry, script: Path | None = None) -> PythonRunner:
    """`function` as it stands behind `entry`. Calls leave the user's own object as it was."""
    plain = len(leaves(examples)) == len(entry.input_names)
    require(plain, "its example inputs are not plain tuples, lists, dicts and dataclasses of tensors")
    if is_torch(function, "nn", "Module"):
        runtime, call = "PyTorch", _torch_call(function, examples, copied=bool(entry.writes))
    else:
        require(not entry.writes, "it has state, which calling it would change")
        runtime, call = "define-by-run", _eager_call(function, examples)

    def guarded(inputs: Sequence[Array]) -> list[Array]:
        with user_code(script) if script else nullcontext():
            return call(inputs)

    return PythonRunner(runtime, model, entry, guarded)


def _torch_call(module: Any, examples: Arguments, copied: bool) -> Callable[[Sequence[Array]], list[Array]]:
    from pocketgraph.converter.formats.pytorch.original import evaluating

    torch = sys.modules["torch"]
    if copied:
        try:
            module = copy.deepcopy(module)
        except Exception as error:  # A module may hold anything.
            raise Error("it has state, which calling it would change, and it cannot be copied") from error

    def call(inputs: Sequence[Array]) -> list[Array]:
        tensors = (
            torch.tensor(array).to(example) if torch.is_tensor(example) else torch.tensor(array)
            for array, example in zip(inputs, leaves(examples), strict=True)
        )
        with torch.no_grad(), evaluating(module):
            result = _applied(module, examples, tensors)
        outputs = (torch.as_tensor(x) for x in torch.utils._pytree.tree_leaves(result) if x is not None)
        return [np.array((x.float() if x.dtype is torch.bfloat16 else x).numpy(force=True)) for x in outputs]

    return call


def _eager_call(function: Any, examples: Arguments) -> Callable[[Sequence[Array]], list[Array]]:
    def call(inputs: Sequence[Array]) -> list[Array]:
        with eager_model.as_deployed():
            result = _applied(function, examples, map(eager.tensor, inputs))
            return [np.array(leaf.detach().numpy()) for _, leaf in trees.items(result) if leaf is not None]

    return call


def _applied(function: Any, examples: Arguments, tensors: Iterator[Any]) -> Any:
    given, rebuild = trees.flatten(examples)
    by_position, by_name = rebuild(next(tensors) if hasattr(leaf, "shape") else leaf for leaf in given)
    return function(*by_position, **by_name)


@contextmanager
def _refusing_torch_functions(examples: Any) -> Iterator[None]:
    """A function is taken to be define-by-run code. One written in PyTorch fails on the first tensor that it gets."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        if not any(is_torch(leaf, "Tensor") for leaf in leaves(examples)):
            raise
        reason = str(error).partition("\n")[0]
        raise Error(f"a function is run on pocketgraph's tensors ({reason}); put PyTorch code in a Module") from error


def leaves(tree: Any) -> list[Any]:
    """The tensors and arrays in nested containers, in order."""
    return [leaf for _, leaf in trees.items(tree) if hasattr(leaf, "shape")]


def _is_plain(tree: Any) -> bool:
    """Whether it is all Python's numbers and functions, which a capture would fix rather than make inputs of."""
    return not leaves(tree) and all(callable(x) or isinstance(x, int | float) for _, x in trees.items(tree))
