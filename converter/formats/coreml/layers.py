"""Matrix products, normalization, recurrent layers and spectra. Attention and RMS norm are written as their parts."""

import math

import numpy as np

from pocketgraph.converter.formats.coreml.elementwise import clamped
from pocketgraph.converter.formats.coreml.emitter import Emitter, writes
from pocketgraph.converter.formats.coreml.mil import FIX_SIZES, Inexpressible, Var, plain
from pocketgraph.schema import dims, ops
from pocketgraph.schema.graph import Value

_LINEAR_AXES = 3
"""The most of the input of Core ML's `linear`."""


@writes(ops.Linear)
def _linear(w: Emitter, op: ops.Linear, x: Value, weight: Value, *bias: Value) -> Var:
    shape = (*x.shape[:-1], weight.shape[0])
    if op.clamp != ops.UNBOUNDED:
        return clamped(w, w(ops.Linear(), x, weight, *bias), op.clamp)
    if not all(value.is_constant for value in (weight, *bias)):
        rows = x if x.type.rank > 1 else w.reshape(x, (1, *x.shape))
        product = w.reshape(w(ops.Matmul(transpose_b=True), rows, weight), shape)
        return w(ops.ADD, product, *bias) if bias else product
    if x.type.rank > _LINEAR_AXES:
        return w.reshape(w(op, w.reshape(x, (dims.product(x.shape[:-1]), x.shape[-1])), weight, *bias), shape)
    return w.mb.linear(x=w.var(x), weight=w.var(weight), bias=plain(bias[0]) if bias else None)


@writes(ops.Matmul)
def _matmul(w: Emitter, op: ops.Matmul, a: Value, b: Value) -> Var:
    return w.mb.matmul(x=w.var(a), y=w.var(b), transpose_y=op.transpose_b)


@writes(ops.LayerNorm)
def _layer_norm(w: Emitter, op: ops.LayerNorm, x: Value, weight: Value, bias: Value) -> Var:
    if weight.is_constant and bias.is_constant:
        return w.mb.layer_norm(x=w.var(x), axes=[-1], gamma=plain(weight), beta=plain(bias), epsilon=op.epsilon)
    standardized = w.hold(w.mb.layer_norm(x=w.var(x), axes=[-1], epsilon=op.epsilon), x.type.real)
    return w(ops.ADD, w(ops.MUL, standardized, weight), bias)


@writes(ops.Lstm)
def _lstm(w: Emitter, op: ops.Lstm, x: Value, hidden: Value, cell: Value, *parameters: Value) -> tuple[Var, ...]:
    if not all(value.is_constant for value in parameters):
        return _unrolled(w, op, x, hidden, cell, *parameters)
    # Core ML's gates are input, forget, output, cell.
    weight_ih, weight_hh, bias = (
        np.concatenate([np.split(plain(value), 4)[gate] for gate in (0, 1, 3, 2)]) for value in parameters
    )
    sequence, *last = w.mb.lstm(
        x=w.var(x, (1, 0, 2)),
        initial_h=w.var(hidden),
        initial_c=w.var(cell),
        weight_ih=weight_ih,
        weight_hh=weight_hh,
        bias=bias,
        direction="reverse" if op.reverse else "forward",
        output_sequence=True,
        clip=float(op.cell_clip) if math.isfinite(op.cell_clip) else None,
    )
    return w.hold(sequence, x.type.real.with_shape((*x.shape[:2], hidden.shape[1])), (1, 0, 2)), *last


@writes(ops.Gru)
def _unrolled(w: Emitter, op: ops.Lstm | ops.Gru, x: Value, *others: Value) -> tuple[Value, ...]:
    if not isinstance(x.shape[1], int):
        raise Inexpressible(f"over a free length{FIX_SIZES}")
    return op.decompose(w, x, *others)


@writes(ops.Rfft)
def _rfft(w: Emitter, op: ops.Rfft, x: Value) -> Value:
    """The transform is linear, so its matrix is the transform of an identity."""
    if not isinstance(length := x.shape[-1], int):
        raise Inexpressible(f"of a free length{FIX_SIZES}")
    matrix = op.compute(np.eye(length)).reshape(length, -1).T.astype(x.type.real.dtype.numpy)
    return w.reshape(w(ops.Linear(), x, w.constant(matrix)), op.infer(x.type.real).shape)
