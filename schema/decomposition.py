"""An op becomes the simpler ops that it is defined by, for a delegate or a writer that lacks it.

The parts keep the layer's name, and compute in float: quantized tensors are dequantized before them and quantized
after them. A float16 or quantized weight stays as it is stored.
"""

from collections.abc import Callable, Container, Iterable

from pocketgraph.schema import fixed_point, integer, ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.errors import Error, located
from pocketgraph.schema.folding import Folding, FoldingBuilder
from pocketgraph.schema.graph import Graph, Node, Value

_FOLD_GROWTH = 1 << 18
"""In bytes. A larger causal mask is computed, and not stored."""


def take_apart(b: FoldingBuilder, node: Node) -> tuple[Value, ...] | None:
    """Give `b` the parts of `node`, and return the values that stand for its outputs. None if it has no parts.

    A writer calls this from `append` for an op that it lacks, and is so offered each part in its turn.
    """
    if type(node.op).decompose is ops.Op.decompose:
        return None
    with b.named(node.name):
        result = node.op.decompose(b, *(value if value.is_constant else b.widened(value) for value in node.inputs))
        if result is None:
            return None
        pairs = zip(node.outputs, result if isinstance(result, tuple) else (result,), strict=True)
        return tuple(
            new if new.type == old.type else b.quantized(b.widened(new), old.quantization) for old, new in pairs
        )


def parts(node: Node, keep: Callable[[Node], bool] = lambda _: True) -> Graph | None:
    """The node as a graph of its inputs that are not constants. Parts that `keep` refuses are taken apart in turn."""
    b = FoldingBuilder(Folding(growth=_FOLD_GROWTH))
    inputs = tuple(v if v.is_constant else b.input(v.name, v.shape, v.dtype, v.quantization) for v in node.inputs)
    with located(str(node)):
        outputs = take_apart(b, Node(node.op, inputs, node.outputs, node.name))
    return None if outputs is None else decompose(b.graph(*outputs).pruned(), keep)


def decompose(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    """Take apart each node that `keep` refuses, and its parts in turn, in subgraphs too. One without parts stays."""

    def expand(b: Rewriter, node: Node) -> tuple[Value, ...] | None:
        if type(node.op).decompose is ops.Op.decompose or keep(node) or (found := parts(node, keep)) is None:
            return None
        return b.inline(found, [value for value in node.inputs if not value.is_constant])

    return graph.transformed(lambda graph: rewrite(graph, expand))


def runnable_parts(node: Node, keep: Callable[[Node], bool]) -> Graph | None:
    """The parts through which a delegate can run a node that it lacks: all are ones that `keep` takes.

    None too where the reference's integer arithmetic rules, as a delegate must give those bits, and parts would not.
    """
    kind = type(node.op)
    has_kernel = kind in integer.KERNELS or kind in fixed_point.KERNELS or kind is ops.Unary
    if integer.is_integer_norm(node) or (has_kernel and integer.all_activations(node)):
        return None
    try:
        found = parts(node, keep)
    except Error:
        return None
    return found if found is not None and all(map(keep, found.nodes)) else None


def written_ops(writers: Container[type[ops.Op]]) -> frozenset[str]:
    """For the table of ops by format: the names of those with a writer, and of those that have parts."""
    written = (op for op in ops.OPS.values() if op in writers or op.decompose is not ops.Op.decompose)
    return frozenset(name for op in written for name in op.names())


def with_compounds(names: Iterable[str]) -> frozenset[str]:
    """For the table of ops by backend: the names that a backend has rules for, and those of every `Compound`."""
    return frozenset(names).union(*(op.names() for op in ops.OPS.values() if issubclass(op, ops.Compound)))
