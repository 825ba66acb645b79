"""Symbolic sizes as arithmetic on the shapes of the model's inputs. Each is an int64 vector of one element."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from pocketgraph.converter.formats.onnx.writer.emitter import Document, Emitter, TensorRef
from pocketgraph.converter.formats.size_writer import SizeWriter
from pocketgraph.schema import dims
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.ops import BinaryKind

_OPS = {BinaryKind.ADD: "Add", BinaryKind.SUB: "Sub", BinaryKind.MUL: "Mul", BinaryKind.MINIMUM: "Min"}


def size_writer(document: Document, inputs: Iterable[tuple[TensorRef, Shape]]) -> SizeWriter[TensorRef]:
    w = Emitter(document, "size", document.size_nodes)

    def combine(kind: BinaryKind, a: TensorRef, b: TensorRef) -> TensorRef:
        if kind in _OPS:
            return w(_OPS[kind], a, b)
        # `Div` rounds towards zero, and ONNX Runtime's optimizer turns `1 / b * c` into `c / b`, in integers too.
        if kind is BinaryKind.FLOOR_DIV or a == vector(w, [1]):
            a = w("Sub", a, w("Mod", a, b))
        return w("Div", a, b)

    return SizeWriter(inputs, lambda n: vector(w, [n]), lambda x, i: w("Shape", x, start=i, end=i + 1), combine)


def vector(w: Emitter, sizes: Sequence[Dim]) -> TensorRef:
    if dims.is_static(sizes):
        return w.literal(np.array(sizes, np.int64))
    parts = [w.document.sizes(size) for size in sizes]
    return parts[0] if len(parts) == 1 else w("Concat", *parts, axis=0)


def scalar(w: Emitter, size: Dim) -> TensorRef:
    return w.literal(np.array(size, np.int64)) if isinstance(size, int) else w("Squeeze", vector(w, [size]), [0])


def positions(w: Emitter, start: Dim, stop: Dim) -> TensorRef:
    return w("Range", scalar(w, start), scalar(w, stop), 1)
