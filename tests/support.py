"""Helpers for tests in more than one folder."""

import importlib
import os
import shutil

import numpy as np
import pytest

from pocketgraph.schema.evaluate import evaluate_graph
from pocketgraph.schema.model import Model
from pocketgraph.schema.specialize import bind, specialize
from pocketgraph.schema.verify import verify


def missing(reason):
    """Skip the test, or fail it where everything is meant to be installed."""
    if os.environ.get("POCKETGRAPH_TEST_ALL"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        return missing(f"the package {module} is not installed")


def need_program(name):
    return shutil.which(name) or missing(f"the program {name} is not installed")


def run_reference(model, *inputs):
    """The outputs of a graph, or of a model's first entry, verified and run by the ops' definitions."""
    model = model if isinstance(model, Model) else Model.of(model)
    verify(model)
    entry = model.entry()
    graph = specialize(entry.graph, bind(entry.inputs, [np.shape(x) for x in inputs]))
    states = [model.states[name].elements for name in entry.reads]
    return evaluate_graph(graph, [*map(np.asarray, inputs), *states], model.rounding)[: len(entry.output_names)]


def sqnr(expected, actual):
    """Signal to noise in dB."""
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    assert expected.shape == actual.shape
    noise = np.square(expected - actual).sum()
    return np.inf if noise == 0 else 10 * np.log10(np.square(expected).sum() / noise)
