"""The stored program: what the C library needs of a graph that holds for every size, and that only Python can work out.

    an op with no kernel              its decomposition
    a convolution by computed weights a gather and a matrix product
    integer arithmetic on uint8       that on int8, between two requantizations
    a function of quantized integers  a table, made by the reference
    sizes that depend on data         the nodes in the order that gives the fewest stretches

Fusion, algorithms, multipliers and packing follow from the graph alone, so the library finds those itself.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from pocketgraph.delegates.cpu import _native, computed, library, support, unsigned
from pocketgraph.schema import fixed_point, integer, ops, writer
from pocketgraph.schema.decomposition import decompose, runnable_parts
from pocketgraph.schema.errors import quoted
from pocketgraph.schema.evaluate import lookup_table
from pocketgraph.schema.graph import Graph, Node, Value, constant, has_op
from pocketgraph.schema.model import Model, StoredProgram
from pocketgraph.schema.stretches import in_stretches
from pocketgraph.schema.types import Array, DType, Rounding


def decline(node: Node, rounding: Rounding = Rounding.FLOAT32) -> str | None:
    """Why neither the node nor its parts can run natively, if they cannot."""
    reason = support.decline(node, rounding)
    if reason is None or computed.is_computed_convolution(node):
        return None
    if runnable_parts(node, lambda part: support.decline(part, rounding) is None) is not None:
        return None
    return reason


def refusal(graph: Graph, rounding: Rounding) -> str | None:
    """What keeps the graph out of the library, if anything does."""
    for node in graph.pruned().walk():
        if reason := decline(node, rounding):
            return f"{node} cannot run natively: {reason}"
    for value in graph.inputs + graph.outputs:
        if reason := support.decline_value(value):
            return f"the tensor {quoted(value.name)} cannot be held natively: {reason}"
    return None


def model_refusal(model: Model) -> str | None:
    return next(filter(None, (refusal(entry.graph, model.rounding) for entry in model.entries)), None)


def stored_program(graph: Graph, rounding: Rounding) -> StoredProgram:
    if reason := refusal(graph, rounding):
        return StoredProgram(None, refusal=reason)
    if len((pruned := graph.pruned()).nodes) < len(graph.nodes):
        graph = pruned
    graph = decompose(computed.as_products(graph), lambda node: support.decline(node, rounding) is None)
    graph, twins = unsigned.as_signed(graph, lambda node: not support.has_fixed_kernel(node, rounding))
    graph = in_stretches(graph)
    tables = {
        node: constant(_table(node, Rounding.FLOAT32 if node.output in twins else rounding))
        for node in graph.walk()
        if (isinstance(node.op, ops.Activation | ops.Softmax) and integer.all_activations(node))
        or integer.is_integer_norm(node)
    }
    return StoredProgram(graph, tables)


def stored_programs(model: Model) -> list[StoredProgram]:
    return [stored_program(entry.graph, model.rounding) for entry in model.entries]


def save(model: Model, path: Path) -> None:
    """As a file that libpocketgraph runs, or that says why it cannot."""
    writer.save(model, path, stored_programs(model))


def serialize(model: Model) -> bytes:
    return writer.serialize(model, stored_programs(model))


def lend(
    model: Model, programs: list[StoredProgram], cache_of: Callable[[Value], object | None] = lambda _: None
) -> object:
    """Opens the model in the library, which reads its constants where they are."""
    flatbuffer, constants = writer.lend(model, programs)
    memory = tuple(writer.stored_bytes(value) for value in constants)
    try:
        return _native.open_parts(
            memoryview(flatbuffer), memory, tuple(map(cache_of, constants)), library.current_limits()
        )
    except _native.Failure as failure:
        raise library.as_error(failure) from None


def _table(node: Node, rounding: Rounding) -> Array:
    """As `Node.lookup` of schema/model.fbs describes it."""
    x = node.inputs[0]
    if has_op(node, ops.Norm):
        found = integer.norm_scaling(node)
        header = [found.epsilon % 2**30, found.epsilon >> 30, found.shift]
        return np.concatenate([header, found.gains, found.offsets]).astype(np.int32)
    if not isinstance(node.op, ops.Softmax):
        table = lookup_table(node, rounding)
        return np.roll(table, 128) if x.dtype is DType.UINT8 else table
    powers, _ = integer.softmax_table(node)
    short_row = replace(node, inputs=(Value(x.name, x.type.with_shape((1,) * x.type.rank)),))
    fixed_powers = fixed_point.softmax_table(short_row) if rounding is Rounding.FIXED else None
    return powers if fixed_powers is None else np.concatenate([powers, fixed_powers])
