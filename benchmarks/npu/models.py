"""Turning any model file into the integer graph that the NPU is given."""

from pathlib import Path

import pocketgraph as pg
from pocketgraph.converter.sources import locate, open_source
from pocketgraph.converter.targets import with_fixed_sizes
from pocketgraph.delegates.npu import NpuDelegate
from pocketgraph.runtime.data.samples import random_samples
from pocketgraph.runtime.delegate import Options
from pocketgraph.schema.graph import Graph
from pocketgraph.schema.model import Model


def quantized(path: Path) -> Model:
    """A float model is calibrated on noise, which serves here: no schedule depends on a tensor's values."""
    model = open_source(locate(path)).model
    if not any(node.output.quantization for node in model.graph.nodes):
        noise = list(random_samples(model.entry(), 2))
        model = pg.convert(path, quantize="int8", calibration=noise, device="phone")._model
    elif path.suffix != ".pocket":
        model = pg.convert(path)._model
    return with_fixed_sizes(model.transformed(lambda graph: graph), "the NPU")  # With no plan.


def npu_part(model: Model) -> Graph:
    """All the nodes that the NPU supports, as one graph. What the others make for it counts among its inputs."""
    delegate = NpuDelegate(Options(rounding=model.rounding))
    return model.graph.extract(node for node in model.graph.nodes if delegate.supports(node) is None)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")
