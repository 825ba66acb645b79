"""Quantization-aware training. Like `pipeline.py`, it leads from a source through the passes to the quantizer."""

from collections.abc import Iterator
from typing import Any

from pocketgraph.converter import eager, naming, passes
from pocketgraph.converter.options import QuantizeOptions, Scheme, silent
from pocketgraph.converter.quantize.inspection import check_samples
from pocketgraph.converter.quantize.layers import all_nodes, is_integer_layer, weight_positions, with_graph
from pocketgraph.converter.quantize.lowering import Lowering
from pocketgraph.converter.quantize.preparation import Job, prepare
from pocketgraph.converter.quantize.trainable import Trainable
from pocketgraph.converter.sources import Source, open_source
from pocketgraph.runtime.data.samples import load_samples
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error, require
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType

_WEIGHT_TYPES = {8: DType.INT8, 4: DType.INT4}


def prepare_qat(
    model: Any, example_inputs: Any = None, *, calibration: Any = None, weight_bits: int = 8
) -> eager.nn.Module:
    """A module that computes as the int8 form of `model` does, and that trains like any other.

    `model`, `example_inputs` and `calibration` are as for `convert`; the examples serve if there is no `calibration`.
    Batch norms are folded and dropout is gone, so start from a trained model. `convert` takes the result as it is,
    with the scales that it has learned.
    """
    require(weight_bits in _WEIGHT_TYPES, f"weight_bits is {weight_bits!r}; give 8 or 4")
    source = _with_free_batch(model, example_inputs)
    plain = len(source.model.entries) == 1 and not source.model.states
    plain &= not any(node.op.subgraphs or is_integer_layer(node) for node in all_nodes(source.model))
    require(plain, "prepare_qat needs a float model with one entry point, and no state, branch or loop")
    data = next((x for x in (calibration, source.calibration, source.example_inputs) if x is not None), None)
    require(data is not None, "prepare_qat finds the first scales from samples; give them as `calibration`")
    samples = load_samples(data, source.model.entry(), source.model.preprocessing)
    check_samples(passes.optimize(source.model, {"fold_batch_norm"}), samples)
    job = Job(QuantizeOptions(Scheme.INT8, integer_weights=_WEIGHT_TYPES[weight_bits]), samples, silent)
    floats, recipe = prepare(naming.with_unique_names(passes.optimize(source.model)), job)
    return QuantizedModule(floats, Trainable(Lowering(floats.graph, recipe)))


def _with_free_batch(model: Any, example_inputs: Any) -> Source:
    """Training takes batches of other sizes than the example's. A model that cannot keeps the example's."""
    source = open_source(model, example_inputs)
    inputs = source.model.entry().inputs
    batches = {value.shape[0] for value in inputs.values() if value.shape}
    if len(batches) != 1 or not dims.is_static(batches):
        return source
    shapes = {name: (dims.symbol("batch"), *value.shape[1:]) for name, value in inputs.items() if value.shape}
    try:
        return open_source(model, example_inputs, shapes)
    except Error:
        return source


class QuantizedModule(eager.nn.Module):
    """Its parameters are each layer's `weight`, `bias` and `weight_gain`, and each activation's `gain`.

    A gain is the logarithm of a scale over its calibrated value, so weight decay does it no harm.
    """

    def __init__(self, floats: Model, trainable: Trainable) -> None:
        self._floats, self._trainable = floats, trainable
        for name, parameter in self._names():
            if not any(parameter is known for known in vars(self).values()):
                setattr(self, name, parameter)

    def _names(self) -> Iterator[tuple[str, eager.Tensor]]:
        constants, gains = self._trainable.constants, self._trainable.gains
        nodes = self._trainable.graph.nodes
        named = naming.with_unique_names(with_graph(self._floats, self._trainable.graph)).graph.nodes
        for node, name in zip(nodes, (node.name for node in named), strict=True):
            learned = [value for value in node.inputs if value in constants]
            roles = ("weight", "recurrent_weight" if len(weight_positions(node)) > 1 else "bias")
            for role, value in zip(roles, learned, strict=False):
                yield f"{name}.{role}", constants[value]
                if value in gains:
                    yield f"{name}.{role}_gain", gains[value]
            if node.output in gains:
                yield f"{name}.gain", gains[node.output]

    def forward(self, *inputs: eager.Tensor) -> eager.Tensor | tuple[eager.Tensor, ...]:
        names = self._floats.entry().input_names
        require(len(inputs) == len(names), f"the model takes {len(names)} input(s), not {len(inputs)}")
        outputs = self._trainable.run(self._trainable.graph, inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @property
    def _model(self) -> Model:
        """What `convert` and `Interpreter` take."""
        return naming.with_unique_names(with_graph(self._floats, self._trainable.frozen()[0]))
