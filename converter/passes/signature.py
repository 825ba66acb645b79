"""Image inputs of shape (batch, channels, height, width) become (batch, height, width, channels).

Which inputs those are follows from the graph, never from sizes. One that reaches a spatial op without a transpose is
channels-last already, and stays; every other input of four axes changes. Outputs keep the source's layout.
"""

from dataclasses import replace

from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.model import Entry, Layout, Model


def with_channels_last(model: Model) -> Model:
    images = [value for entry in model.entries for value in entry.inputs.values() if value.type.rank == 4]
    require(images, "--channels-last needs an input of four axes, and the model has none; leave the flag out")
    preprocessing = model.preprocessing and replace(model.preprocessing, layout=Layout.NHWC)
    return replace(model, entries=tuple(map(_converted, model.entries)), preprocessing=preprocessing)


def channels_first_inputs(entry: Entry) -> frozenset[str]:
    """The inputs that `channels_last` transposes."""
    settled = _channels_last_values(entry.graph)
    return frozenset(name for name, value in entry.inputs.items() if value.type.rank == 4 and value not in settled)


def _converted(entry: Entry) -> Entry:
    b, moved, inputs = Builder(), {entry.inputs[name] for name in channels_first_inputs(entry)}, []
    for value in entry.graph.inputs:
        if value in moved:
            image = b.input(value.name, ops.TO_NHWC.infer(value.type).shape, value.dtype, value.quantization)
            restored = b(ops.TO_NCHW, image)
            inputs.append(restored if restored.dtype is value.dtype else b(ops.Cast(value.dtype), restored))
        else:
            inputs.append(b.input(value.name, value.shape, value.dtype, value.quantization))
    return entry.with_graph(b.graph(*b.inline(entry.graph, inputs)))


def _channels_last_values(graph: Graph) -> set[Value]:
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Spatial):
            found.add(node.inputs[0])
        elif node.op.any_order and node.output in found:
            found.update(node.inputs)
    return found
