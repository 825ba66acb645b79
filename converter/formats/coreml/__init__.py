"""Core ML packages out, as ML Programs. `emitter` walks a graph, a module per family writes its ops in Apple's
intermediate language MIL, `interface` gives the inputs and outputs, and coremltools checks and serializes the result.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from pocketgraph.converter.check import Precision
from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.converter.formats.coreml import (  # noqa: F401 (each module adds its ops to the table)
    control,
    elementwise,
    indexing,
    layers,
    movement,
    reduction,
    spatial,
)
from pocketgraph.converter.formats.coreml.emitter import WRITERS, Emitter
from pocketgraph.converter.formats.coreml.interface import Interface
from pocketgraph.converter.formats.coreml.manifest import MANIFEST_KEY
from pocketgraph.converter.formats.coreml.mil import FLOAT16_MAX, coremltools, mil
from pocketgraph.converter.formats.coreml.ranges import with_bounded_sizes
from pocketgraph.converter.formats.foreign import delegated
from pocketgraph.schema import dims, files, ops
from pocketgraph.schema.errors import Notice, located, quoted
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType
from pocketgraph.schema.verify import verify

__all__ = ["save", "supported_ops", "with_bounded_sizes"]


def save(model: Model, path: files.PathLike, float16: bool = False) -> None:
    """Write the default entry as an `.mlpackage`, for iOS 17 and macOS 14, or the next ones if a weight needs them.

    With `float16` it computes in that type wherever that is safe.
    """
    verify(model)
    model = with_bounded_sizes(model)
    ct = coremltools()
    if len(model.entries) > 1:
        warnings.warn(f"the Core ML package holds only the entry point {quoted(model.entry().name)}", Notice, 2)
    for name, value in model.entry().inputs.items():
        if any(isinstance(size, dims.Expr) and not dims.as_symbol(size) for size in value.shape):
            message = f"Core ML checks only the range of a size, so the app must keep {quoted(name)} to {value.shape}"
            warnings.warn(message, Notice, 2)
    with located("cannot write Core ML"), delegated("coremltools refuses the model", "convert it to another format"):
        package = _package(ct, model, float16)
    with files.replacing(path) as staged:
        package.save(str(staged))


def supported_ops() -> frozenset[str]:
    missing = {key for key, op in ops.OPS.items() if op not in WRITERS and op.decompose is ops.Op.decompose}
    return frozenset(ops.NAMES) - (missing - {ops.Transpose.key})  # The emitter itself carries transposes.


def _package(ct: Any, model: Model, float16: bool) -> Any:
    interface = Interface(model)
    stored = (value.quantization for value in model.graph.constants())
    blockwise = any(found and (found.block_size or found.dtype is DType.INT4) for found in stored)
    target = ct.target.iOS18 if blockwise else ct.target.iOS17
    w = Emitter()
    with mil().Function(interface.placeholders(), opset_version=target) as function:
        function.set_outputs(interface.write(w, list(function.inputs.values())))
    w.unsupported.check()
    program = mil().Program()
    program.add_function("main", function)
    halved = ct.transform.FP16ComputePrecision(op_selector=lambda op: not w.needs_float32(op))
    pipeline = ct.PassPipeline.DEFAULT
    pipeline.remove_passes(["common::fuse_elementwise_to_batchnorm"])  # It adds an epsilon that the model lacks.
    package = ct.convert(
        program,
        inputs=interface.features,
        classifier_config=interface.classifier(),
        minimum_deployment_target=target,
        compute_precision=halved if float16 or _suits_float16(model.graph) else ct.precision.FLOAT32,
        pass_pipeline=pipeline,
        skip_model_load=True,
    )
    interface.manifest.precision = Precision.of(model).name
    texts = {**model.metadata, **Annotations.of(model).texts(), MANIFEST_KEY: interface.manifest.to_json()}
    package.user_defined_metadata.update(texts)
    return package


def _values(graph: Graph) -> Iterator[Value]:
    return (value for node in graph.walk() for value in node.inputs + node.outputs)


def _suits_float16(graph: Graph) -> bool:
    """The Neural Engine computes in float16. It is used where it was asked for, or calibration shows it safe."""
    activations = [v.quantization for v in _values(graph) if v.quantization is not None and not v.is_constant]
    if not activations:
        return any(value.dtype is DType.FLOAT16 for value in graph.constants())
    least = float(np.finfo(np.float16).smallest_normal)
    return all(
        found.dtype.bits == 8 and least <= found.scales.min() and found.scales.max() * 255 <= FLOAT16_MAX
        for found in activations
    )
