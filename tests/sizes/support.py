"""Running a conversion on each of our backends."""

import warnings

import numpy as np

import pocketgraph as pg
from tests.support import run_reference


def converted(source, *examples, **options):
    """A check that complains fails the test."""
    with warnings.catch_warnings(action="error", category=pg.Notice):
        return pg.convert(source, examples or None, **options)


def assert_same(found, expected, atol=1e-5):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, np.asarray(theirs), rtol=1e-4, atol=atol, strict=True)


def assert_gives(model, inputs, expected):
    """By the ops' definitions, in the reference delegate, and in the CPU's kernels."""
    inputs = [np.asarray(x) for x in inputs]
    assert_same(run_reference(model._model, *inputs), expected)
    for delegate in "reference", "cpu":
        assert_same(list(pg.Interpreter(model, [delegate]).run(*inputs).values()), expected)
