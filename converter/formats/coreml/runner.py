"""Runs a Core ML package: on Core ML itself on macOS, and elsewhere by evaluating the program that it holds."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.converter.formats.coreml.emulator import Emulator
from pocketgraph.converter.formats.coreml.manifest import MANIFEST_KEY, Feature, Manifest
from pocketgraph.converter.formats.coreml.mil import coremltools, fits_int32
from pocketgraph.converter.formats.foreign import delegated
from pocketgraph.converter.formats.runner import Port, Runner
from pocketgraph.runtime.data.metrics import Precision
from pocketgraph.schema.errors import Error, quoted, require
from pocketgraph.schema.types import Array

_ARRAY_TYPES = {"FLOAT32": "float32", "FLOAT16": "float32", "DOUBLE": "float32", "INT32": "int32", "INT8": "int8"}


class CoremlRunner(Runner):
    """Its ports are the source's where pocketgraph wrote the package. Another's image input takes pixels up to 255."""

    def __init__(self, path: Path) -> None:
        ct = coremltools()
        self._predict: Callable[[dict[str, Array]], Mapping[str, Any]]
        with delegated("coremltools cannot read it", "give an .mlpackage that holds an ML Program"):
            package = ct.models.MLModel(str(path), skip_model_load=True)
            spec = package.get_spec()
            require(spec.WhichOneof("Type") == "mlProgram", "it holds no ML Program; convert it to one")
            self.annotations = Annotations.parse(package.user_defined_metadata)
            recorded = package.user_defined_metadata.get(MANIFEST_KEY)
            self._manifest = Manifest.from_json(recorded) if recorded else _described(spec.description)
            self.precision = Precision[self._manifest.precision]
            spec = _taking_arrays(spec)
            if sys.platform == "darwin":
                self.runtime = "Core ML"
                self._predict = ct.models.MLModel(spec, weights_dir=package.weights_dir).predict
            else:
                self.runtime = f"Core ML, emulated (coremltools {ct.__version__})"
                self._predict = Emulator(spec, package.weights_dir)
        self.inputs, self.outputs = (
            [Port(feature.name, feature.shape, np.dtype(feature.dtype)) for feature in features]
            for features in (self._manifest.inputs, self._manifest.outputs)
        )
        self._states = {
            state.input: np.full(np.array(state.input.shape, int), state.initial, state.input.dtype)
            for state in self._manifest.states
        }

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        manifest, arrays = self._manifest, list(map(_as_feature, self._manifest.inputs, inputs))
        if (picture := manifest.picture) is not None:
            mean, std = (np.array(numbers, np.float32).reshape(-1, 1, 1) for numbers in (picture.mean, picture.std))
            arrays[0] = ((arrays[0].transpose(0, 3, 1, 2) if picture.channels_last else arrays[0]) * std + mean) * 255
        given = {feature.feature: array for feature, array in zip(manifest.inputs, arrays, strict=True)}
        given |= {feature.feature: _as_feature(feature, array) for feature, array in self._states.items()}
        with delegated(f"{self.runtime} cannot run it", "check the inputs' shapes"):
            results = self._predict(given)
        self._states |= {state.input: results[state.output] for state in manifest.states if state.output}
        outputs = ((feature, np.array(results[feature.feature], feature.dtype)) for feature in manifest.outputs)
        return [array if feature.shape else array.reshape(()) for feature, array in outputs]


def _as_feature(feature: Feature, array: Array) -> Array:
    if array.dtype.kind != "f" and not fits_int32(array):
        raise Error(f"input {quoted(feature.name)} has integers beyond 32 bits, which Core ML does not take")
    return np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int32)


def _image_shape(image: Any) -> tuple[int, ...]:
    is_grey = "GRAYSCALE" in image.ColorSpace.Name(image.colorSpace)
    return 1, 1 if is_grey else 3, image.height, image.width


def _described(description: Any) -> Manifest:
    def feature(found: Any) -> Feature:
        if found.type.HasField("imageType"):
            return Feature(found.name, found.name, _image_shape(found.type.imageType), "float32")
        array = found.type.multiArrayType
        free = [i for i, span in enumerate(array.shapeRange.sizeRanges) if span.lowerBound != span.upperBound]
        shape = tuple(None if i in free else size for i, size in enumerate(array.shape)) or (None,)
        return Feature(found.name, found.name, shape, _ARRAY_TYPES[array.ArrayDataType.Name(array.dataType)])

    outputs = [feature(found) for found in description.output if found.type.HasField("multiArrayType")]
    if not outputs or description.state:
        raise Error("it gives no array, or has Core ML states; compare a package of plain inputs and outputs")
    return Manifest(list(map(feature, description.input)), outputs)


def _taking_arrays(spec: Any) -> Any:
    """The program reads an image as an array of pixels. Given as one, they need not be whole numbers up to 255."""
    for found in spec.description.input:
        if found.type.HasField("imageType"):
            shape, sizes = _image_shape(found.type.imageType), found.type.imageType.imageSizeRange
            spans = [(span.lowerBound, span.upperBound) for span in (sizes.heightRange, sizes.widthRange)]
            array = found.type.multiArrayType
            array.shape[:], array.dataType = shape, array.FLOAT32
            for low, high in [(1, 1), (shape[1], shape[1]), *spans] if any(map(any, spans)) else []:
                array.shapeRange.sizeRanges.add(lowerBound=low, upperBound=high)
    return spec
