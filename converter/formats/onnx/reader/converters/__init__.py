"""The converters, in tables by op family. `table.py` says how one is written."""

from pocketgraph.converter.formats.onnx.reader.converters import (
    attention,
    blocks,
    chance,
    control,
    convolution,
    dense,
    detection,
    elementwise,
    fused,
    indexing,
    integer,
    movement,
    normalization,
    pooling,
    quantization,
    recurrent,
    reduction,
    resize,
    sequences,
    signal,
)
from pocketgraph.converter.formats.onnx.reader.table import Converter

_FAMILIES = (
    *(attention, blocks, chance, control, convolution, dense, detection, elementwise, fused, indexing, integer),
    *(movement, normalization, pooling, quantization, recurrent, reduction, resize, sequences, signal),
)

CONVERTERS: dict[str, Converter] = {name: found for family in _FAMILIES for name, found in family.table.items()}

EXPANDED = frozenset(
    {
        *("AffineGrid", "Attention", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU"),
        *("GroupedMatMul", "HammingWindow", "HannWindow", "LayerNormalization", "LinearAttention", "LogCumSumExp"),
        *("MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "RotaryEmbedding", "SoftmaxCrossEntropyLoss"),
        "SwiGLU",
    }
)
"""Ops that are replaced by the standard's own definition of them, where no converter takes them."""
