"""From whatever the user calls a model, a file or a live object, to a `Model`."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from pocketgraph.converter.formats.common import check_input_names, input_shapes
from pocketgraph.converter.settings import read_labels, with_preprocessing
from pocketgraph.converter.user_code import run_file, user_code
from pocketgraph.schema import dims, reader
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.extras import import_extra
from pocketgraph.schema.model import InputShapes, Model
from pocketgraph.schema.specialize import specialize
from pocketgraph.schema.types import Array

_IMPORTERS = {".pt2": "pytorch", ".onnx": "onnx.reader", ".tflite": "tflite.reader"}
_GUESSED = ".py", *_IMPORTERS
SUFFIXES = *_GUESSED, ".pocket"


@dataclass(frozen=True)
class Location:
    path: Path
    member: str = "model"
    """The name that the model has in a `.py` file."""

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()


@dataclass(frozen=True)
class Source:
    model: Model
    example_inputs: Any = None
    calibration: Any = None
    call: Callable[[Sequence[Array]], list[Array]] | None = None
    """Runs the user's own module or function, if the source is one."""
    framework: str = ""
    """What `call` runs on."""


def locate(name: str | os.PathLike[str], suffixes: Sequence[str] = SUFFIXES) -> Location:
    text = os.fspath(name)
    stem, _, member = text.rpartition(":")
    location = Location(Path(stem), member) if stem.lower().endswith(".py") else Location(Path(text))
    if location.suffix in suffixes:
        require(os.path.exists(location.path), f"{quoted(location.path)} does not exist; check the path")
        return location
    for path in (Path(text + suffix) for suffix in _GUESSED):
        if os.path.isfile(path):
            return Location(path)
    if os.path.isfile(text) or (location.suffix and os.path.isdir(text)):
        raise Error(f"{quoted(text)} is not a kind of model that can be read; give a {', '.join(suffixes)} file")
    raise Error(f"there is no model {quoted(text)}, with or without {', '.join(_GUESSED)}; check the path")


def open_source(source: Any, example_inputs: Any = None, shapes: InputShapes | None = None) -> Source:
    """`source` is a path or `Location`, a pocketgraph or PyTorch module, a function, or a `Model`."""
    try:
        return _opened(source, example_inputs, shapes or {})
    except Error as error:
        if not shapes or "--input-shape" in str(error):
            raise
        raise Error(f"{error} (with the sizes from --input-shape, which the model may not take)") from error


def _opened(source: Any, example_inputs: Any, shapes: InputShapes) -> Source:
    if isinstance(source, str | os.PathLike):
        source = locate(source)
    if not isinstance(source, Location):
        return _from_object(source, example_inputs, shapes)
    if source.suffix == ".pocket":
        return Source(_reshaped(reader.load(source.path), shapes), example_inputs)
    with located(quoted(source.path)):
        if source.suffix == ".py":
            return _from_script(source, example_inputs, shapes)
        importer = import_module(f"pocketgraph.converter.formats.{_IMPORTERS[source.suffix]}")
        return Source(importer.load(source.path, shapes), example_inputs)


def _from_script(location: Location, example_inputs: Any, shapes: InputShapes) -> Source:
    offered = vars(run_file(location.path))
    require(location.member in offered, f"it defines no {quoted(location.member)}; do so, or choose with FILE.py:NAME")
    examples = offered.get("example_inputs") if example_inputs is None else example_inputs
    with user_code(location.path):
        source = _from_object(offered[location.member], examples, shapes, location.path)
    preprocessing = offered.get("preprocessing") or {}
    known = isinstance(preprocessing, Mapping) and preprocessing.keys() <= {"mean", "std", "resize"}
    require(known, "its `preprocessing` must be a dict with the keys mean, std and resize, or some of them")
    model = with_preprocessing(source.model, **preprocessing)
    if offered.get("labels") is not None:
        model = replace(model, labels=read_labels(offered["labels"]))
    return replace(source, model=model, calibration=offered.get("calibration"))


def _from_object(source: Any, examples: Any, shapes: InputShapes, script: Path | None = None) -> Source:
    if isinstance(found := getattr(source, "_model", source), Model):
        return Source(_reshaped(found, shapes), examples)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.export.ExportedProgram):
        source, examples = source.module(), source.example_inputs[0] if examples is None else examples
    if isinstance(source, Mapping):  # Define-by-run functions, one for each entry point.
        from pocketgraph.converter.eager.capture.model import capture

        model = capture(source, examples, shapes)
        return Source(model, tuple(leaves(examples[model.entry().name])))
    require(callable(source), f"a {type(source).__name__} is not a model; give a module, a function or a path")
    require(not isinstance(source, type), "the model is a class; give an instance of it")
    require(examples is not None, "a module or function needs `example_inputs`, a tuple of arrays to run it on")
    examples = (
        examples
        if isinstance(examples, Mapping)
        else (*examples,)
        if isinstance(examples, tuple | list)
        else (examples,)
    )
    require(
        not examples or not _is_plain(examples),
        "`example_inputs` holds no tensor; give arrays or tensors themselves, not their shapes, lists or a function",
    )
    if torch is not None and isinstance(source, torch.nn.Module):
        from pocketgraph.converter.formats import pytorch

        model, wrap, no_grad = pytorch.from_module(source, examples, shapes), torch.tensor, torch.no_grad
        framework = "PyTorch"
    else:
        from pocketgraph.converter import eager
        from pocketgraph.converter.eager.capture.model import as_deployed, capture

        with _refusing_torch_functions(torch, examples):
            model, wrap, no_grad = capture(source, examples, shapes), eager.tensor, as_deployed
        framework = "define-by-run"

    def call(inputs: Sequence[Array]) -> list[Array]:
        tensors = iter(wrap(array) for array in inputs)
        arguments = _rebuilt(examples, tensors)
        with user_code(script) if script else nullcontext(), no_grad(), _evaluating(source):
            result = source(**arguments) if isinstance(arguments, Mapping) else source(*arguments)
        return [np.asarray(leaf) for leaf in leaves(result)]

    # A module with state would change it by being called.
    plain = not model.states and len(model.entries) == 1 and len(list(leaves(examples))) == len(model.graph.inputs)
    return Source(model, tuple(leaves(examples)), call=call if plain else None, framework=framework)


@contextmanager
def _refusing_torch_functions(torch: Any, examples: Any) -> Iterator[None]:
    """A function is taken to be define-by-run code. One written in PyTorch fails on the first tensor that it gets."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        if torch is None or not any(isinstance(leaf, torch.Tensor) for leaf in leaves(examples)):
            raise
        reason = str(error).partition("\n")[0]
        raise Error(f"a function is run on pocketgraph's tensors ({reason}); put PyTorch code in a Module") from error


@contextmanager
def _evaluating(source: Any) -> Iterator[None]:
    modes = {module: module.training for module in source.modules()} if hasattr(source, "modules") else {}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def leaves(tree: Any) -> Iterator[Any]:
    """The tensors in nested tuples, lists and dicts, in order."""
    if hasattr(tree, "shape"):
        yield tree
    elif isinstance(tree, Mapping | tuple | list):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(item)


def _is_plain(tree: Any) -> bool:
    """Whether it is all Python's numbers and functions, which a capture would fix rather than make inputs of."""
    if isinstance(tree, Mapping | tuple | list):
        return all(map(_is_plain, tree.values() if isinstance(tree, Mapping) else tree))
    return callable(tree) or (isinstance(tree, int | float) and not hasattr(tree, "shape"))


def _rebuilt(tree: Any, tensors: Iterator[Any]) -> Any:
    if hasattr(tree, "shape"):
        return next(tensors)
    if isinstance(tree, Mapping):
        return {key: _rebuilt(item, tensors) for key, item in tree.items()}
    return tuple(_rebuilt(item, tensors) for item in tree) if isinstance(tree, tuple | list) else tree


def exported_program(path: Path) -> Source:
    """A `.pt2` file as the module that it holds, so that PyTorch itself can run it."""
    model = open_source(Location(path)).model
    program = import_extra("torch", "torch", "running a .pt2 file").export.load(path)
    torch, module = sys.modules["torch"], program.module()

    def call(inputs: Sequence[Array]) -> list[Array]:
        arguments, keywords = _rebuilt(program.example_inputs, iter(map(torch.tensor, inputs)))
        with torch.no_grad():
            return [np.array(leaf.numpy()) for leaf in leaves(module(*arguments, **keywords))]

    return Source(model, tuple(leaves(program.example_inputs)), call=call, framework="PyTorch")


def _reshaped(model: Model, shapes: InputShapes) -> Model:
    """A finished model can only have its free sizes narrowed."""
    check_input_names(shapes, (name for entry in model.entries for name in entry.input_names))
    entries = []
    for entry in model.entries:
        declared = {name: value.shape for name, value in entry.inputs.items()}
        wanted = input_shapes(declared, {name: shape for name, shape in shapes.items() if name in declared})
        sizes = {}
        for name, shape in declared.items():
            for old, new in zip(shape, wanted[name], strict=True):
                free = dims.as_symbol(old)
                if free and dims.at_most(free.low, new) and dims.at_most(new, free.high):
                    sizes[free.name] = new
                elif dims.substitute(old, sizes) != new:
                    raise Error(f"input {quoted(name)} is fixed to {shape}; convert its source with --input-shape")
        entries.append(entry.with_graph(specialize(entry.graph, sizes)) if shapes else entry)
    return replace(model, entries=tuple(entries))
