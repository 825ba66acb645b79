"""Exporting to a package and running what was saved."""

import numpy as np

from pocketgraph.converter.formats import coreml
from pocketgraph.converter.formats.coreml.runner import CoremlRunner
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.model import Model
from tests.support import need

ct = need("coremltools")


def exported(model, folder, float16=False):
    path = folder / "model.mlpackage"
    coreml.save(model if isinstance(model, Model) else Model.of(model), path, float16)
    return CoremlRunner(path)


def spec_of(folder):
    return ct.models.MLModel(str(folder / "model.mlpackage"), skip_model_load=True).get_spec()


def op_types(folder):
    """The saved program's ops, without its constants."""
    (block,) = spec_of(folder).mlProgram.functions["main"].block_specializations.values()
    return [op.type for op in block.operations if op.type not in ("const", "identity")]


def side_by_side(graphs):
    """One graph that runs them all, as a conversion has a fixed cost."""
    b, outputs = Builder(), []
    for graph in graphs:
        inputs = [b.input(f"x{len(b.inputs)}", x.shape, x.dtype, x.quantization) for x in graph.inputs]
        outputs += b.inline(graph, inputs)
    return b.graph(*outputs)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
