"""The scales that the output stage needs to give the reference's bits, under each rounding."""

import numpy as np

from pocketgraph.delegates.npu.isa import Scaling, pack_multiplier
from pocketgraph.schema import fixed_point, integer, ops
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Node
from pocketgraph.schema.types import Array, Rounding


def of_product(node: Node, rounding: Rounding) -> tuple[Scaling, Array]:
    """For a convolution, linear, matmul or mul."""
    if rounding is Rounding.FLOAT32 or node.output.quantization is None:
        return _float(integer.product_multipliers(node))
    wide = not isinstance(node.op, ops.Binary) and fixed_point.is_wide(node)
    return Scaling.WIDE if wide else Scaling.FIXED, np.atleast_1d(pack_multiplier(fixed_point.product_multiplier(node)))


def of_average(node: Node, rounding: Rounding, counts: Array | int) -> tuple[Scaling, Array]:
    """For an average pool, a mean or a sum."""
    if rounding is Rounding.FLOAT32:
        return _float(integer.average_multipliers(node, counts))
    if isinstance(node.op, ops.AveragePool) and node.inputs[0].quantization == node.output.quantization:
        return Scaling.DIVIDE, np.asarray(counts, np.int64)
    return Scaling.FIXED, np.atleast_1d(pack_multiplier(fixed_point.average_multiplier(node, counts)))


def _float(scales: Array) -> tuple[Scaling, Array]:
    require(np.isfinite(scales).all(), "its scales overflow float32")
    return Scaling.FLOAT, np.atleast_1d(scales)
