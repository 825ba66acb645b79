"""Symbolic sizes as arithmetic on the shapes of the model's inputs. Each is an int64 vector of one element."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce

import numpy as np

from pocketgraph.converter.formats.onnx.writer.emitter import Document, Emitter, Tensor
from pocketgraph.schema import dims
from pocketgraph.schema.dims import Atom, Dim, Minimum, Quotient, Shape, Symbol
from pocketgraph.schema.errors import Error


def bind_symbols(document: Document, inputs: Iterable[tuple[Tensor, Shape]]) -> None:
    """Work out each symbol from an axis of an input, as `specialize.bind` does from real shapes."""
    w = _emitter(document)
    axes = [(x, axis, size) for x, shape in inputs for axis, size in enumerate(shape)]
    for x, axis, size in sorted(axes, key=lambda found: (len(dims.symbols([found[2]])), not dims.as_symbol(found[2]))):
        if len(unknown := dims.symbols([size]) - document.sizes.keys()) == 1:
            (free,) = unknown
            offset = dims.substitute(size, {free.name: 0})
            factor = dims.substitute(size, {free.name: 1}) - offset
            found = w("Shape", x, start=axis, end=axis + 1)
            found = found if offset == 0 else w("Sub", found, vector(w, [offset]))
            document.sizes[free] = found if factor in (0, 1) else w("Div", found, vector(w, [factor]))


def vector(w: Emitter, sizes: Sequence[Dim]) -> Tensor:
    if dims.is_static(sizes):
        return w.literal(np.array(sizes, np.int64))
    parts = [_size(_emitter(w.document), size) for size in sizes]
    return parts[0] if len(parts) == 1 else w("Concat", *parts, axis=0)


def scalar(w: Emitter, size: Dim) -> Tensor:
    return w.literal(np.array(size, np.int64)) if isinstance(size, int) else w("Squeeze", vector(w, [size]), [0])


def positions(w: Emitter, start: Dim, stop: Dim) -> Tensor:
    return w("Range", scalar(w, start), scalar(w, stop), 1)


def _emitter(document: Document) -> Emitter:
    return Emitter(document, "size", document.size_nodes)


def _size(w: Emitter, size: Dim) -> Tensor:
    if isinstance(size, int):
        return vector(w, [size])
    if size not in w.document.sizes:
        terms = []
        for monomial, coefficient in size.terms:
            factors = [_atom(w, atom) for atom in monomial]
            if coefficient != 1 or not factors:
                factors.append(_size(w, coefficient))
            terms.append(reduce(partial(w, "Mul"), factors))
        w.document.sizes[size] = reduce(partial(w, "Add"), terms)
    return w.document.sizes[size]


def _atom(w: Emitter, atom: Atom) -> Tensor:
    match atom:
        case Symbol():
            if atom not in w.document.sizes:
                raise Error(f"no one axis of an input gives the size {atom}; fix it with --input-shape")
            return w.document.sizes[atom]
        case Minimum(first, second):
            return w("Min", _size(w, first), _size(w, second))
        case Quotient(numerator, denominator):
            a, b = _size(w, numerator), _size(w, denominator)
            if not (dims.at_most(0, numerator) and dims.at_most(0, denominator)):
                a = w("Sub", a, w("Mod", a, b))  # `Div` rounds towards zero.
            return w("Div", a, b)
