"""What a node means: the NumPy reference on stored tensors. Constant folding and the reference delegate both run this.

A node is its op applied to the real numbers that its inputs stand for, stored in the types of its outputs.
So a float op may read a float16 or quantized weight. Where `integer.py` or `fixed_point.py` has a kernel, that rules.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from pocketgraph.schema import fixed_point, integer, ops
from pocketgraph.schema.errors import Error, located, quoted
from pocketgraph.schema.graph import Graph, Node, Value, constant
from pocketgraph.schema.ops.indexing import OutOfRange, in_range
from pocketgraph.schema.types import Array, Quantization, Rounding


def evaluate(node: Node, inputs: Sequence[Array], rounding: Rounding = Rounding.FLOAT32) -> tuple[Array, ...]:
    """The stored outputs for stored inputs (`Value.elements` of constants). An output may be a view of an input."""
    try:
        with np.errstate(all="ignore"):
            return tuple(map(np.asarray, _evaluate(node, inputs, rounding)))
    except (MemoryError, OverflowError):
        raise Error(f"{node}: it is too large to compute here; use smaller inputs") from None
    except Error as error:
        named = isinstance(error, OutOfRange) and not node.op.subgraphs
        error.args = (f"{node}: {error}" + (f"; check the tensor {quoted(node.inputs[1].name)}" if named else ""),)
        raise


def folded(node: Node, rounding: Rounding = Rounding.FLOAT32) -> tuple[Value, ...]:
    """The outputs of a node whose inputs are all constants, as constants. A rearranged weight keeps its name."""
    results = evaluate(node, [value.elements for value in node.inputs], rounding)
    name = node.inputs[0].name if len(node.inputs) == 1 else ""
    return tuple(constant(x, v.quantization, name or v.name) for x, v in zip(results, node.outputs, strict=True))


def _evaluate(node: Node, inputs: Sequence[Array], rounding: Rounding) -> Sequence[Array]:
    op = node.op
    if isinstance(op, ops.ControlFlow):
        return op.execute(partial(evaluate_graph, rounding=rounding), inputs)
    if op.sees_storage:
        return _several(op.compute(*inputs))
    if any(value.quantization is not None for value in node.inputs):
        for table in (fixed_point.KERNELS, integer.KERNELS) if rounding is Rounding.FIXED else (integer.KERNELS,):
            if (kernel := table.get(type(op))) and (result := kernel(op, node, *inputs)) is not None:
                return (result,)
    if isinstance(op, ops.Gather):
        results: Sequence[Array] = (_gather(op, node, *inputs),)
    else:
        results = _several(op.compute(*(v.type.to_real(x) for v, x in zip(node.inputs, inputs, strict=True))))
    return [_stored(node, value, result) for value, result in zip(node.outputs, results, strict=True)]


def _several(result: Array | tuple[Array, ...]) -> tuple[Array, ...]:
    return result if isinstance(result, tuple) else (result,)


def _gather(op: ops.Gather, node: Node, table: Array, indices: Array) -> Array:
    """Widens only the rows that are read, as an embedding table is large."""
    table_type, found = node.inputs[0].type, node.inputs[0].quantization
    if found is None or found.per_tensor:
        return table_type.to_real(np.asarray(op.compute(table, indices)))
    if op.axis != 0 or (found.axis == 0) == bool(found.block_size):
        return op.compute(table_type.to_real(table), in_range(indices, table.shape[op.axis]))
    rows = in_range(indices, len(table)).ravel()
    chosen = Quantization(found.dtype, found.scales[rows], found.zero_points[rows], found.axis, found.block_size)
    return chosen.dequantize(table[rows]).reshape(indices.shape + table.shape[1:])


def _stored(node: Node, output: Value, real: Array) -> Array:
    if output.quantization is None:
        return np.asarray(real, output.dtype.numpy)
    if np.isnan(real).any():
        if node.inputs[0].quantization is None:
            raise Error(
                f"the tensor {quoted(node.inputs[0].name)} holds NaN, which {output.dtype} cannot; check the inputs"
            )
        real = np.nan_to_num(real)  # Such as the root of a negative step: a table needs an entry there too.
    return output.quantization.quantize(real)


def lookup_table(node: Node, rounding: Rounding = Rounding.FLOAT32) -> Array:
    """The outputs of an elementwise node of one 8- or 16-bit input, for each input from the least to the greatest."""
    dtype = node.inputs[0].dtype
    return evaluate(node, [np.arange(dtype.range[0], dtype.range[1] + 1).astype(dtype.numpy)], rounding)[0]


def trace(
    graph: Graph, inputs: Sequence[Array], rounding: Rounding = Rounding.FLOAT32, sizes: Mapping[str, int] | None = None
) -> Iterator[tuple[Node, list[Array], tuple[Array, ...]]]:
    """Run a graph whose inputs have static sizes, giving each node with its inputs and outputs.

    Only live tensors are kept. `sizes` is for a subgraph: those that have come from data so far.
    """
    live, found = dict(zip(graph.inputs, inputs, strict=True)), dict(sizes or {})
    for node in graph.nodes:
        operands = [value.elements if value.is_constant else live[value] for value in node.inputs]
        if found or node.op.binds:
            outputs = _evaluate_at(node, operands, rounding, found)
        else:
            outputs = evaluate(node, operands, rounding)
        live.update(zip(node.outputs, outputs, strict=True))
        for value in node.inputs:
            if graph.consumers(value)[-1] is node:
                live.pop(value, None)
        yield node, operands, outputs


def _evaluate_at(node: Node, inputs: Sequence[Array], rounding: Rounding, sizes: dict[str, int]) -> tuple[Array, ...]:
    """With the sizes that have come from data. A node that binds another adds it."""
    op = node.op.substituted(sizes)
    with located(str(node)):
        if isinstance(op, ops.BindSize) and op.binds is not None:
            sizes[op.binds.name] = op.checked(int(inputs[0]))
            return tuple(inputs)
        if isinstance(op, ops.ControlFlow):
            return tuple(op.execute(partial(evaluate_graph, rounding=rounding, sizes=sizes), inputs))
        pairs = zip(node.inputs, inputs, strict=True)
        given = tuple(v if v.is_constant else Value(v.name, v.type.with_shape(x.shape)) for v, x in pairs)
        types = op.output_types([v.type for v in given], [v.quantization for v in node.outputs])
    outputs = tuple(Value(v.name, type) for v, type in zip(node.outputs, types, strict=True))
    return evaluate(Node(op, given, outputs, node.name), inputs, rounding)


def evaluate_graph(
    graph: Graph, inputs: Sequence[Array], rounding: Rounding = Rounding.FLOAT32, sizes: Mapping[str, int] | None = None
) -> tuple[Array, ...]:
    """The outputs of a graph whose inputs have static sizes."""
    wanted, found = set(graph.outputs), dict(zip(graph.inputs, inputs, strict=True))
    for node, _, outputs in trace(graph, inputs, rounding, sizes):
        found.update((value, array) for value, array in zip(node.outputs, outputs, strict=True) if value in wanted)
    return tuple(value.elements if value.is_constant else found[value] for value in graph.outputs)
