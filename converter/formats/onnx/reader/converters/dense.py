"""Matrix products."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pocketgraph.converter.formats.onnx.reader.builder import OnnxBuilder
from pocketgraph.converter.formats.onnx.reader.table import Table
from pocketgraph.schema import dims, ops
from pocketgraph.schema.errors import quoted, require
from pocketgraph.schema.graph import Value

table = Table()


@table("MatMul")
def matmul(b: OnnxBuilder, x: Value, y: Value) -> Value:
    if y.is_constant and y.type.rank == 2 and y.type.real.dtype.is_float:
        return b(ops.Linear(), x, b.transpose(y, (1, 0)))
    is_row, is_column = x.type.rank == 1, y.type.rank == 1
    product = b(ops.Matmul(), b.unsqueeze(x, 0) if is_row else x, b.unsqueeze(y, 1) if is_column else y)
    *batch, rows, columns = product.shape
    return b.reshape(product, (*batch, *[rows] * (not is_row), *[columns] * (not is_column)))


@table("Gemm")
def gemm(
    b: OnnxBuilder,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    rank = x.type.rank
    require(rank >= 1 and weight.type.rank == 2, "its first input needs an axis, and its second must be a matrix")
    x = b.move_axis(x, rank - 1, rank - 2) if transA and rank > 1 else x
    bias = b.times(bias, beta) if bias and beta else None
    if not (weight.is_constant and weight.type.real.dtype.is_float):
        require(x.type.real.dtype.is_float or alpha % 1 == beta % 1 == 0, "on integers, its factors must be whole")
        return b.plus(b.times(matmul(b, x, b.transpose(weight, (1, 0)) if transB else weight), alpha), bias)
    weight = weight if transB else b.transpose(weight, (1, 0))
    if bias is not None and alpha == 1 and bias.shape in (weight.shape[:1], (1, weight.shape[0])):
        return b(ops.Linear(), x, weight, b.reshape(bias, weight.shape[:1]))
    return b.plus(b.times(b(ops.Linear(), x, weight), alpha), bias)


@table("Einsum")
def einsum(b: OnnxBuilder, first: Value, *others: Value, equation: str) -> Value:
    """Operands are multiplied from left to right, each pair as one matrix product."""
    terms, result = _subscripts(equation, [x.type.rank for x in (first, *others)])
    x, labels = _diagonal(b, first, terms[0])
    for index, other in enumerate(others, 1):
        later = result + "".join(terms[index + 1 :])
        y, other_labels = _diagonal(b, other, terms[index])
        x, labels = _summed(b, x, labels, later + other_labels)
        x, labels = _contract(b, x, labels, *_summed(b, y, other_labels, later + labels), later)
    x, labels = _summed(b, x, labels, result)
    return b.transpose(x, map(labels.index, result))


def _subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with a label of its own for each axis of an ellipsis."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, problem = left.split(","), f"its equation {quoted(equation)} does not fit its inputs"
    well_formed = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, right))
    require(well_formed and len(terms) == len(ranks), problem)
    hidden = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(chr(ord("α") + i) for i in range(max(hidden)))  # noqa: RUF001
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    once = "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    result = right.replace("...", spare) if arrow else spare + once
    require(list(map(len, terms)) == list(ranks), problem)
    require(len(set(result)) == len(result) and set(result) <= set("".join(terms)), problem)
    return terms, result


def _diagonal(b: OnnxBuilder, x: Value, labels: str) -> tuple[Value, str]:
    while (label := next((label for label in labels if labels.count(label) > 1), None)) is not None:
        pair = labels.index(label), labels.rindex(label)
        rest, size = [i for i in range(len(labels)) if i not in pair], x.shape[pair[0]]
        flat = b.reshape(b.transpose(x, (*rest, *pair)), (*(x.shape[i] for i in rest), size * size))
        if isinstance(size, int):
            x = b.slice(flat, len(rest), 0, size, size + 1)
        else:
            x = b(ops.Gather(len(rest)), flat, b.times(b(ops.Arange(size)), b(ops.Size(size + 1))))
        labels = "".join(labels[i] for i in rest) + label
    return x, labels


def _summed(b: OnnxBuilder, x: Value, labels: str, kept: str) -> tuple[Value, str]:
    axes = [i for i, label in enumerate(labels) if label not in kept]
    return b.reduce("sum", x, axes, keep_dims=False), "".join(label for label in labels if label in kept)


def _contract(b: OnnxBuilder, x: Value, left: str, y: Value, right: str, kept: str) -> tuple[Value, str]:
    batch = [label for label in left if label in right and label in kept]
    depth = [label for label in left if label in right and label not in kept]
    rows, columns = [label for label in left if label not in right], [label for label in right if label not in left]
    sizes = dict(zip(right, y.shape, strict=True))
    sizes |= {label: size for label, size in zip(left, x.shape, strict=True) if size != 1 or label not in sizes}

    def matrices(operand: Value, labels: str, outer: list[str]) -> Value:
        operand = b.transpose(operand, map(labels.index, batch + outer + depth))
        leading = operand.shape[: len(batch)]
        operand = b.broadcast(operand, (*leading, *(sizes[label] for label in outer + depth)))
        return b.reshape(operand, (*leading, *(dims.product(sizes[i] for i in part) for part in (outer, depth))))

    product = b(ops.Matmul(transpose_b=True), matrices(x, left, rows), matrices(y, right, columns))
    return b.reshape(product, (sizes[label] for label in batch + rows + columns)), "".join(batch + rows + columns)
