"""Core ML packages out, as ML Programs. `emitter` walks a graph, a module per family writes its ops in Apple's
intermediate language MIL, `interface` gives the inputs and outputs, and coremltools checks and serializes the result.
"""

import warnings
from typing import Any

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
from pocketgraph.converter.formats.coreml.mil import coremltools, mil
from pocketgraph.converter.formats.coreml.precision import float16_nodes, is_calibrated_for_float16
from pocketgraph.converter.formats.coreml.ranges import with_bounded_sizes
from pocketgraph.converter.formats.foreign import quietly
from pocketgraph.runtime.data.metrics import Precision
from pocketgraph.schema import dims, files, ops
from pocketgraph.schema.decomposition import decompose
from pocketgraph.schema.errors import Error, Notice, located, quoted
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
    with located("cannot write Core ML"), quietly():
        try:
            package = _package(ct, model, float16)
        except (Error, MemoryError):
            raise
        except Exception as error:  # Its message is about tensors of the program, which the user has never seen.
            raise Error(
                f"coremltools {ct.__version__} fails on a program whose ops it took one by one; "
                "please report this, and meanwhile convert to another format"
            ) from error
    with files.replacing(path) as staged:
        package.save(str(staged))


def supported_ops() -> frozenset[str]:
    lacking = (op for op in ops.OPS.values() if op not in WRITERS and op.decompose is ops.Op.decompose)
    missing = {name for op in lacking for name in op.names()}
    return frozenset(ops.NAMES) - (missing - {ops.Transpose.key})  # The emitter itself carries transposes.


def _package(ct: Any, model: Model, float16: bool) -> Any:
    precision = min(Precision.of(model), Precision.FLOAT16 if float16 else Precision.FLOAT32)
    model = model.transformed(lambda graph: decompose(graph, keep=lambda node: type(node.op) in WRITERS))
    halved = float16_nodes(model.graph) if float16 or is_calibrated_for_float16(model.graph) else set()
    stored = (value.quantization for value in model.graph.constants())
    blockwise = any(found and (found.block_size or found.dtype is DType.INT4) for found in stored)
    target = ct.target.iOS18 if blockwise else ct.target.iOS17
    interface = Interface(model, precision.name)
    with mil().Function(interface.placeholders(), opset_version=target) as function:
        given = list(function.inputs.values())
        w = Emitter(zip(given, interface.shapes, strict=True), halved)
        function.set_outputs(interface.write(w, given))
    w.unsupported.check()
    program = mil().Program()
    program.add_function("main", function)
    halving = ct.transform.FP16ComputePrecision(op_selector=w.float16_ops.__contains__)
    package = ct.convert(
        program,
        inputs=interface.features,
        classifier_config=interface.classifier(),
        minimum_deployment_target=target,
        compute_precision=halving if halved else ct.precision.FLOAT32,
        pass_pipeline=_passes(ct),
        skip_model_load=True,
    )
    texts = {**model.metadata, **Annotations.of(model).texts(), MANIFEST_KEY: interface.manifest.to_json()}
    package.user_defined_metadata.update(texts)
    return package


def _passes(ct: Any) -> Any:
    """coremltools' own, without those that change results."""
    pipeline = ct.PassPipeline.DEFAULT
    pipeline.remove_passes(
        [
            "common::fuse_elementwise_to_batchnorm",  # It adds an epsilon that the model lacks.
            "common::divide_to_multiply",  # It makes 41 / 41 less than 1, which a floor shows.
            "common::add_int16_cast",  # It wraps any index or token above 32,767.
            "common::add_fp16_cast",
        ]
    )
    # Halving comes first, as the other passes replace the ops that were chosen for it. It needs unique names.
    pipeline.insert_pass(0, "common::dedup_op_and_var_names")
    pipeline.insert_pass(1, "common::add_fp16_cast")
    return pipeline
