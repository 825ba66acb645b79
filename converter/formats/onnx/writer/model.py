"""From a `Model` to the bytes of a file: its inputs and outputs, its state, and what is stored beside the graph."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.converter.formats.onnx.nodes import reads, schedule, subgraphs
from pocketgraph.converter.formats.onnx.states import States
from pocketgraph.converter.formats.onnx.writer import sizes, writers  # noqa: F401 (they register themselves)
from pocketgraph.converter.formats.onnx.writer.emitter import Document, Emitter, TensorRef, declared
from pocketgraph.converter.formats.onnx.writer.prepare import prepared
from pocketgraph.converter.formats.onnx.writer.table import has_writer, inline
from pocketgraph.schema.errors import Notice, quoted, require
from pocketgraph.schema.graph import Value
from pocketgraph.schema.model import Entry, Model
from pocketgraph.schema.verify import verify
from pocketgraph.schema.version import __version__

_MAX_BYTES = (1 << 31) - (1 << 24)
"""Protobuf's limit on a message, less room for the nodes."""


def write_model(model: Model) -> bytes:
    verify(model)
    entry, document = _reading_what_it_writes(model), Document()
    weights = sum(value.type.nbytes for value in entry.graph.constants())
    require(weights <= _MAX_BYTES, f"its weights take {weights:,} bytes, and one file holds 2 GiB; add --quantize")
    _warn_of_changes(model)
    graph, w = prepared(entry.graph, has_writer), Emitter(document, entry.name)
    inputs = _reserved(document, [*entry.input_names, *entry.reads], graph.inputs)
    outputs = _reserved(document, [*entry.output_names, *(f"{name}_next" for name in entry.writes)], graph.outputs)
    document.sizes = sizes.size_writer(document, zip(inputs, (value.shape for value in graph.inputs), strict=True))
    results = inline(w, graph, inputs)
    document.unsupported.check()
    nodes = schedule([*document.size_nodes, *_with_outputs(w.nodes, results, outputs)], [x.name for x in outputs])
    read = {name for node in nodes for name in reads(node)}
    proto = helper.make_model_gen_version(
        helper.make_graph(
            nodes,
            document.unique(entry.name),
            [declared(x, value.type) for x, value in zip(inputs, graph.inputs, strict=True)],
            [declared(x, value.type) for x, value in zip(outputs, graph.outputs, strict=True)],
        ),
        opset_imports=[helper.make_opsetid("", document.opset)],
        producer_name="pocketgraph",
        producer_version=__version__,
    )
    proto.graph.initializer.extend(tensor for tensor in document.initializers if tensor.name in read)
    carriers = {name: x.name for name, x in zip(entry.reads, inputs[len(entry.input_names) :], strict=True)}
    updates = zip(outputs[len(entry.output_names) :], entry.writes, strict=True)
    states = States(
        {carrier: _first_value(model.states[name]) for name, carrier in carriers.items()},
        {x.name: carriers[name] for x, name in updates},
    )
    helper.set_model_props(proto, Annotations.of(model).texts() | states.texts())
    return bytes(proto.SerializeToString())


def _reading_what_it_writes(model: Model) -> Entry:
    """The first entry point, with an input for each state that it gives."""
    entry = model.entry()
    unread = [name for name in entry.writes if name not in entry.reads]
    inputs = *entry.graph.inputs, *(Value(name, model.states[name].type) for name in unread)
    return replace(entry, graph=replace(entry.graph, inputs=inputs), reads=(*entry.reads, *unread))


def _warn_of_changes(model: Model) -> None:
    entry = model.entry()
    if len(model.entries) > 1:
        others = ", ".join(quoted(other.name) for other in model.entries[1:])
        warnings.warn(f"ONNX has one entry point: {quoted(entry.name)} is written, and not {others}", Notice, 2)
    if entry.reads or entry.writes:
        warnings.warn(
            "ONNX keeps no state between calls, so each state is a further input NAME and output NAME_next; "
            "feed each call's back into the next, starting from the value in the metadata's pocketgraph.states",
            Notice,
            2,
        )


def _reserved(document: Document, names: Sequence[str], values: Sequence[Value]) -> list[TensorRef]:
    tensors = [TensorRef(document.unique(name), value.dtype) for name, value in zip(names, values, strict=True)]
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.name != name:
            warnings.warn(f"ONNX cannot use the name {quoted(name)} there, so it is {quoted(tensor.name)}", Notice, 2)
    return tensors


def _with_outputs(nodes: list[Any], results: Sequence[TensorRef], outputs: Sequence[TensorRef]) -> list[Any]:
    """The nodes with each result under its output's name. An input, a constant or a repeat needs an `Identity`."""
    made, names, copies = {name for node in nodes for name in node.output}, dict[str, str](), []
    for result, output in zip(results, outputs, strict=True):
        if result.name in made and result.name not in names:
            names[result.name] = output.name
        else:
            copies.append(helper.make_node("Identity", [result.name], [output.name], output.name))
    _rename([*nodes, *copies], names)
    return [*nodes, *copies]


def _rename(nodes: Sequence[Any], names: dict[str, str]) -> None:
    for node in nodes:
        for side in node.input, node.output:
            side[:] = [names.get(name, name) for name in side]
        for graph in subgraphs(node):
            _rename(graph.node, names)


def _first_value(state: Value) -> Any:
    distinct = np.unique(state.elements)
    return distinct.item() if distinct.size == 1 else state.elements.tolist()
