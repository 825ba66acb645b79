"""The scales that the output stage needs to give the reference's bits, under each rounding."""

import numpy as np

from pocketgraph.delegates.npu.isa import Scaling
from pocketgraph.schema import integer
from pocketgraph.schema.errors import require
from pocketgraph.schema.graph import Node
from pocketgraph.schema.types import Array, Rounding


def of_product(node: Node, rounding: Rounding) -> tuple[Scaling, Array]:
    """For a convolution, linear, matmul or mul."""
    return _float(integer.product_multipliers(node))


def of_average(node: Node, rounding: Rounding, counts: Array | int) -> tuple[Scaling, Array]:
    return _float(integer.average_multipliers(node, counts))


def _float(scales: Array) -> tuple[Scaling, Array]:
    require(np.isfinite(scales).all(), "its scales overflow float32")
    return Scaling.FLOAT, np.atleast_1d(scales)
