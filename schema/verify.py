"""What a legal model is. The reader trusts nothing until this has passed, and the writer writes nothing else."""

from collections.abc import Sequence

import numpy as np

from pocketgraph.schema import dims, integer, limits, ops
from pocketgraph.schema.dims import Symbol
from pocketgraph.schema.errors import Error, located, quoted, require
from pocketgraph.schema.graph import Graph, Node, Value, has_op
from pocketgraph.schema.model import Entry, Model, Plan, Preprocessing
from pocketgraph.schema.ops.base import same_shape
from pocketgraph.schema.specialize import free_sizes
from pocketgraph.schema.types import DType, TensorType


def verify(model: Model) -> None:
    require(model.entries, "the model has no entry point")
    _check_unique("entry point", [entry.name for entry in model.entries])
    for name, state in model.states.items():
        require(state.is_constant and state.dtype is not DType.INT4, f"state {quoted(name)} has no first value")
        check_value(state)
        require(name != ops.RANDOM_KEY or state.type == TensorType(DType.INT64, (2,)), "its random key is no key")
    for entry in model.entries:
        with located(f"entry {quoted(entry.name)}"):
            verify_graph(entry.graph)
            _check_signature(entry, model)
            if entry.plan is not None:
                _check_plan(entry.plan, entry.graph)
    if model.preprocessing is not None:
        check_preprocessing(model.preprocessing)


def verify_graph(graph: Graph) -> None:
    symbols = free_sizes(graph.inputs)
    _check_unique("size", [symbol.name for symbol in (*symbols, *graph.binders)])
    _check_graph(graph, set(symbols), depth=0)


def _check_graph(graph: Graph, symbols: set[Symbol], depth: int) -> None:
    limits.NESTING.check(depth, "the graph")
    limits.NODES.check(len(graph.nodes), "the graph")
    known: set[Value] = set()

    def define(value: Value) -> None:
        if value in known or value.is_constant:
            raise Error(f"the tensor {quoted(value.name)} is defined twice")
        _check_symbols(value.shape, symbols)
        check_value(value)
        known.add(value)

    def use(value: Value) -> None:
        if value not in known:
            if not value.is_constant:
                raise Error(f"the tensor {quoted(value.name)} is read before it is made")
            check_value(value)
            known.add(value)

    for value in graph.inputs:
        define(value)
    for node in graph.nodes:
        with located(str(node)):
            for value in node.inputs:
                use(value)
            if has_op(node, ops.BindSize):
                symbols = symbols | _bound(node, graph, symbols, depth)
            _check_symbols(node.op.sizes, symbols)
            for subgraph in node.op.subgraphs:
                _check_graph(subgraph, symbols, depth + 1)
            _check_node(node)
            for value in node.outputs:
                define(value)
    for value in graph.outputs:
        use(value)


def _bound(node: Node[ops.BindSize], graph: Graph, symbols: set[Symbol], depth: int) -> set[Symbol]:
    if (symbol := node.op.binds) is None:
        require(isinstance(node.op.size, int), "it binds no plain symbol")
        return set()
    require(not depth, "a size cannot depend on data inside a branch or a loop; move it outside")
    require(symbol not in symbols | dims.symbols([node.op.most]) and not symbol.low, f"it cannot bind {symbol}")
    require(not any(graph.consumers(v) or v in graph.outputs for v in node.outputs), "its output is read")
    return {symbol}


def _check_symbols(sizes: Sequence[dims.Dim], symbols: set[Symbol]) -> None:
    if dims.is_static(sizes):
        return
    if unknown := dims.symbols(sizes) - symbols:
        raise Error(f"no input gives the size {min(map(str, unknown))}; fix it with --input-shape")
    for size in sizes:
        dims.check_length(size)


def _check_node(node: Node) -> None:
    inferred = node.op.output_types([v.type for v in node.inputs], [v.quantization for v in node.outputs])
    if len(inferred) != len(node.outputs) or not all(
        (type.dtype, type.quantization) == (value.dtype, value.quantization) and same_shape(type.shape, value.shape)
        for type, value in zip(inferred, node.outputs, strict=True)
    ):
        declared = ", ".join(str(value.type) for value in node.outputs)
        raise Error(f"it gives ({', '.join(map(str, inferred))}), but its outputs are declared ({declared})")
    if node.op.dynamic:
        has_blocks = isinstance(node.op, ops.Linear) and integer.is_block_weight(node.inputs[1])
        suits = has_blocks or integer.is_weight(node.inputs[1])
        require(suits, "a dynamic layer needs a weight quantized by output channel, or in compact blocks")
        require(node.output.quantization is None, "a dynamic layer gives floats")
    elif isinstance(node.op, ops.Weighted) and integer.is_integer_layer(node):
        x, weight, *bias = map(integer.quantization, node.inputs)
        for found in bias:
            product = x.scales * weight.scales
            agrees = (abs(found.scales - product) <= 0.02 * product).all()
            require(agrees and found.symmetric, "its bias's scale is not the input's times the weight's")


def check_value(value: Value) -> None:
    """Check one tensor's type, and its storage if it is a constant."""
    subject, type, found = f"the tensor {quoted(value.name)}", value.type, value.quantization
    limits.RANK.check(type.rank, subject)
    if dims.is_static(type.shape):
        require(min(type.shape, default=0) >= 0, f"{subject} has a negative size")
        # An empty tensor's other sizes still make NumPy's strides.
        limits.TENSOR_BYTES.check(type.with_shape(tuple(size or 1 for size in type.shape)).nbytes, subject)
    if value.data is not None:
        require(dims.is_static(type.shape) and value.data.nbytes == type.nbytes, f"{subject} has data of another size")
    require(type.dtype is not DType.INT4 or (value.is_constant and found), f"{subject} is int4, but not a weight")
    if found is None:
        return
    require(found.dtype is type.dtype, f"{subject} is {type.dtype}, but is quantized to {found.dtype}")
    if found.axis is not None:
        require(0 <= found.axis < type.rank and found.block_size >= 0, f"{subject} is quantized along no axis of it")
        size = type.shape[found.axis]
        expected = (size,)
        if found.block_size:
            expected = (*type.shape[: found.axis], dims.ceil_div(size, found.block_size), *type.shape[found.axis + 1 :])  # type: ignore[assignment]
        require(found.scales.shape == expected, f"{subject} has scales of shape {found.scales.shape}, not {expected}")


def _check_unique(kind: str, names: Sequence[str]) -> None:
    seen: set[str] = set()
    for name in names:
        require(name not in seen, f"more than one {kind} is named {quoted(name)}")
        seen.add(name)


def _check_signature(entry: Entry, model: Model) -> None:
    sides = (
        ("input", entry.input_names, entry.reads, entry.graph.inputs),
        ("output", entry.output_names, entry.writes, entry.graph.outputs),
    )
    for kind, names, states, values in sides:
        _check_unique(kind, names)
        _check_unique("state", states)
        require(len(names) + len(states) == len(values), f"it names another number of {kind}s than its graph has")
        require(all(value.dtype is not DType.INT4 for value in values), f"an {kind} is int4")
        for name, value in zip(states, values[len(names) :], strict=True):
            require(name in model.states, f"the model has no state {quoted(name)}")
            expected = model.states[name].type
            require(value.type == expected, f"state {quoted(name)} is {expected}, but is used as {value.type}")


def _check_plan(plan: Plan, graph: Graph) -> None:
    order = [index for partition in plan.partitions for index in partition.nodes]
    require(len(plan.placements) == len(graph.nodes), "its plan has another number of nodes than its graph")
    require(sorted(order) == list(range(len(graph.nodes))), "its plan does not hold each node once")
    for partition in plan.partitions:
        delegates = {plan.placements[index].delegate for index in partition.nodes}
        require(delegates == {partition.delegate}, "its plan has a partition that is empty or of mixed delegates")
    made: set[Value] = set()
    for node in (graph.nodes[index] for index in order):
        ready = all(value in made or value not in graph.producers for value in node.inputs)
        require(ready, "its plan runs a node before that node's inputs are made")
        made.update(node.outputs)


def check_preprocessing(preprocessing: Preprocessing) -> None:
    mean, std = preprocessing.mean, preprocessing.std
    require(mean and np.isfinite(mean).all(), f"the mean is {mean}; give finite numbers, as in --mean 0.5,0.5,0.5")
    require(std and np.isfinite(std).all() and min(std) > 0, f"the std is {std}; give numbers above zero in --std")
    require(0 <= preprocessing.resize <= 1 << 14, f"cannot resize to {preprocessing.resize}; give 1 to 16384 pixels")
