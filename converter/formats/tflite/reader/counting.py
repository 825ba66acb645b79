"""Ops whose sizes depend on data, and random ops."""

from __future__ import annotations

from pocketgraph.converter.formats.tflite.reader import tensors
from pocketgraph.converter.formats.tflite.reader.call import Call, converts
from pocketgraph.schema import ops, selection
from pocketgraph.schema.graph import Value


@converts("WHERE")
def where(call: Call) -> Value:
    return selection.non_zero(call.scope, call.operand(0))


@converts("UNIQUE")
def unique(call: Call) -> list[Value]:
    found = selection.unique(call.scope, call.operand(0, 1), 0, order="occur")
    return [found.values, call.cast(found.inverse, tensors.dtype_of(call.output(1)))]


@converts("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def random(call: Call) -> Value:
    """Its own seeds name a sequence of TensorFlow's generator, and are passed over."""
    return call.draw("uniform" if call.operator.code == "RANDOM_UNIFORM" else "normal", call.sizes(0))


@converts("MULTINOMIAL")
def multinomial(call: Call) -> Value:
    classes = selection.sampled_classes(call, call(ops.Softmax(1), call.operand(0, 2)), call.sizes(1, 1)[0])
    return call.cast(classes, tensors.dtype_of(call.output()))
