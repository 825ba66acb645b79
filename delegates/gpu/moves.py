"""Ops that only move data. Their inputs are first stored as the output is, so the kernels see bytes of any type."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pocketgraph.delegates.gpu.arguments import Copy, collapsed, strides
from pocketgraph.delegates.gpu.lowering import UNCHECKED, DeviceTensor, Fault, KernelName, Lowering, scratch, table
from pocketgraph.delegates.gpu.pointwise import converted
from pocketgraph.schema import dims, ops
from pocketgraph.schema.errors import quoted
from pocketgraph.schema.graph import Node
from pocketgraph.schema.types import Array, DType, TensorType

_COPY, _GATHER = KernelName("copy", ("movement.cl",)), KernelName("gather", ("movement.cl",))
_WIDEST_UNIT = 16


def copy(
    lowering: Lowering,
    x: DeviceTensor,
    y: DeviceTensor,
    shape: Sequence[int],
    steps: Sequence[int],
    x_start: int = 0,
    y_start: int = 0,
) -> DeviceTensor:
    """Copies the view of `x` that has these strides to a box of `shape` in `y`."""
    width = x.type.dtype.bits // 8
    sizes, sources, targets = collapsed(shape, steps, strides(y.shape))
    if sources[0] == targets[0] == 1:  # Runs are contiguous, so wider units move them in fewer work items.
        run = math.gcd(_WIDEST_UNIT // width, sizes[0], x_start, y_start, *sources[1:], *targets[1:])
        width, sizes[0], x_start, y_start = width * run, sizes[0] // run, x_start // run, y_start // run
        sources[1:], targets[1:] = ([step // run for step in view[1:]] for view in (sources, targets))
    walk = Copy(math.prod(sizes), len(sizes), x_start, y_start, sizes, sources, targets)
    lowering.launch(_COPY, walk.items, x.memory, y.memory, walk, width)
    return y


def transposed(lowering: Lowering, x: DeviceTensor, permutation: Sequence[int]) -> DeviceTensor:
    shape, steps = tuple(x.shape[axis] for axis in permutation), [strides(x.shape)[axis] for axis in permutation]
    if steps == strides(shape):  # Only axes of size 1 move.
        return x.reshaped(shape)
    return copy(lowering, x, scratch(x.type.with_shape(shape)), shape, steps)


def broadcast_to(lowering: Lowering, x: DeviceTensor, shape: tuple[int, ...]) -> DeviceTensor:
    if math.prod(shape) == x.type.size:
        return x.reshaped(shape)
    return copy(lowering, x, scratch(x.type.with_shape(shape)), shape, strides(x.shape, shape))


def taken(
    lowering: Lowering, x: DeviceTensor, axis: int, indices: DeviceTensor | Array, fault: Fault = UNCHECKED
) -> DeviceTensor:
    """`numpy.take`. Indices that are given as an array are known to be in range."""
    if not isinstance(indices, DeviceTensor):
        if np.array_equal(indices, np.arange(x.shape[axis])):
            return x
        indices = DeviceTensor(table(indices, np.int32), TensorType(DType.INT32, indices.shape))
    y = scratch(x.type.with_shape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :]))
    inner_bytes = math.prod(x.shape[axis + 1 :]) * x.type.dtype.bits // 8
    width = math.gcd(inner_bytes, _WIDEST_UNIT)
    items, wide = y.type.nbytes // width, indices.type.dtype is DType.INT64
    sizes = x.shape[axis], indices.type.size, inner_bytes // width
    lowering.launch(_GATHER, items, x.memory, indices.memory, y.memory, items, *sizes, wide, width, fault)
    return y


def moved_input(lowering: Lowering, node: Node, index: int = 0) -> DeviceTensor:
    return converted(lowering, lowering.read(node.inputs[index]), node.output.type)


def reshape(lowering: Lowering, node: Node) -> None:
    lowering.tensors[node.output] = moved_input(lowering, node).reshaped(node.output.shape)


def reinterpret(lowering: Lowering, node: Node) -> None:
    lowering.tensors[node.output] = DeviceTensor(lowering.read(node.inputs[0]).memory, node.output.type)


def transpose(lowering: Lowering, node: Node[ops.Transpose]) -> None:
    lowering.tensors[node.output] = transposed(lowering, moved_input(lowering, node), node.op.permutation)


def broadcast(lowering: Lowering, node: Node) -> None:
    lowering.tensors[node.output] = broadcast_to(lowering, moved_input(lowering, node), node.output.type.static_shape)


def slice_(lowering: Lowering, node: Node[ops.Slice]) -> None:
    x, y = moved_input(lowering, node), lowering.write(node.output)
    ranges = zip(strides(x.shape), node.op.steps, y.shape, strict=True)
    steps = [stride * step * (size != 1) for stride, step, size in ranges]
    copy(lowering, x, y, y.shape, steps, x_start=_offset(x, dims.static(node.op.starts)))


def concat(lowering: Lowering, node: Node[ops.Concat]) -> None:
    y, start = lowering.write(node.output), 0
    for index in range(len(node.inputs)):
        x = moved_input(lowering, node, index)
        copy(lowering, x, y, x.shape, strides(x.shape), y_start=start * strides(y.shape)[node.op.axis])
        start += x.shape[node.op.axis]


def pad(lowering: Lowering, node: Node[ops.Pad]) -> None:
    x, type = moved_input(lowering, node), node.output.type
    before, after = dims.static(node.op.before), dims.static(node.op.after)
    if node.op.mode is ops.PadMode.CONSTANT:
        value = np.asarray(node.op.value) if type.quantization is None else type.quantization.quantize(node.op.value)
        filler, y = DeviceTensor(table(value, type.dtype.numpy.type), type.with_shape(())), lowering.write(node.output)
        copy(lowering, filler, y, y.shape, [0] * type.rank)
        copy(lowering, x, y, x.shape, strides(x.shape), y_start=_offset(y, before))
        return
    for axis, size in enumerate(x.shape):
        along = ops.Pad((before[axis],), (after[axis],), node.op.mode)
        x = taken(lowering, x, axis, along.compute(np.arange(size)))
    lowering.tensors[node.output] = x


def gather(lowering: Lowering, node: Node[ops.Gather]) -> None:
    """It converts only the rows that it takes, as an embedding table is large."""
    x, indices = map(lowering.read, node.inputs)
    problem = f"an index is out of range for an axis of {x.shape[node.op.axis]}"
    fault = Fault(f"{node}: {problem}; check the tensor {quoted(node.inputs[1].name)}")
    lowering.tensors[node.output] = converted(
        lowering, taken(lowering, x, node.op.axis, indices, fault), node.output.type
    )


def gather_nd(lowering: Lowering, node: Node[ops.GatherNd]) -> None:
    x, rows = lowering.read(node.inputs[0]), _gathered_rows(node)
    width = node.output.type.size // rows.size
    picked = taken(lowering, x.reshaped((x.type.size // width, width)), 0, rows.ravel()).reshaped(node.output.shape)
    lowering.tensors[node.output] = converted(lowering, picked, node.output.type)


def _gathered_rows(node: Node[ops.GatherNd]) -> Array:
    """What a gather_nd with constant indices takes, as positions among its leading axes."""
    x, indices = node.inputs
    leading = x.type.static_shape[: node.op.batch_axes + indices.type.static_shape[-1]]
    return np.asarray(node.op.compute(np.arange(math.prod(leading)).reshape(leading), indices.elements))


def _offset(x: DeviceTensor, position: Sequence[int]) -> int:
    return sum(stride * index for stride, index in zip(strides(x.shape), position, strict=True))
