"""Sequences and optionals, as exporters write Python's lists and None. They leave no trace in the graph."""

from __future__ import annotations

import numpy as np

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.converters.movement import concat, cut
from pocketgraph.converter.formats.onnx.reader.table import Datum, Items, Table
from pocketgraph.schema import limits
from pocketgraph.schema.builder import axis_of
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Value

table = Table()


def _position(b: OnnxBuilder, position: Value, length: int, last: int) -> int:
    (index,) = b.ints(position, "position")
    require(-length <= index <= last, f"position {index} is not in a sequence of {length}")
    return index + length if index < 0 else index


@table("SequenceEmpty")
def empty(b: OnnxBuilder, *, dtype: int = 1) -> Items:
    return Items(())


@table("SequenceConstruct")
def construct(b: OnnxBuilder, *values: Value) -> Items:
    return Items(values)


@table("SequenceLength")
def length(b: OnnxBuilder, items: Items) -> Value:
    return b.constant(np.int64(len(items.values)))


@table("SequenceAt")
def at(b: OnnxBuilder, items: Items, position: Value) -> Value:
    return items.values[_position(b, position, len(items.values), len(items.values) - 1)]


@table("SequenceInsert")
def insert(b: OnnxBuilder, items: Items, x: Value, position: Value | None = None) -> Items:
    count = len(items.values)
    index = count if position is None else _position(b, position, count, count)
    return Items((*items.values[:index], x, *items.values[index:]))


@table("SequenceErase")
def erase(b: OnnxBuilder, items: Items, position: Value | None = None) -> Items:
    index = _position(b, position or b.constant(np.int64(-1)), len(items.values), len(items.values) - 1)
    return Items(items.values[:index] + items.values[index + 1 :])


@table("SplitToSequence")
def split(b: OnnxBuilder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Items:
    axis = axis_of(axis, x.type.rank)
    if split is not None and split.shape:
        return Items(tuple(cut(b, x, axis, b.sizes_in(split, "split"))))
    size, (part,) = int(x.shape[axis]), b.ints(split, "split") if split else (1,)
    require(part > 0, "its parts must have a positive size")
    limits.NODES.check(size // part, "the sequence")
    if split is None and not keepdims:
        return Items(tuple(b.pick(x, axis, i) for i in range(size)))
    return Items(tuple(b.slice(x, axis, start, min(part, size - start)) for start in range(0, size, part)))


@table("ConcatFromSequence")
def join(b: OnnxBuilder, items: Items, *, axis: int, new_axis: int = 0) -> Value:
    require(items.values, "its sequence is empty")
    parts = [b.unsqueeze(x, axis_of(axis, x.type.rank + 1)) if new_axis else x for x in items.values]
    return concat(b, *parts, axis=axis)


@table("Optional", "OptionalGetElement")
def present(b: OnnxBuilder, x: Datum) -> Datum:
    return x


@table("OptionalHasElement")
def has_element(b: OnnxBuilder, x: Datum | None = None) -> Value:
    return b.constant(x is not None)
