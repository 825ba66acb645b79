"""Elementwise arithmetic read as a polynomial, so that one pattern covers every order in which exporters write it."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from pocketgraph.converter.passes.matching import is_channelwise, is_float, scalar_of
from pocketgraph.schema import ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.graph import Node, Value
from pocketgraph.schema.types import Array

Polynomial: TypeAlias = dict[str, Array]
"""Coefficients, each one number or one per channel, by monomial: `0.5 * x * (1 + g)` is {"x": 0.5, "gx": 0.5}."""

_MAX_DEPTH = 6
_MAX_DEGREE = 4
_TOLERANCE = 2e-5
"""Models spell constants such as 1/6 and the root of 2 with five digits or more."""


class _NotPolynomial(Exception):
    pass


def polynomial(b: Builder, source: Node | Value, variables: Mapping[Value, str]) -> Polynomial:
    """`source` in terms of `variables`, each named by one letter; empty if it depends on anything else.

    A clamp that is fused into a `source` node is left out.
    """

    def of_value(value: Value, depth: int) -> Polynomial:
        if value in variables:
            return {variables[value]: np.ones(1)}
        if is_channelwise(value):
            return {"": value.real.astype(np.float64).ravel()}
        node = b.producers.get(value)
        if node is None or depth == _MAX_DEPTH or node.op.clamp != ops.UNBOUNDED:
            raise _NotPolynomial
        return of_node(node, depth + 1)

    def of_node(node: Node, depth: int) -> Polynomial:
        if node.op.name not in ("add", "sub", "mul", "div", "pow", "neg") or not is_float(node.output):
            raise _NotPolynomial
        first, last = of_value(node.inputs[0], depth), node.inputs[-1]
        match node.op.name:
            case "neg":
                return _scaled(first, -1)
            case "add" | "sub":
                return _sum(first, _scaled(of_value(last, depth), 1 if node.op.name == "add" else -1))
            case "mul":
                return _product(first, of_value(last, depth))
            case "div" if divisor := scalar_of(last):
                return _scaled(first, 1 / divisor)
            case "pow" if (exponent := scalar_of(last)) in (2, 3):
                square = _product(first, first)
                return square if exponent == 2 else _product(square, first)
        raise _NotPolynomial

    try:
        with np.errstate(all="ignore"):
            return of_node(source, 0) if isinstance(source, Node) else of_value(source, 0)
    except _NotPolynomial:
        return {}


def agrees(found: Polynomial, expected: Mapping[str, float]) -> bool:
    return found.keys() == expected.keys() and all(
        (np.abs(found[term] - coefficient) <= _TOLERANCE * abs(coefficient)).all()
        for term, coefficient in expected.items()
    )


def _scaled(p: Polynomial, factor: float) -> Polynomial:
    return {term: coefficient * factor for term, coefficient in p.items()}


def _sum(p: Polynomial, q: Polynomial) -> Polynomial:
    return {**p, **q, **{term: p[term] + q[term] for term in p.keys() & q.keys()}}


def _product(p: Polynomial, q: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for term, coefficient in p.items():
        total = _sum(total, {"".join(sorted(term + other)): coefficient * q[other] for other in q})
    if max(map(len, total)) > _MAX_DEGREE:
        raise _NotPolynomial
    return total
