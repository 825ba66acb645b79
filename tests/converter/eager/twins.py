"""Running one program on PyTorch and on pocketgraph, and comparing what it gives."""

import ast
import copy
import math

import numpy as np

import pocketgraph as pg


def arrays(tree):
    """The tensors and numbers of a result, in order."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, tuple | list):
        return [array for item in tree for array in arrays(item)]
    return [np.array(tree.detach().numpy() if hasattr(tree, "detach") else tree)]


def assert_same(found, expected, tolerance=2e-5):
    found, expected = arrays(found), arrays(expected)
    assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]
    for ours, theirs in zip(found, expected, strict=True):
        if ours.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def run(program, library, **names):
    """The value of the last statement of `program`, in which `torch` is `library`."""
    *statements, last = ast.parse(program).body
    scope = {"torch": library, "nn": library.nn, "F": library.nn.functional, "np": np, "math": math, "copy": copy}
    scope |= names
    exec(compile(ast.Module(statements, []), "<program>", "exec"), scope)
    return eval(compile(ast.Expression(last.value), "<program>", "eval"), scope)


def lines(text):
    return [line for line in text.splitlines() if line]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def gradients(result, inputs):
    """Of a seeded, weighted sum of the result's tensors, for each input. None counts as zeros."""
    library_tensor = type(inputs[0].detach())
    outputs = [y for y in tensors(result, library_tensor) if y.requires_grad]
    if outputs:
        sum((y * y.new_tensor(normal(*y.shape, seed=i))).sum() for i, y in enumerate(outputs)).backward()
    return [x.new_zeros(x.shape) if x.grad is None else x.grad for x in inputs]


def tensors(tree, kind=pg.Tensor):
    if isinstance(tree, tuple | list):
        return [x for item in tree for x in tensors(item, kind)]
    return [tree] if isinstance(tree, kind) else []
