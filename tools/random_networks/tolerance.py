"""How far a right result may be from the reference's.

No one figure serves: an integer network must be equal bit for bit, while a float that differs in its last place can
move a later quantized tensor by a whole step. So the reference is run again with such errors made on purpose, wherever
a backend is free to make them, and the distance that its outputs move is the measure. Where it is free to make none,
that distance is zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pocketgraph.schema import ops
from pocketgraph.schema.evaluate import evaluate
from pocketgraph.schema.graph import Graph, Value
from pocketgraph.schema.types import Array, Rounding

_DRAWS = 8
MEASURES = "at most", "in root mean square"
_MARGINS = np.array([2, 1.25])


@dataclass(frozen=True)
class Arithmetic:
    """What a backend promises."""

    float_error: float = 4e-6
    """Of one op, as a share of the largest number that it reads or gives."""
    exact_integers: bool = True
    """If not, each quantized result may be one step off."""
    all_dynamic: bool = False
    """Whether it rounds the float input of any layer with integer weights to 8 bits, as a dynamic layer does."""


FLOAT16 = Arithmetic(float_error=1e-3)


def distances(expected: Sequence[Array], found: Sequence[Array]) -> Array:
    """A row for each output, of the `MEASURES`: the first shows a few wrong elements, and the second a small bias."""
    errors = (np.abs(a.astype(np.float64) - b) for a, b in zip(expected, found, strict=True))
    return np.array([[error.max(), np.sqrt(np.square(error).mean())] for error in errors])


def tolerances(graph: Graph, x: Array, rounding: Rounding, arithmetic: Arithmetic, expected: Sequence[Array]) -> Array:
    """The largest `distances` from `expected` that are no fault, for a graph of static sizes."""
    random = np.random.default_rng(0)
    runs = (_disturbed(graph, x, rounding, arithmetic, random) for _ in range(_DRAWS))
    return np.asarray(_MARGINS * np.max([distances(expected, run) for run in runs], axis=0))


def _disturbed(
    graph: Graph, x: Array, rounding: Rounding, arithmetic: Arithmetic, random: np.random.Generator
) -> list[Array]:
    arrays = {graph.inputs[0]: x}
    inexact: set[Value] = set() if arithmetic.exact_integers else set(graph.inputs)

    def moved(array: Array, amount: float) -> Array:
        return np.asarray(array + amount * random.choice([-1, 1], array.shape))

    for node in graph.nodes:
        operands = [value.elements if value.is_constant else arrays[value] for value in node.inputs]
        reads_inexact = [value for value in node.inputs if value in inexact]
        has_integer_weights = isinstance(node.op, ops.Weighted) and node.inputs[1].quantization is not None
        if reads_inexact and (node.op.dynamic or (arithmetic.all_dynamic and has_integer_weights)):
            operands[0] = moved(operands[0], np.abs(operands[0]).max() / 254).astype(np.float32)
        for value, result in zip(node.outputs, evaluate(node, operands, rounding), strict=True):
            if value.quantization is not None:
                if not arithmetic.exact_integers or any(each.dtype.is_float for each in reads_inexact):
                    result = moved(result, 1).clip(*value.dtype.range)
            elif value.dtype.is_float and not (arithmetic.exact_integers and _is_exact(node.op)):
                floats = [result, *(array for array in operands if array.dtype.kind == "f")]
                peak = max(float(np.abs(array[np.isfinite(array)]).max(initial=0)) for array in floats)
                result = moved(result, arithmetic.float_error * peak)
                inexact.add(value)
            if reads_inexact:
                inexact.add(value)
            arrays[value] = result.astype(value.dtype.numpy)
    return [value.elements if value.is_constant else arrays[value] for value in graph.outputs]


def _is_exact(op: ops.Op) -> bool:
    return op.rearranges or isinstance(op, ops.Dequantize)
