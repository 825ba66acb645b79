"""`int4-dynamic`: which weights get how many bits, and the steps from a float model to the result."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from pocketgraph.converter.options import Progress, QuantizeOptions
from pocketgraph.converter.quantize import weights
from pocketgraph.converter.quantize.int4 import rounding, text
from pocketgraph.converter.quantize.int4.sweep import sweep
from pocketgraph.converter.quantize.layers import all_nodes, is_depthwise, is_embedding, is_float, is_layer, rearranges
from pocketgraph.converter.quantize.probe import Sample
from pocketgraph.converter.quantize.schemes import LostSignal
from pocketgraph.language.agreement import MOST_DIVERGENCE, TextAgreement
from pocketgraph.schema import integer, ops
from pocketgraph.schema.errors import Notice, quoted, require
from pocketgraph.schema.graph import Graph, Node, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType

_SMALL_WEIGHT = 1024
_LARGE_TABLE = 1 << 22
"""An embedding of this many elements holds words, and one of fewer may hold positions, which every token adds."""

_TOKENS_FOR_EACH_INPUT, _MOST_TOKENS = 4, 4096
"""Of calibration text, for the layer that has the most inputs."""
_HELD_OUT_PASSAGES, _HELD_OUT_SAMPLES = 3, 16


@dataclass(frozen=True)
class Result:
    model: Model
    held_out: Sequence[int]
    """The positions of the user's samples that calibration did not see."""
    advice: str | None
    """For a low signal to noise. None for a language model, which its metadata's divergence judges better."""


def quantize(model: Model, options: QuantizeOptions, samples: Sequence[Sample] | None, progress: Progress) -> Result:
    require(options.min_sqnr is None, "--min-sqnr cannot be used with int4-dynamic; spare layers with --keep-float")
    require(options.io_type is DType.FLOAT32, f"--io-type {options.io_type} needs --quantize int8")
    wanted, is_language = _choose_types(model, options.keep_float), text.is_language_model(model)
    if not wanted:
        warnings.warn("the model has no large float weights left to quantize, and stays as it is", Notice, stacklevel=2)
        return Result(model, (), None)
    fitted = _fitted(model, wanted) if samples or is_language else {}
    rounded = {
        weight: _nearest(weight, dtype, search=weight not in fitted)
        for weight, dtype in progress(wanted.items(), "Choosing the scales", len(wanted))
    }
    if samples:
        held_out = range(len(samples))[3::4][:_HELD_OUT_SAMPLES]
        fitting, judging = [x for i, x in enumerate(samples) if i not in held_out], [samples[i] for i in held_out]
    elif is_language:
        written = text.write(_with_weights(model, rounded), _passages(model, wanted) + _HELD_OUT_PASSAGES, progress)
        held_out, fitting, judging = range(0), written[_HELD_OUT_PASSAGES:], written[:_HELD_OUT_PASSAGES]
    else:
        return Result(_with_weights(model, rounded), (), "try --calibration with real samples, or --keep-float")

    entry = text.ALL_LOGITS if is_language else model.entry().name
    rounded |= sweep(model, entry, fitting, fitted, _with_weight, rounded, progress)
    result = _with_weights(model, rounded)
    agreement = text.compare(model, result, judging, progress) if is_language else None
    if agreement is None or not agreement.tokens:
        return Result(result, held_out, "try --keep-float, or --quantize int8-dynamic")
    return Result(_with_figures(result, agreement, "of the samples" if samples else "that it wrote"), held_out, None)


def _with_figures(model: Model, agreement: TextAgreement, origin: str) -> Model:
    figures = agreement.figures()
    if not figures["kl_divergence"] <= MOST_DIVERGENCE:
        message = f"the predictions are far from the float model's (KL divergence {figures['kl_divergence']:.2f})"
        warnings.warn(f"{message}; try --keep-float, or --quantize int8-dynamic", LostSignal, stacklevel=3)
    stored = {key: f"{figures[key]:.4f}" for key in ("kl_divergence", "same_top_token")}
    return replace(model, metadata={**model.metadata, **stored, "compared_on": f"{agreement.tokens} tokens {origin}"})


def _fitted(model: Model, wanted: Mapping[Value, DType]) -> dict[Value, DType]:
    """The weights that samples improve. An embedding's errors must stay in their place, and logits are too many."""
    left_out = {node.inputs[0] for node in all_nodes(model) if is_embedding(node)}
    if text.is_language_model(model):
        left_out |= _heads(model.entry(text.ALL_LOGITS).graph)
    return {weight: dtype for weight, dtype in wanted.items() if _has_blocks(weight) and weight not in left_out}


def _passages(model: Model, wanted: Mapping[Value, DType]) -> int:
    widest = max((int(weight.shape[-1]) for weight in wanted), default=1)
    return math.ceil(min(_TOKENS_FOR_EACH_INPUT * widest, _MOST_TOKENS) / text.passage_length(model))


def _choose_types(model: Model, keep_float: Sequence[str]) -> dict[Value, DType]:
    """int4, but for the weights where four more bits buy the most, and those that cannot have blocks."""
    graphs = [entry.graph for entry in model.entries]
    readers = [(node, weight) for node in all_nodes(model) if (weight := _weight_of(node)) is not None]
    kept = {weight for node, weight in readers if any(fnmatchcase(node.name, glob) for glob in keep_float)}
    kept |= {weight for graph in graphs for weight in _rotary_tables(graph)}
    wide = {weight for graph in graphs for weight in _heads(graph) | _value_projections(graph)}
    wide |= {weight for node, weight in readers if is_embedding(node) and weight.type.size < _LARGE_TABLE}
    wanted = {
        weight: DType.INT4 if _has_blocks(weight) and weight not in wide else DType.INT8
        for _, weight in readers
        if weight not in kept and weight.type.size >= _SMALL_WEIGHT
    }
    for weight in wanted:
        require(np.isfinite(weight.real).all(), f"the weight {quoted(weight.name)} is not finite; check the source")
    return wanted


def _weight_of(node: Node) -> Value | None:
    weight = node.inputs[0] if is_embedding(node) else node.inputs[1] if is_layer(node) else None
    is_plain = weight is not None and weight.quantization is None and is_float(node.output)
    return weight if is_plain else None


def _has_blocks(weight: Value) -> bool:
    return weight.type.rank == 2 and weight.shape[1] % integer.BLOCK == 0


def _maker(graph: Graph, value: Value) -> Node | None:
    """The node that computes the value's elements, or looks them up."""
    node = graph.producers.get(value)
    while node is not None and rearranges(node) and not is_embedding(node):
        node = graph.producers.get(node.inputs[0])
    return node


def _weights_behind(graph: Graph, values: Sequence[Value]) -> set[Value]:
    return {weight for value in values if (node := _maker(graph, value)) and (weight := _weight_of(node))}


def _heads(graph: Graph) -> set[Value]:
    """No later layer can make up for their errors."""
    return _weights_behind(graph, graph.outputs)


def _value_projections(graph: Graph) -> set[Value]:
    written = [node.inputs[1] for node in graph.nodes if node.op == ops.CacheWrite(transposed=False)]
    attended = [node.inputs[2] for node in graph.nodes if isinstance(node.op, ops.Attention)]
    return _weights_behind(graph, written + attended)


def _rotary_tables(graph: Graph) -> set[Value]:
    return _weights_behind(graph, [x for node in graph.nodes if node.op == ops.Rotary() for x in node.inputs[1:]])


def _nearest(weight: Value, dtype: DType, search: bool) -> Value:
    if _has_blocks(weight):
        return rounding.nearest(weight, dtype, search)
    return weights.rounded(weight, weights.channel_scales(weight.real))


def _with_weight(node: Node, rounded: Mapping[Value, Value]) -> Node:
    """A weight that is both an embedding and a layer's stays one constant."""
    if (weight := _weight_of(node)) is None or weight not in rounded:
        return node
    multiplies = isinstance(node.op, ops.Linear | ops.Conv) and not is_depthwise(node) and is_float(node.inputs[0])
    inputs = tuple(rounded[weight] if value is weight else value for value in node.inputs)
    return Node(node.op.changed(dynamic=True) if multiplies else node.op, inputs, node.outputs, node.name)


def _with_weights(model: Model, rounded: Mapping[Value, Value]) -> Model:
    return model.transformed(lambda g: Graph(g.inputs, tuple(_with_weight(n, rounded) for n in g.nodes), g.outputs))
