"""From whatever the user calls a model, a file or a live object, to a `Model`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pocketgraph.converter import live
from pocketgraph.converter.formats.common import check_input_names, input_shapes
from pocketgraph.converter.formats.hub.repository import CONFIG, PREFIX, Repository
from pocketgraph.converter.formats.runner import Runner
from pocketgraph.converter.runners import open_file
from pocketgraph.converter.settings import read_labels, with_preprocessing
from pocketgraph.converter.targets import Format
from pocketgraph.converter.user_code import run_file, user_code
from pocketgraph.schema import dims, ops, reader
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.files import scratch_folder
from pocketgraph.schema.model import Entry, InputShapes, Model
from pocketgraph.schema.randomness import with_key
from pocketgraph.schema.specialize import specialize

_GUESSED = ".py", ".pt2", ".onnx", ".tflite"
SUFFIXES = *_GUESSED, ".pocket"
_NO_CONTEXT = "--context is for a language model of the hub, or its folder; leave it out"


@dataclass(frozen=True)
class Location:
    path: Path
    member: str = "model"
    """The name that the model has in a `.py` file."""
    repository: Repository | None = None
    """For a model of the hub, or a folder like one."""

    @property
    def suffix(self) -> str:
        return "" if self.repository else self.path.suffix.lower()

    @property
    def stem(self) -> str:
        return Path(os.path.abspath(self.path)).name.removeprefix(PREFIX) if self.repository else self.path.stem


@dataclass(frozen=True)
class Source:
    model: Model
    example_inputs: Any = None
    calibration: Any = None
    runner: Callable[[Entry], Runner] | None = None
    """Opens an entry in the source's own runtime, or raises `Error` with the reason. None if the runtime is ours."""
    is_code: bool = False
    """Whether it is Python, which can do what no graph does."""
    is_from_hub: bool = False
    keep_float: tuple[str, ...] = ()
    """Globs over layers that no quantization would suit."""

    @property
    def has_cache(self) -> bool:
        return any(isinstance(node.op, ops.CacheWrite) for node in self.model.graph.nodes)


def locate(name: str | os.PathLike[str], suffixes: Sequence[str] = SUFFIXES) -> Location:
    text = os.fspath(name)
    if text.startswith(PREFIX) or os.path.isfile(Path(text, CONFIG)):
        return Location(Path(text), repository=Repository(text))
    stem, _, member = text.rpartition(":")
    location = Location(Path(stem), member) if stem.lower().endswith(".py") else Location(Path(text))
    if location.suffix in suffixes:
        require(os.path.exists(location.path), f"{quoted(location.path)} does not exist; check the path")
        return location
    for path in (Path(text + suffix) for suffix in _GUESSED):
        if os.path.isfile(path):
            return Location(path)
    if os.path.exists(text):
        kinds = f"a {', '.join(suffixes)} file, a folder with {CONFIG}, or {PREFIX}ORG/NAME"
        raise Error(f"{quoted(text)} is not a kind of model that can be read; give {kinds}")
    raise Error(f"there is no model {quoted(text)}, with or without {', '.join(_GUESSED)}; check the path")


def open_source(
    source: Any, example_inputs: Any = None, shapes: InputShapes | None = None, context: int | None = None
) -> Source:
    """`source` is a path or `Location`, a pocketgraph or PyTorch module, a function, or a `Model`."""
    if isinstance(source, str | os.PathLike):
        source = locate(source)
    if isinstance(source, Location) and source.repository:
        with located(quoted(source.repository.name)):
            return _from_repository(source.repository, shapes or {}, context)
    if live.is_hub_generator(source) and example_inputs is None:
        return _from_hub_generator(source, shapes or {}, context)
    require(context is None, _NO_CONTEXT)
    try:
        opened = _opened(source, example_inputs, shapes or {})
        return replace(opened, model=with_key(opened.model))
    except Error as error:
        if live.is_hub_generator(source) and "Cache" in str(error.__cause__):
            ways = "leave out example_inputs to get a file for TextGenerator, or set config.use_cache = False"
            raise Error(f"a graph cannot take or give the cache of a transformers model; {ways}") from error
        if not shapes or "--input-shape" in str(error):
            raise
        raise Error(f"{error} (with the sizes from --input-shape, which the model may not take)") from error


def _opened(source: Any, example_inputs: Any, shapes: InputShapes) -> Source:
    if not isinstance(source, Location):
        return _from_object(source, example_inputs, shapes)
    if source.suffix == ".pocket":
        return Source(_reshaped(reader.load(source.path), shapes), example_inputs)
    with located(quoted(source.path)):
        if source.suffix == ".py":
            return _from_script(source, example_inputs, shapes)
        if source.suffix == ".pt2":
            from pocketgraph.converter.formats import pytorch

            return _from_program(pytorch.read_program(source.path), example_inputs, shapes)
        format = Format(source.suffix[1:])
        model = import_module(f"pocketgraph.converter.formats.{format}.reader").load(source.path, shapes)

    def runner(entry: Entry) -> Runner:
        return open_file(format, source.path, entry=entry.name if len(model.entries) > 1 else None)

    return Source(model, example_inputs, runner=runner)


def _from_repository(repository: Repository, shapes: InputShapes, context: int | None) -> Source:
    from pocketgraph.converter.formats.hub import pretrained, reader

    if reader.is_ours(repository):
        require(not shapes, "this model's sizes are its own; leave out --input-shape, and see --context")
        model, examples = reader.load(repository, context)
        return Source(model, examples, is_from_hub=True, keep_float=reader.float_layers(model))
    require(context is None, _NO_CONTEXT)
    found = pretrained.load(repository, ", ".join(reader.FAMILIES))
    source = _from_object(found.module, found.examples, found.shapes_with(shapes))
    model = replace(source.model, labels=found.labels, preprocessing=found.preprocessing, attachments=found.attachments)
    return replace(source, model=model, is_from_hub=True)


def _from_hub_generator(module: Any, shapes: InputShapes, context: int | None) -> Source:
    """A graph cannot hold transformers' cache, so the module is read as its checkpoint is, and gets ours."""
    from pocketgraph.converter.formats.hub import pretrained

    with scratch_folder() as folder:
        pretrained.save(module, folder)
        return _from_repository(Repository(str(folder)), shapes, context)


def _from_program(program: Any, example_inputs: Any, shapes: InputShapes) -> Source:
    """A `.pt2` file's own examples show how to call it, and are the samples to check on unless there are others."""
    from pocketgraph.converter.formats import pytorch

    model, own = pytorch.from_program(program, shapes), program.example_inputs

    def runner(entry: Entry) -> Runner:
        require(own is not None, "the file holds no example inputs, which show how to call it")
        return live.runner(program.module(), live.Arguments(*own), model, entry)

    examples = example_inputs if example_inputs is not None or own is None else tuple(live.leaves(own))
    return Source(model, examples, runner=runner)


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
    if isinstance(found := getattr(source, "_model", source), Model):  # What `convert` returns is a source too.
        return Source(_reshaped(found, shapes), examples)
    if live.is_torch(source, "export", "ExportedProgram"):
        source, examples = source.module(), source.example_inputs[0] if examples is None else examples
    if isinstance(source, Mapping):
        keyed = isinstance(examples, Mapping) and source and set(examples) == set(source)
        require(keyed, f"give example_inputs as a dict with the keys of the entry points, {list(source)}")
        examples = {name: live.arguments(source[name], examples[name]) for name in source}
        model = live.capture(source, examples, shapes)
    else:
        examples = live.arguments(source, examples)
        model = live.capture(source, examples, shapes)
        source, examples = {model.entry().name: source}, {model.entry().name: examples}

    def runner(entry: Entry) -> Runner:
        given = examples[entry.name]
        arguments = live.Arguments((), given) if isinstance(given, Mapping) else live.Arguments(given, {})
        return live.runner(source[entry.name], arguments, model, entry, script)

    return Source(model, tuple(live.leaves(examples[model.entry().name])), runner=runner, is_code=True)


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
