"""TFLite files out: `emitter` walks a graph, and a module for each family writes its ops."""

from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.converter.formats.tflite.encode import write
from pocketgraph.converter.formats.tflite.file import File, Signature, Type
from pocketgraph.converter.formats.tflite.writer import (
    control,
    elementwise,
    indexing,
    layers,
    movement,
    reduction,
    spatial,
    storage,
)
from pocketgraph.converter.formats.tflite.writer.emitter import WRITERS, Emitter, OutputFile
from pocketgraph.converter.formats.tflite.writer.micro import warn_of_limits
from pocketgraph.schema.decomposition import written_ops
from pocketgraph.schema.errors import located
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import MAIN, Entry, Model
from pocketgraph.schema.specialize import example_sizes
from pocketgraph.schema.types import DType, Rounding, TensorType
from pocketgraph.schema.verify import verify

__all__ = ["export", "supported_ops"]

_FAMILIES = control, elementwise, indexing, layers, movement, reduction, spatial, storage
"""Importing them fills `WRITERS`."""

_DEFAULT_SIGNATURE = "serving_default"


def export(model: Model) -> bytes:
    """Each entry becomes a signature, and each state a variable."""
    verify(model)
    file = OutputFile(model.rounding)
    emitters = [Emitter(file, example_sizes(entry.graph)) for entry in model.entries]
    with located("cannot write TFLite"):
        initializer = _initializer(file, model) if model.states else None
        signatures = tuple(
            _entry(w, model, entry, initializer) for w, entry in zip(emitters, model.entries, strict=True)
        )
        file.unsupported.check()
        if model.rounding is Rounding.FIXED:
            warn_of_limits(model, file.written)
        metadata = {key: text.encode() for key, text in Annotations.of(model).texts().items()}
        return write(File(tuple(file.subgraphs[index] for index in range(file.count)), signatures, metadata))


def supported_ops() -> frozenset[str]:
    return written_ops(WRITERS)


def _handle(w: Emitter, name: str) -> Value:
    def make() -> Value:
        handle = w.builtin("VAR_HANDLE", [], TensorType(DType.INT32, ()), container="", shared_name=name)
        return w.declare(handle, type=Type.RESOURCE, name=f"{name}/handle")

    return w.once(("handle", name), make)


def _initializer(file: OutputFile, model: Model) -> int:
    w = Emitter(file, {})
    for name, value in model.states.items():
        w.builtins("ASSIGN_VARIABLE", [_handle(w, name), value], [])
    w.finish("initialize", [])
    return w.index


def _entry(w: Emitter, model: Model, entry: Entry, initializer: int | None) -> Signature:
    inputs = [w.input_like(value, name) for name, value in entry.inputs.items()]
    if initializer is not None:
        w.builtins("CALL_ONCE", [], [], init_subgraph_index=initializer)
    for name in entry.reads:
        with w.named(name):
            inputs.append(w.builtin("READ_VARIABLE", [_handle(w, name)], model.states[name].type))
    outputs, count = w.inline(entry.graph, inputs), len(entry.output_names)
    for name, value in zip(entry.writes, outputs[count:], strict=True):
        w.builtins("ASSIGN_VARIABLE", [_handle(w, name), value], [])
    subgraph = w.finish(entry.name, outputs[:count], entry.output_names)
    return Signature(
        _DEFAULT_SIGNATURE if entry.name == MAIN and len(model.entries) == 1 else entry.name,
        w.index,
        dict(zip(entry.input_names, subgraph.inputs, strict=True)),
        dict(zip(entry.output_names, subgraph.outputs, strict=True)),
    )
