"""Random ops. Their shapes and types are read off their results."""

from typing import Any

from pocketgraph.converter.formats.pytorch.builder import FxBuilder, converts, known
from pocketgraph.converter.formats.pytorch.tensors import Untranslatable
from pocketgraph.schema import ops, selection
from pocketgraph.schema.builder import Operand
from pocketgraph.schema.dims import Dim
from pocketgraph.schema.graph import Value
from pocketgraph.schema.types import DType


@converts("rand", "rand.generator", "rand_like")
def _rand(g: FxBuilder, *_: Any) -> Value:
    return g.tensor(g.draw("uniform", g.shape))


@converts("randn", "randn.generator", "randn_like")
def _randn(g: FxBuilder, *_: Any) -> Value:
    return g.tensor(g.draw("normal", g.shape))


@converts("uniform")
def _uniform(g: FxBuilder, _: Value, low: Operand, high: Operand) -> Value:
    return g.promoted("add", g.promoted("mul", _rand(g), g.promoted("sub", high, low)), low)


@converts("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor", "normal.float_float")
def _normal(g: FxBuilder, mean: Operand, deviation: Operand, *_: Any) -> Value:
    return g.promoted("add", g.promoted("mul", _randn(g), deviation), mean)


@converts("normal_functional")
def _normal_like(g: FxBuilder, _: Value, mean: Operand, deviation: Operand) -> Value:
    return _normal(g, mean, deviation)


@converts("exponential")
def _exponential(g: FxBuilder, _: Value, rate: Operand) -> Value:
    return g.promoted("div", g.unary("neg", g.unary("log1p", g.unary("neg", _rand(g)))), rate)


@converts("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def _bernoulli(g: FxBuilder, x: Value, chance: Operand | None = None) -> Value:
    return g.compare("less", g.draw("uniform", g.shape), g.tensor(x if chance is None else chance, DType.FLOAT32))


@converts("randint.low")
def _randint(g: FxBuilder, low: Dim, high: Dim, *_: Any) -> Value:
    return selection.random_integers(g, g.shape, int(known(low, "bound")), int(known(high, "bound")))


@converts("randint")
def _randint_from_zero(g: FxBuilder, high: Dim, *_: Any) -> Value:
    return _randint(g, 0, high)


@converts("randint_like", "randint_like.low_dtype")
def _randint_like(g: FxBuilder, _: Value, *bounds: Dim) -> Value:
    return _randint(g, *(0, *bounds)[-2:])


@converts("randperm")
def _randperm(g: FxBuilder, *_: Any) -> Value:
    return g.apply(ops.TopK(g.shape[0], 0), [g.draw("uniform", g.shape)])[1]


@converts("multinomial")
def _multinomial(g: FxBuilder, weights: Value, count: Dim | Value, replacement: bool) -> Value:
    """Without replacement, it is a race: the classes with the most weight for an exponential time win."""
    if isinstance(count, Value):
        raise Untranslatable("with a computed number of samples")
    weights = g.cast(weights, DType.FLOAT32)
    if replacement or count == 1:
        return selection.sampled_classes(g, weights, count)
    times = g.unary("neg", g.unary("log", g.draw("uniform", weights.shape)))
    return g.apply(ops.TopK(count, weights.type.rank - 1), [g.binary("div", weights, times)])[1]
