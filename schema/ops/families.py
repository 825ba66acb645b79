"""Families of ops with attributes or rules in common, to which `isinstance(op, ops.Weighted)` gives typed access.

Those of images are in `spatial.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pocketgraph.schema.op import Op, Order, arity_of
from pocketgraph.schema.ops.base import clamped
from pocketgraph.schema.types import Array, TensorType


class Activation(Op, abstract=True):
    """A function of each element of one tensor, so that on 8 or 16 bits it is a table."""

    elementwise = True


class Conversion(Op, abstract=True):
    """It changes how numbers are stored."""

    elementwise = True


class Weighted(Op, abstract=True):
    """A layer: sums of products of its input and a weight, then an optional bias and the clamp."""

    weight_inputs = (1,)
    groups = 1

    def products(self, x: Array, weight: Array) -> Array:
        """The sums of products, before the bias and the clamp."""
        raise NotImplementedError

    def compute(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        total = self.products(x, weight)
        return clamped(total if bias is None else total + bias, self.clamp)

    def multiply_accumulates(self, inputs: Sequence[TensorType], output: TensorType) -> int:
        return output.size * inputs[1].size // max(inputs[1].static_shape[0], 1)


class Norm(Op, abstract=True):
    """It divides each row, along the last axis, by that row's own spread, and multiplies by a weight."""

    epsilon: float
    integer: bool
    """Whether between quantized tensors it has the exact arithmetic of `integer_norm.py`."""


class Recurrent(Op, abstract=True):
    """Its inputs are a sequence, the first states, the two weights and the biases."""

    reverse: bool

    def multiply_accumulates(self, inputs: Sequence[TensorType], output: TensorType) -> int:
        batch, length, _ = inputs[0].static_shape
        return batch * length * sum(inputs[i].size for i in self.weight_inputs)


class AlongAxis(Op, abstract=True):
    """It works along one axis, and treats all others alike."""

    axis: int

    @property
    def any_order(self) -> bool:
        return True

    def before_transpose(self, order: Order) -> tuple[Op, Order]:
        return self.changed(axis=order[self.axis]), order


class Compound(Op, abstract=True):
    """An op that is defined by `decompose` alone. Its type rule and its reference follow from that."""

    @classmethod
    def _arity(cls) -> tuple[int, float]:
        return arity_of(cls.decompose, leading=2)

    def infer(self, *inputs: TensorType) -> Any:
        result = self.decompose(_Evaluator(), *map(_Operand, inputs))
        return tuple(x.type for x in result) if isinstance(result, tuple) else result.type

    def compute(self, *inputs: Array) -> Any:
        result = self.decompose(_Evaluator(computes=True), *map(_Evaluator().constant, inputs))
        return tuple(x.array for x in result) if isinstance(result, tuple) else result.array


@dataclass(frozen=True)
class _Operand:
    type: TensorType
    array: Array | None = None


@dataclass(frozen=True)
class _Evaluator:
    """The emitter that follows types through a decomposition, and arrays too if it `computes`."""

    computes: bool = False

    def __call__(self, op: Op, /, *inputs: _Operand) -> _Operand:
        (type,) = op.output_types([x.type for x in inputs])
        if not self.computes:
            return _Operand(type)
        result = np.asarray(op.compute(*(x.array for x in inputs)), type.dtype.numpy)
        return _Operand(type, type.to_real(result))

    def constant(self, elements: ArrayLike, /) -> _Operand:
        array = np.asarray(elements)
        return _Operand(TensorType.of(array), array)
