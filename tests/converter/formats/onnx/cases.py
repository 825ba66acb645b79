"""Judging the importer, and what lies behind it, on the node cases that come with the onnx package."""

import warnings
from enum import StrEnum, auto

import numpy as np

from pocketgraph.converter.formats.onnx.reader import load
from pocketgraph.schema.errors import Error
from tests.converter.formats.onnx.support import onnx
from tests.support import run_reference


class Verdict(StrEnum):
    RIGHT = auto()
    REFUSED = auto()
    WRONG = auto()
    CRASHED = auto()

    @property
    def is_fault(self):
        return self in (Verdict.WRONG, Verdict.CRASHED)


def node_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    return [case for case in cases if "bernoulli" not in case.name]  # Those expect the draws of NumPy's generator.


def _array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def judge(case, run=run_reference, *, free=False):
    """The verdict on `run(model, *inputs)` and its reason, by the case's own expected outputs and tolerances."""
    inputs, expected = ([_array(x) for x in side] for side in case.data_sets[0])
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    feeds = []
    for index, (info, x) in enumerate(zip(proto.graph.input, inputs, strict=True)):
        if index and not free and isinstance(x, np.ndarray | np.generic):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), info.name))
        else:
            feeds.append(x)
    try:
        actual = run(load(proto.SerializeToString()), *feeds)
    except Error as error:
        return Verdict.REFUSED, str(error)
    except Exception as error:
        return Verdict.CRASHED, repr(error)
    try:
        for want, got in zip(map(np.asarray, expected), actual, strict=True):
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, case.rtol, case.atol, strict=True)
            else:
                np.testing.assert_array_equal(got, want, strict=True)
    except AssertionError as error:
        return Verdict.WRONG, " ".join(str(error).split())[:300]
    return Verdict.RIGHT, ""
