"""`pad → conv` and `pad → pool` become the layer with more padding, where only height and width are padded.

The value must be what the layer pads with: zero for a convolution, and for an average, which then counts it. A max
pool takes -inf, or zero after a ReLU, as long as every window keeps a real pixel.
"""

import math
from dataclasses import replace

from pocketgraph.converter.passes.matching import moved_by
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Rewriter, rewrite
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.ops.spatial import Padding


def fold_padding(graph: Graph) -> Graph:
    return rewrite(graph, _fold)


def _fold(b: Rewriter, node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, ops.Windowed):
        return None
    found = moved_by(b, node.inputs[0], ops.Pad)
    if found is None:
        return None
    pad, x = found
    if pad.mode is not ops.PadMode.CONSTANT or {*pad.before[::3], *pad.after[::3]} != {0}:
        return None

    def more(padding: Padding) -> Padding:
        top, bottom, left, right = padding
        return top + pad.before[1], bottom + pad.after[1], left + pad.before[2], right + pad.after[2]

    op = op.changed(padding=more(op.padding))
    if isinstance(op, ops.MaxPool):
        exact = _is_at_least(b, x, pad.value) and _windows_reach_image(op)
    elif isinstance(op, ops.AveragePool):
        op, exact = replace(op, counted=more(op.counted)), pad.value == 0 and x.quantization is None
    else:
        exact = pad.value == 0
    return b.apply(op, [x, *node.inputs[1:]], [node.output.quantization])[0] if exact else None


def _is_at_least(b: Rewriter, x: Value, bound: float) -> bool:
    return bound <= (b.producers[x].op.output_bounds[0] if x in b.producers else -math.inf)


def _windows_reach_image(op: ops.MaxPool) -> bool:
    inside = (dims.at_most(amount + 1, op.window[side // 2]) for side, amount in enumerate(op.padding))
    return op.dilations == (1, 1) and all(inside)
