"""From a file's signatures to a model's entry points."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pocketgraph.converter.formats.common import check_input_names, input_shapes
from pocketgraph.converter.formats.tflite.file import DeclaredTensor, File, Signature, Subgraph, Type
from pocketgraph.converter.formats.tflite.reader import control, tensors
from pocketgraph.converter.formats.tflite.reader.call import CONVERTERS
from pocketgraph.converter.formats.tflite.reader.items import KINDS, Item, Window
from pocketgraph.converter.formats.tflite.reader.scope import Scope, SourceFile
from pocketgraph.converter.formats.tflite.reader.walk import Skipped, inline, source_name
from pocketgraph.schema import dims
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.errors import Error, Notice, located, quoted, require
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.meanings import Detections
from pocketgraph.schema.model import MAIN, Entry, InputShapes, Model
from pocketgraph.schema.verify import check_value, verify


def model_of(file: File, shapes: InputShapes) -> Model:
    source, signatures = SourceFile(file), signatures_of(file)
    for subgraph in file.subgraphs:
        for operator in subgraph.operators:
            if operator.code not in CONVERTERS:
                source.unsupported.add(operator.code, source_name(subgraph, operator))
    check_input_names(shapes, (name for signature in signatures for name in signature.inputs))
    entries = []
    try:
        with suppress(Skipped):
            control.find_states(source)
        for signature in signatures:
            with suppress(Skipped):
                entries.append(_entry(source, signature, shapes))
    except Error:
        source.unsupported.check()  # Another error may only follow from one of these.
        raise
    source.unsupported.check()
    used = {name for entry in entries for name in entry.reads + entry.writes}
    model = Model(tuple(entries), {name: value for name, value in source.states.items() if name in used})
    verify(model)
    if any(tensor.is_variable for subgraph in file.subgraphs for tensor in subgraph.tensors) and used:
        text = "as in TFLite, the recurrent layers keep their state between calls; reset() before a new sequence"
        warnings.warn(text, Notice, stacklevel=1)
    names = {index: name for name, index in signatures[0].outputs.items()}
    for operator in file.subgraphs[signatures[0].subgraph].operators:
        given = [names[index] for index in operator.outputs if index in names]
        if operator.code == "TFLite_Detection_PostProcess" and len(given) == 4:
            boxes, classes, scores, count = given
            return Detections(boxes, scores, classes, count, fractions_y_first=True).on(model)
    return model


def signatures_of(file: File) -> list[Signature]:
    """The file's signatures, or one for its first subgraph, with the names in the order of the subgraph's tensors."""
    signatures = []
    for signature in file.signatures or [_default_signature(file.subgraphs[0])]:
        subgraph = file.subgraphs[signature.subgraph]
        inputs, outputs = _in_order(signature.inputs, subgraph.inputs), _in_order(signature.outputs, subgraph.outputs)
        require(tuple(inputs.values()) == subgraph.inputs, "a signature leaves out an input; export the model again")
        signatures.append(Signature(signature.key or MAIN, signature.subgraph, inputs, outputs))
    return signatures


def _default_signature(subgraph: Subgraph) -> Signature:
    """Inputs and outputs go by their tensors' names, numbered where those are missing or the same."""

    def named(indices: Sequence[int], kind: str) -> dict[str, int]:
        names: dict[str, int] = {}
        for position, index in enumerate(indices):
            name = subgraph.tensors[index].name or f"{kind}_{position}"
            while name in names:
                name += f"_{position}"
            names[name] = index
        return names

    return Signature(MAIN, 0, named(subgraph.inputs, "input"), named(subgraph.outputs, "output"))


def _in_order(names: Mapping[str, int], indices: Sequence[int]) -> dict[str, int]:
    """Converters sort a signature by name, which puts `output_10` before `output_2`."""
    places: dict[int, list[int]] = {}
    for position, index in enumerate(indices):
        places.setdefault(index, []).append(position)
    require(all(index in places for index in names.values()), "a signature names a tensor that is no input or output")
    found = [(name, places[i].pop(0) if len(places[i]) > 1 else places[i][0]) for name, i in names.items()]
    return {name: names[name] for name, _ in sorted(found, key=lambda pair: pair[1])}


def _declared_shapes(inputs: Mapping[str, DeclaredTensor]) -> dict[str, Shape]:
    """Free sizes become symbols. The file does not say which are equal, so each is its own."""
    free = {
        name: [axis for axis, size in enumerate(tensor.signature) if size < 0 and axis < len(tensor.shape)]
        for name, tensor in inputs.items()
    }
    several = sum(map(bool, free.values())) > 1
    return {
        name: tuple(
            dims.symbol(f"{name}_{position}_" * several + (f"size{axis}" if axis else "batch"))
            if axis in free[name]
            else size
            for axis, size in enumerate(tensor.shape)
        )
        for position, (name, tensor) in enumerate(inputs.items())
    }


def _input(scope: Scope, name: str, tensor: DeclaredTensor, shape: Shape) -> Value:
    with located(f"input {quoted(name)}"), scope.named(name):
        value = scope.input(name, shape, tensors.dtype_of(tensor), tensors.stored_quantization(tensor))
        check_value(value)
        inner = tensors.inner_quantization(tensor)
        return value if inner is None else scope.requantized(value, inner)


def _output(scope: Scope, name: str, tensor: DeclaredTensor, item: Item) -> Value:
    item = scope.value(item) if isinstance(item, Window) else item
    if not isinstance(item, Value):
        raise Error(f"output {quoted(name)} is {KINDS[type(item)]}; end the source model before it")
    with scope.named(tensor.name or name):
        stored = tensors.stored_quantization(tensor)
        if stored is not None:
            return scope.requantized(item, stored)
        return scope.widened(item) if tensor.type is Type.FLOAT32 else item


def _entry(source: SourceFile, signature: Signature, shapes: InputShapes) -> Entry:
    subgraph, scope = source.subgraph(signature.subgraph), Scope(source)
    declared = {name: subgraph.tensors[index] for name, index in signature.inputs.items()}
    chosen = input_shapes(_declared_shapes(declared), {name: shapes[name] for name in declared if name in shapes})
    inputs = [_input(scope, name, tensor, chosen[name]) for name, tensor in declared.items()]
    named = tuple(scope.inputs)
    before = {name: Value(name, value.type) for name, value in source.states.items()}
    scope.variables = dict(before)
    results = dict(zip(subgraph.outputs, inline(scope, signature.subgraph, inputs), strict=True))
    outputs = [_output(scope, name, subgraph.tensors[i], results[i]) for name, i in signature.outputs.items()]
    writes = {name: value for name, value in scope.variables.items() if value is not before[name]}
    graph = scope.graph(*outputs, *writes.values()).pruned()
    reads = {name: value for name, value in before.items() if graph.consumers(value) or value in graph.outputs}
    return Entry(
        signature.key,
        Graph((*named, *reads.values()), graph.nodes, graph.outputs),
        tuple(declared),
        tuple(signature.outputs),
        tuple(reads),
        tuple(writes),
    )
