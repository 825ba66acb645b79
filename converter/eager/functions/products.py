"""Matrix products."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from pocketgraph.converter.eager.core.tensor import Tensor, apply, snapshot
from pocketgraph.converter.eager.functions.creation import as_tensor, eye
from pocketgraph.converter.eager.functions.movement import broadcast, permute, reshaped
from pocketgraph.schema import dims, ops
from pocketgraph.schema.errors import quoted, require
from pocketgraph.schema.ops.base import broadcast as broadcast_shapes


def matmul(input: Tensor, other: Tensor) -> Tensor:
    a, b = as_tensor(input), as_tensor(other)
    require(a.ndim and b.ndim, "matmul takes no scalars; use *")
    result = apply(ops.Matmul(), a if a.ndim > 1 else a.unsqueeze(0), b if b.ndim > 1 else b.unsqueeze(1))
    *batch, rows, columns = result._shape
    return reshaped(result, (*batch, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1)))


def _of_rank(name: str, rank: int, a: Tensor, b: Tensor) -> Tensor:
    require(a.ndim == b.ndim == rank, f"{name} takes tensors of {rank} axes, not {a.shape} and {b.shape}; use matmul")
    return matmul(a, b)


def dot(input: Tensor, other: Tensor) -> Tensor:
    return _of_rank("dot", 1, input, other)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return _of_rank("mm", 2, input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return _of_rank("bmm", 3, input, mat2)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    return input.unsqueeze(1) * vec2


def _labels(term: str, hidden: int) -> list[str]:
    """A label for each axis. Those under the ellipsis are numbered from the right, so that they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *(str(i) for i in range(hidden * bool(dots), 0, -1)), *after]


def _arranged(x: Tensor, labels: list[str], order: list[str]) -> Tensor:
    return x if labels == order else permute(x, [labels.index(label) for label in order])


def _summed(x: Tensor, labels: list[str], kept: set[str]) -> tuple[Tensor, list[str]]:
    """Take the diagonal where a label repeats, and sum over the labels that are not kept."""
    gone = []
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) < axis:
            shape = tuple(size if i in (first, axis) else 1 for i, size in enumerate(x._shape))
            x = x.masked_fill(~reshaped(eye(x.shape[axis], dtype=bool), shape), 0)
        if first < axis or label not in kept:
            gone.append(axis)
    return x.sum(gone) if gone else x, [label for axis, label in enumerate(labels) if axis not in gone]


def _contracted(a: Tensor, left: list[str], b: Tensor, right: list[str], kept: set[str]) -> tuple[Tensor, list[str]]:
    batch, inner = ([x for x in left if x in right and (x in kept) == wanted] for wanted in (True, False))
    rows, columns = [x for x in left if x not in right], [x for x in right if x not in left]
    sizes = dict(zip(left + right, a._shape + b._shape, strict=True))
    sizes |= {x: broadcast_shapes((a._shape[left.index(x)],), (sizes[x],))[0] for x in batch + inner}

    def matrices(x: Tensor, labels: list[str], *groups: list[str]) -> Tensor:
        order = [label for group in groups for label in group]
        spread = broadcast(_arranged(x, labels, order), tuple(sizes[label] for label in order))
        return reshaped(spread, tuple(dims.product(sizes[label] for label in group) for group in groups))

    result = matmul(matrices(a, left, batch, rows, inner), matrices(b, right, batch, inner, columns))
    return reshaped(result, tuple(sizes[label] for label in batch + rows + columns)), batch + rows + columns


def einsum(equation: str, *operands: Any) -> Tensor:
    """Operands are contracted from left to right."""
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    sources, arrow, target = equation.replace(" ", "").partition("->")
    misfit = f"the equation {quoted(equation)} does not fit tensors of shapes {[x.shape for x in tensors]}"
    terms = sources.split(",")
    well_formed = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in [*terms, target])
    require(well_formed and len(terms) == len(tensors), misfit)
    inputs = [_labels(term, x.ndim - len(term) + 3) for term, x in zip(terms, tensors, strict=True)]
    require([len(labels) for labels in inputs] == [x.ndim for x in tensors], misfit)
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        target = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = _labels(target, sum(map(str.isdigit, counts)))
    require(len(set(output)) == len(output) and set(output) <= set(counts), misfit)

    result, labels = _summed(tensors[0], inputs[0], set(output).union(*inputs[1:]))
    for i in range(1, len(tensors)):
        later = set(output).union(*inputs[i + 1 :])
        result, labels = _contracted(result, labels, *_summed(tensors[i], inputs[i], later | set(labels)), later)
    return snapshot(_arranged(result, labels, output))
