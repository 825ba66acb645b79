"""Where the noise of a quantized model enters."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pocketgraph.converter.quantize.probe import Sample, spread, watch
from pocketgraph.schema.model import Model


@dataclass(frozen=True)
class LayerNoise:
    name: str
    op: str
    sqnr: float
    share: float


def worst_layers(floats: Model, quantized: Model, samples: Sequence[Sample]) -> list[LayerNoise]:
    """The nodes that round their output, those whose steps are coarsest for their signal first."""
    nodes = [node for node in quantized.graph.nodes if node.output.quantization and node.output.quantization.per_tensor]
    powers = np.zeros(len(nodes))
    for arrays in watch(quantized, quantized.entry(), [node.output for node in nodes], spread(samples, 4)):
        powers = np.maximum(powers, [np.square(x).mean() for x in arrays])
    noise = np.array([node.output.quantization.scale for node in nodes]) ** 2 / 12 / (powers + 1e-30)
    found = (
        LayerNoise(n.name, n.op.name, -10 * np.log10(x), x / noise.sum()) for n, x in zip(nodes, noise, strict=True)
    )
    return sorted(found, key=lambda layer: -layer.share)
