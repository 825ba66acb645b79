"""`softmax(scale * q @ k.T + mask) @ v` becomes `attention`.

The scale may lie on the scores, the query or the key. Nothing else may read the scores, and all tensors must be float.
One result changes: a query whose keys are all at -inf gives zeros, where the softmax gave NaN.
"""

from pocketgraph.converter.passes.axes import with_rank
from pocketgraph.converter.passes.chains import reshape
from pocketgraph.converter.passes.matching import is_float, moved_by, only_moves, operand_orders, producer, scalar_of
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.dims import Shape
from pocketgraph.schema.graph import Graph, Node, Value, has_op
from pocketgraph.schema.ops.base import same_shape


def fuse_attention(graph: Graph) -> Graph:
    return rewrite(graph, _fuse)


def _fuse(b: Rewriter, candidate: Node) -> Value | None:
    node = _as_matmul(candidate)
    if node is None or not is_float(node.output, *node.inputs):
        return None
    weights = _private(b, _without_nan_guard(b, _regrouped(b, node.inputs[0])), uses=3)
    if weights is None or weights.op != ops.Softmax(weights.output.type.rank - 1):
        return None
    if weights.output is _regrouped(b, node.inputs[0]) and b.uses(weights.output) > 1:
        return None
    shape, last = weights.output.shape, _private(b, _regrouped(b, weights.inputs[0]))
    if last is None or len(shape) not in (3, 4) or (last.op == ops.ADD and last.output.shape != shape):
        return None
    # The mask may have a symbol of its own for the keys. The values must still have as many as the scores.
    planes = shape[-2:], (shape[-2], node.inputs[1].shape[-1 if node.op.transpose_b else -2])
    for scores, mask in operand_orders(last) if last.op == ops.ADD else [(last.output, None)]:
        scale, unscaled = _unscaled(b, _regrouped(b, scores))
        product = _as_matmul(_private(b, _regrouped(b, unscaled)))
        scored = with_rank(scores.shape, len(shape))  # Adding the mask may be what brings back a batch of one.
        if product is not None and scored[-2:] in planes and same_shape(scored, shape):
            inputs = _operands(b, product, node, shape)
            if inputs is not None and (mask is None or (scored[:-1] == shape[:-1] and is_float(mask))):
                factor, *tensors = inputs
                mixed = b(ops.Attention(scale * factor), *tensors, *([mask] if mask else []))
                return reshape(b, mixed, node.output.shape)
    return None


def _as_matmul(node: Node | None) -> Node[ops.Matmul] | None:
    """With a single head, LiteRT's converter writes a product as a linear layer whose weight is computed."""
    if node is not None and node.op == ops.Linear() and len(node.inputs) == 2:
        x, weight = node.inputs
        if x.type.rank >= 2 and not weight.is_constant:
            return Node(ops.Matmul(transpose_b=True), node.inputs, node.outputs, node.name)
    return node if has_op(node, ops.Matmul) else None


def _operands(b: Rewriter, product: Node, mix: Node, scores: Shape) -> tuple[float, Value, Value, Value] | None:
    """The scale that lay on query and key, then query, key and value as (batch, heads, positions, features)."""
    batch = (1, *scores[:-2])[-2:]
    for node in product, mix:
        leading = {with_rank(value.shape, node.output.type.rank)[:-2] for value in node.inputs}
        if len(leading) > 1 or dims.product(leading.pop()) != dims.product(batch) or not is_float(*node.inputs):
            return None
    (query_scale, query), (key_scale, key) = (_unscaled_operand(b, value) for value in product.inputs)

    def heads(x: Value, swap: bool) -> Value:
        x = reshape(b, x, (*batch, *x.shape[-2:]))
        return b(ops.Transpose((0, 1, 3, 2)), x) if swap else x

    key, value = heads(key, product.op == ops.Matmul()), heads(mix.inputs[1], mix.op != ops.Matmul())
    return query_scale * key_scale, heads(query, False), key, value


def _private(b: Rewriter, value: Value, uses: int = 1) -> Node | None:
    """The node that makes `value`, if that is float and read no more often than the pattern reads it."""
    return b.producers.get(value) if b.uses(value) <= uses and is_float(value) else None


def _regrouped(b: Rewriter, value: Value) -> Value:
    """`value` before reshapes that only merge or split its batch axes."""
    while (found := moved_by(b, value, ops.Reshape)) and found[1].shape[-2:] == value.shape[-2:] and b.uses(value) == 1:
        value = found[1]
    return value


def _unscaled(b: Rewriter, value: Value) -> tuple[float, Value]:
    node = _private(b, value)
    if node is not None and node.op in (ops.MUL, ops.DIV):
        for x, other in operand_orders(node):
            if x.type == value.type and (number := scalar_of(other)):
                return number if node.op == ops.MUL else 1 / number, x
    return 1.0, value


def _unscaled_operand(b: Rewriter, value: Value) -> tuple[float, Value]:
    """As `_unscaled`, where the heads may have been split or transposed since the scaling."""
    source, moves = value, []
    while (node := _private(b, source)) and isinstance(node.op, ops.Reshape | ops.Transpose) and only_moves(node):
        source = node.inputs[0]
        moves.append(node)
    scale, x = _unscaled(b, source)
    if x is source:
        return 1.0, value
    for move in reversed(moves):
        with b.named(move.name):
            x = b(move.op, x)
    return scale, x


def _without_nan_guard(b: Rewriter, value: Value) -> Value:
    """`p` in `where(p != p, 0, p)`, which is how exporters keep PyTorch's zeros for a query that sees no key."""
    if (found := producer(b, value, ops.Where)) and b.uses(value) == 1:
        condition, zero, p = found[1]
        test = producer(b, condition, ops.Compare)
        if test == (ops.Compare(ops.CompareKind.NOT_EQUAL), (p, p)) and scalar_of(zero) == 0:
            return p
    return value
