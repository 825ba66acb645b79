"""TFLite files out: `emitter` walks a graph, a module per family writes its ops, and `writer` makes the flatbuffer."""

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
from pocketgraph.converter.formats.tflite.writer.emitter import WRITERS, Context, Emitter
from pocketgraph.schema import ops
from pocketgraph.schema.errors import located
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import MAIN, Entry, Model
from pocketgraph.schema.specialize import example_sizes
from pocketgraph.schema.types import DType, TensorType
from pocketgraph.schema.verify import verify

__all__ = ["export", "supported_ops"]

_FAMILIES = control, elementwise, indexing, layers, movement, reduction, spatial, storage
"""Importing them fills `WRITERS`."""

_DEFAULT_SIGNATURE = "serving_default"


def export(model: Model) -> bytes:
    """Each entry becomes a signature, and each state a variable."""
    verify(model)
    context = Context(model.rounding)
    emitters = [Emitter(context, example_sizes(entry.graph)) for entry in model.entries]
    with located("cannot write TFLite"):
        initializer = _initializer(context, model) if model.states else None
        signatures = tuple(
            _entry(w, model, entry, initializer) for w, entry in zip(emitters, model.entries, strict=True)
        )
        context.unsupported.check()
        metadata = {key: text.encode() for key, text in Annotations.of(model).texts().items()}
        return write(File(tuple(context.subgraphs[index] for index in range(context.count)), signatures, metadata))


def supported_ops() -> frozenset[str]:
    return frozenset(ops.NAMES) - {key for key, op in ops.OPS.items() if op not in WRITERS}


def _handle(w: Emitter, name: str) -> Value:
    def make() -> Value:
        handle = w.builtin("VAR_HANDLE", [], TensorType(DType.INT32, ()), container="", shared_name=name)
        return w.declare(handle, type=Type.RESOURCE, name=f"{name}/handle")

    return w.once(("handle", name), make)


def _initializer(context: Context, model: Model) -> int:
    w = Emitter(context, {})
    for name, value in model.states.items():
        w.builtins("ASSIGN_VARIABLE", [_handle(w, name), value], [])
    w.finish("initialize", [])
    return w.index


def _entry(w: Emitter, model: Model, entry: Entry, initializer: int | None) -> Signature:
    inputs = [w.input(name, value.type) for name, value in entry.inputs.items()]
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
