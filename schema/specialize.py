"""From symbolic sizes to integers: the one step after which delegates see no symbol."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Expr, Shape, Symbol
from pocketgraph.schema.errors import Error, quoted
from pocketgraph.schema.evaluate import folded, trace
from pocketgraph.schema.graph import Graph, Node, Value, has_op
from pocketgraph.schema.ops.base import same_shape
from pocketgraph.schema.types import Array, Rounding

_USUAL_COUNT, _MOST_NAMED = 128, 8
_FOLD_BYTES = 1 << 20
"""A larger result is cheaper to compute on each run than to keep for each size."""


def free_sizes(values: Iterable[Value]) -> list[Symbol]:
    """The symbols in the shapes of `values`, by name."""
    return sorted(dims.symbols(size for value in values for size in value.shape), key=str)


def with_counts(graph: Graph, sizes: Mapping[str, int]) -> dict[str, int]:
    """The inputs' sizes, and for each size that depends on data a guess within its bound, to estimate work by."""
    found = dict(sizes)
    for symbol, node in graph.binders.items():
        if has_op(maker := graph.producers.get(node.inputs[0]), ops.Size):
            found[symbol.name] = int(dims.substitute(maker.op.size, found))
        elif isinstance(node.op, ops.BindSize):
            found[symbol.name] = min(int(dims.substitute(node.op.most, found)), symbol.high, _USUAL_COUNT)
    return found


def bind(inputs: Mapping[str, Value], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The size of each symbol, given the shapes of real inputs. `Error` if the model does not take those."""
    sizes: dict[str, int] = {}
    pairs = [
        (name, declared, size)
        for (name, value), shape in zip(inputs.items(), shapes, strict=True)
        if len(shape) == len(value.shape)
        for declared, size in zip(value.shape, shape, strict=True)
    ]
    for name, declared, size in sorted(pairs, key=lambda pair: len(dims.symbols([pair[1]]))):
        rest = dims.substitute(declared, sizes)
        if isinstance(rest, Expr) and len(unknown := dims.symbols([rest])) == 1:
            (free,) = unknown
            offset = int(dims.substitute(rest, {free.name: 0}))
            sizes[free.name] = (size - offset) // (int(dims.substitute(rest, {free.name: 1})) - offset or 1)
            if not free.low <= sizes[free.name] <= free.high:
                raise Error(
                    f"input {quoted(name)} has {free} = {sizes[free.name]}, but the model takes {free.low} to "
                    f"{free.high}; convert it with other bounds in --input-shape"
                )
    for (name, value), shape in zip(inputs.items(), shapes, strict=True):
        if tuple(dims.substitute(size, sizes) for size in value.shape) != shape:
            raise Error(_mismatch(name, value, shape, sizes))
    return sizes


def _mismatch(name: str, value: Value, shape: tuple[int, ...], sizes: Mapping[str, int]) -> str:
    def fits(candidate: Sequence[int]) -> bool:
        return same_shape(tuple(candidate), value.shape)

    message = f"input {quoted(name)} has shape {shape}, but the model takes {value.shape}"
    if fits(shape):
        return message + " with " + ", ".join(f"{s} = {sizes[s.name]}" for s in free_sizes([value]) if s.name in sizes)
    if len(shape) == 4 and fits([shape[i] for i in (0, 3, 1, 2)]):
        return f"{message}; transpose it. --channels-last changes what a model takes, but not its calibration arrays"
    if len(shape) == 4 and fits([shape[i] for i in (0, 2, 3, 1)]):
        return f"{message}; transpose it to channels last"
    if fits((1, *shape)):
        return f"{message}; add the batch axis"
    return f"{message}; change the input, or convert with another --input-shape"


def specialize(graph: Graph, sizes: Mapping[str, Dim]) -> Graph:
    """`graph` with the named symbols replaced and every shape inferred again, node for node.

    A shape rule lets through what it cannot decide for symbols, so this is where such a mismatch is caught.
    Constants keep their identity, so that a delegate can keep what it has made of them.
    """
    if not sizes:
        return graph
    new = {v: Value(v.name, v.type.with_shape(tuple(dims.substitute(s, sizes) for s in v.shape))) for v in graph.inputs}
    nodes = []
    known: dict[Hashable, list[Shape]] = {}  # A repeated layer is inferred once.
    for node in graph.nodes:
        op, inputs = node.op.substituted(sizes), tuple([new.get(value, value) for value in node.inputs])
        try:
            if node.op.sizes:
                _check_declared(node, inputs, sizes)
            if op.subgraphs:
                op = op.map_subgraphs(lambda subgraph: specialize(subgraph, sizes))
            key = op, *[(value.type.dtype, value.type.shape) for value in inputs]
            if (shapes := known.get(key)) is None:
                types = op.output_types([v.type for v in inputs], [v.quantization for v in node.outputs])
                shapes = known[key] = [type.shape for type in types]
        except Error as error:
            given = ", ".join([f"{name} = {size}" for name, size in sizes.items()][:_MOST_NAMED])
            way_out = "" if ";" in str(error) else "; use sizes that the model takes, or convert with --input-shape"
            raise Error(f"{node}, with {given}: {error}{way_out}") from None
        outputs = tuple(Value(v.name, v.type.with_shape(shape)) for v, shape in zip(node.outputs, shapes, strict=True))
        new.update(zip(node.outputs, outputs, strict=True))
        nodes.append(Node(op, inputs, outputs, node.name))
    return Graph(tuple(new[v] for v in graph.inputs), tuple(nodes), tuple(new.get(v, v) for v in graph.outputs))


def _check_declared(node: Node, inputs: Sequence[Value], sizes: Mapping[str, Dim]) -> None:
    """An op's sizes were worked out from its inputs' declared shapes.

    Older files declare the broadcast of two free sizes to be the first, which is wrong when that is 1.
    """
    for declared, actual in zip(node.inputs, inputs, strict=True):
        for size, found in zip(declared.shape, actual.shape, strict=True):
            differs = not dims.may_equal(dims.substitute(size, sizes), found)
            if differs and dims.symbols([size]) & dims.symbols(node.op.sizes):
                raise Error(f"it was made for an axis of {size}, but that axis is {found}; convert the model again")


def example_sizes(graph: Graph) -> dict[str, int]:
    """Sizes that the graph accepts, for when none are given: a batch of one, and ordinary images and sequences.

    A size that depends on data is as large as a sequence, or as it can be if that is less.
    """
    batches = dims.symbols(value.shape[0] for value in graph.inputs if len(value.shape) > 1)
    images = dims.symbols(size for value in graph.inputs if len(value.shape) == 4 for size in value.shape)
    failures = []
    for guess in None, 256, 512, 64, 16, 1:
        wanted = {s: 1 if s in batches else guess or (224 if s in images else 128) for s in free_sizes(graph.inputs)}
        sizes = {s.name: min(max(size, s.low), s.high) for s, size in wanted.items()}
        try:
            return _completed(graph, sizes)
        except Error as error:
            failures.append(error)
    raise Error(f"no usual size suits the model ({failures[0]}); give one with --input-shape")


def _completed(graph: Graph, sizes: Mapping[str, int]) -> dict[str, int]:
    """With counts that the graph accepts. Where guesses do not fit together, those of a run on ones do."""
    try:
        specialize(graph, guessed := with_counts(graph, sizes))
    except Error:
        if not graph.binders:
            raise
        graph = specialize(graph, sizes)
        ones = [np.ones(value.type.static_shape, value.dtype.numpy) for value in graph.inputs]
        return {**sizes, **counts_of(graph, ones)}
    return guessed


def counts_of(graph: Graph, inputs: Sequence[Array], rounding: Rounding = Rounding.FLOAT32) -> dict[str, int]:
    """The sizes that depend on data, as the reference finds them for these inputs."""
    steps = trace(graph, inputs, rounding) if graph.binders else ()
    return {node.op.binds.name: int(operands[0]) for node, operands, _ in steps if node.op.binds}


def fold_sizes(graph: Graph, rounding: Rounding = Rounding.FLOAT32) -> Graph:
    """A specialized graph with what depends on sizes alone, such as positions and causal masks, made constant."""
    known: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        if any(value in known for value in node.inputs):
            node = Node(node.op, tuple([known.get(value, value) for value in node.inputs]), node.outputs, node.name)
        is_known = all(value.is_constant for value in node.inputs) and not node.op.subgraphs and node.op.folds
        if is_known and all(value.type.nbytes <= _FOLD_BYTES for value in node.outputs):
            known.update(zip(node.outputs, folded(node, rounding), strict=True))
        else:
            nodes.append(node)
    return Graph(graph.inputs, tuple(nodes), tuple(known.get(value, value) for value in graph.outputs))
