"""A package's inputs and outputs: float32 or int32 arrays of at least one axis, an image, and class labels."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pocketgraph.converter.formats.coreml.emitter import Emitter
from pocketgraph.converter.formats.coreml.manifest import Feature, Manifest, Picture, State
from pocketgraph.converter.formats.coreml.mil import Var, coremltools, mil
from pocketgraph.converter.formats.coreml.rank import MOST_AXES
from pocketgraph.schema import dims, ops
from pocketgraph.schema.dims import Dim, Shape
from pocketgraph.schema.errors import Error, quoted
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.ops.base import permuted
from pocketgraph.schema.specialize import example_sizes
from pocketgraph.schema.types import DType

_RESERVED = re.compile(r"any|bool|program|func|tensor|list|dict|tuple|true|false|string|state|(b?f|fp|u?int)\d+")


class Interface:
    def __init__(self, model: Model, precision: str) -> None:
        self._names = {"classLabel", "classLabel_probs"}
        self._model, self._entry = model, model.entry()
        entry, graph, picture = self._entry, model.graph, Picture.of(model)
        inputs = [self._feature(name, value) for name, value in entry.inputs.items()]
        outputs = [self._feature(name, value) for name, value in entry.outputs.items()]
        states = [self._state(name) for name in entry.reads]
        self.manifest = Manifest(inputs, outputs, states, picture, precision)
        self.shapes = [value.shape or (1,) for value in graph.inputs]
        """Of the package's inputs."""
        self._example = example_sizes(graph)
        arrays = zip([*inputs, *(state.input for state in states)], graph.inputs, strict=True)
        self.features = [self._array(feature, value) for feature, value in arrays]
        """coremltools' description of each input."""
        if picture is not None:
            if picture.channels_last:
                self.shapes[0] = permuted(self.shapes[0], ops.TO_NCHW.permutation)
            self.features[0] = self._image(inputs[0], self.shapes[0])
        self._probabilities = self._name("probabilities") if self._classifies() else None

    def placeholders(self) -> dict[str, Any]:
        return {x.name: mil().Builder.placeholder(x.shape.symbolic_shape, x.dtype) for x in self.features}

    def classifier(self) -> Any:
        if self._probabilities is None:
            return None
        return coremltools().ClassifierConfig(_distinct(self._model.labels), "classLabel", self._probabilities)

    def write(self, w: Emitter, given: Sequence[Var]) -> list[Var]:
        """The whole program, from the tensors that the app gives to those that it gets."""
        entry, manifest = self._entry, self.manifest
        inputs = [_from_array(w, var, value) for var, value in zip(given, entry.graph.inputs, strict=True)]
        if manifest.picture is not None:
            inputs[0] = _from_pixels(w, given[0], entry.graph.inputs[0], manifest.picture)
        inputs = [w.stored(x, value.type) for x, value in zip(inputs, entry.graph.inputs, strict=True)]
        results = w.write(entry.graph, inputs)
        named = {feature.feature: x for feature, x in zip(manifest.outputs, results, strict=False)}
        written = dict(zip(entry.writes, results[len(manifest.outputs) :], strict=True))
        named.update({state.output: written[state.input.name] for state in manifest.states if state.output})
        if self._probabilities is not None:
            scores = w.reshape(w.cast(results[0], DType.FLOAT32), (1, len(self._model.labels)))
            named[self._probabilities] = scores if _gives_probabilities(entry.graph) else w(ops.Softmax(1), scores)
        return [_to_array(w, x, name) for name, x in named.items()]

    def _name(self, wanted: str) -> str:
        """An identifier, as Xcode makes a property of it."""
        name = re.sub(r"\W", "_", wanted, flags=re.ASCII)
        name = name if name[:1].isalpha() else f"x{name}"
        while name in self._names or _RESERVED.fullmatch(name):
            name += "_"
        self._names.add(name)
        return name

    def _feature(self, name: str, value: Value) -> Feature:
        if value.type.rank > MOST_AXES:
            raise Error(f"{quoted(name)} has shape {value.shape}, but Core ML has five axes at most; merge some")
        shape = tuple(size if isinstance(size, int) else None for size in value.shape)
        return Feature(name, self._name(name), shape, str(value.type.real.dtype))

    def _state(self, name: str) -> State:
        value = self._model.states[name]
        output = self._name(f"{name}_next") if name in self._entry.writes else None
        first = value.real.flat[0]
        return State(
            self._feature(name, value), output, (first if (value.real == first).all() else value.real).tolist()
        )

    def _shape(self, shape: Shape) -> Any:
        def size(dim: Dim) -> Any:
            if isinstance(dim, int):
                return dim
            (low, high), default = dims.bounds(dim), int(dims.substitute(dim, self._example))
            return coremltools().RangeDim(max(low, 1), high, default)

        return coremltools().Shape([size(dim) for dim in shape or (1,)])

    def _array(self, feature: Feature, value: Value) -> Any:
        dtype = np.float32 if value.type.real.dtype.is_float else np.int32
        return coremltools().TensorType(feature.feature, self._shape(value.shape), dtype)

    def _image(self, feature: Feature, shape: Shape) -> Any:
        layouts = coremltools().colorlayout
        colours = layouts.RGB if shape[1] == 3 else layouts.GRAYSCALE
        return coremltools().ImageType(feature.feature, self._shape(shape), color_layout=colours, channel_first=True)

    def _classifies(self) -> bool:
        outputs = list(self._entry.outputs.values())
        count = len(self._model.labels)
        return len(outputs) == 1 and count > 1 and dims.product(outputs[0].shape) == count


def _from_pixels(w: Emitter, pixels: Var, value: Value, picture: Picture) -> Value:
    """Core ML's own scale is one number for all channels, which would only come close to `std`."""
    mean, std = (np.array(numbers).reshape(1, -1, 1, 1) for numbers in (picture.mean, picture.std))
    scaled = w.mb.mul(x=pixels, y=(1 / (255 * std)).astype(np.float32))
    shifted = w.mb.add(x=scaled, y=(-mean / std).astype(np.float32))
    return w.hold(shifted, value.type.real, ops.TO_NHWC.permutation if picture.channels_last else ())


def _from_array(w: Emitter, var: Var, value: Value) -> Value:
    var = var if value.shape else w.shaped(var, ())
    return w.hold(w.mb.cast(x=var, dtype="bool") if value.dtype is DType.BOOL else var, value.type.real)


def _to_array(w: Emitter, x: Value, name: str) -> Var:
    var = w.var(x) if x.shape else w.shaped(w.var(x), (1,))
    return w.mb.cast(x=var, dtype="int32", name=name) if x.dtype is DType.BOOL else w.mb.identity(x=var, name=name)


def _gives_probabilities(graph: Graph) -> bool:
    node = graph.producers.get(graph.outputs[0])
    while node is not None and isinstance(node.op, ops.Reshape | ops.Quantize | ops.Dequantize):
        node = graph.producers.get(node.inputs[0])
    return node is not None and node.op.name in ("softmax", "sigmoid")


def _distinct(labels: Iterable[str]) -> list[str]:
    """Labels are the keys of a dictionary, and ImageNet has two called "crane"."""
    seen, found = Counter[str](), []
    for label in labels:
        seen[label] += 1
        found.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return found
