"""Reductions, softmax and normalization."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pocketgraph.delegates.cpu.abi import PG, TYPES
from pocketgraph.delegates.cpu.epilogues import steps_range
from pocketgraph.delegates.cpu.lowering import Field, Lowering, constant, shape_of, single
from pocketgraph.delegates.cpu.schedule import divide_up
from pocketgraph.delegates.cpu.tensors import Tensor, with_last
from pocketgraph.schema import integer, ops
from pocketgraph.schema.graph import Node
from pocketgraph.schema.types import DType

_OPS = {
    "sum": PG.ADD,
    "mean": PG.ADD,
    "prod": PG.MUL,
    "max": PG.MAXIMUM,
    "min": PG.MINIMUM,
    "argmax": PG.ARGMAX,
    "argmin": PG.ARGMIN,
}


def _is_integer_node(node: Node) -> bool:
    return integer.all_activations(node) and node.op.name in ("sum", "mean", "softmax")


def decline(node: Node) -> str | None:
    if not _is_integer_node(node):
        return None
    if DType.UINT8 in (node.inputs[0].dtype, node.output.dtype):
        return "its integers are unsigned"
    fits = node.inputs[0].type.size // node.output.type.size << node.inputs[0].dtype.bits < 2**31
    return None if fits else "its sums may not fit in 32 bits"


def gathered_axes(b: Lowering, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, int, int, int]:
    """The tensor as dense [outer][length][inner], with the given axes in the middle."""
    reduced = sorted(axis for axis in axes if x.shape[axis] > 1)
    last = reduced[-1] if reduced else len(x.shape) - 1
    before, after = [axis for axis in range(last + 1) if axis not in reduced], range(last + 1, len(x.shape))
    outer, length, inner = (math.prod(x.shape[axis] for axis in part) for part in (before, reduced, after))
    return b.dense(x.transposed([*before, *reduced, *after])), outer, length, inner


def reduce(b: Lowering, node: Node) -> None:
    op, source, whole = node.op, node.inputs[0], _is_integer_node(node)
    assert isinstance(op, ops.Reduce | ops.ArgReduce)
    axes = op.axes if isinstance(op, ops.Reduce) else (op.axis,)
    x, outer, length, inner = gathered_axes(b, b.stored(source) if whole else b.real(source), axes)
    out = Tensor.new(node.output.dtype if whole else node.output.type.real.dtype, shape_of(node.output))
    count, units = length if op.name == "mean" else 1, outer * divide_up(inner, b.target.kernels.lanes)
    fields: dict[str, Field] = {"scale": count}
    if whole:
        kernel, scale = "reduce_quantized", float(integer.average_multipliers(node, count))
        fields = {"scale": scale, "in_zero_point": integer.quantization(source).zero_point, **steps_range(node.output)}
    elif out.dtype is DType.FLOAT32:
        kernel = "reduce_float"
    else:
        kernel, units = "reduce_scalar", out.size
    b.call(
        kernel,
        [out, x],
        units * length,
        outer=outer,
        length=length,
        inner=inner,
        share=b.share(units, length),
        op=_OPS[op.name],
        type=TYPES[x.dtype],
        out_type=TYPES[out.dtype],
        **fields,
    )
    (b.define if whole else b.define_real)(node.output, out)


def cumsum(b: Lowering, node: Node) -> None:
    assert isinstance(node.op, ops.Cumsum)
    x, axis = b.dense(b.real(node.inputs[0])), node.op.axis
    out, outer, inner = Tensor.new(x.dtype, x.shape), math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    b.call(
        "cumsum", [out, x], x.size * 4, outer=outer, length=x.shape[axis], inner=inner,
        share=b.share(outer, x.size // outer * 4), type=TYPES[x.dtype], out_type=TYPES[x.dtype],
    )  # fmt: skip
    b.define_real(node.output, out)


def on_rows(
    b: Lowering, kernel: str, x: Tensor, dtype: DType, others: Sequence[Tensor], cycles: float, **fields: Field
) -> Tensor:
    x, length = b.dense(x), x.shape[-1]
    out, rows = Tensor.new(dtype, x.shape), x.size // length
    reusable = b.reusable(out, [x]) if all(other.buffer is not x.buffer for other in others) else ()
    share = b.share(rows, length * cycles)
    b.call(kernel, [out, x, *others], x.size * cycles, reusable, rows=rows, length=length, share=share, **fields)
    return out


def softmax(b: Lowering, node: Node) -> None:
    op, source = node.op, node.inputs[0]
    assert isinstance(op, ops.Softmax | ops.LogSoftmax)
    order = with_last(op.axis, source.type.rank)
    if not _is_integer_node(node):
        x = b.real(source).transposed(order)
        out = on_rows(b, "softmax_float", x, x.dtype, [], 1, logarithm=isinstance(op, ops.LogSoftmax))
        return b.define_real(node.output, out.transposed(order))
    (powers, unit), dtype = integer.softmax_table(node), node.output.dtype
    out = on_rows(
        b,
        "softmax_quantized",
        b.stored(source).transposed(order),
        dtype,
        [constant(powers)],
        8,
        type=TYPES[source.dtype],
        out_type=TYPES[dtype],
        unit=((unit + 2**31) % 2**32 - 2**31, unit >> 32),
        low=dtype.range[0],
        high=dtype.range[1],
        zero_point=integer.quantization(node.output).zero_point,
    )
    b.define(node.output, out.transposed(order))


def normalize(b: Lowering, node: Node) -> None:
    assert isinstance(node.op, ops.LayerNorm | ops.RmsNorm)
    x, *parameters = (b.dense(b.real(value)) for value in node.inputs)
    centre = isinstance(node.op, ops.LayerNorm)
    b.define_real(
        node.output,
        on_rows(b, "normalize", x, x.dtype, parameters, 0.5, centre=centre, epsilon=single(node.op.epsilon)),
    )
