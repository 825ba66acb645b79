"""Judging the importer, and the exporter behind it, on the node cases that come with the onnx package."""

import tempfile
import warnings
from enum import StrEnum, auto
from pathlib import Path

import numpy as np

from pocketgraph.converter.importers.onnx import load
from pocketgraph.schema.errors import Error
from tests.converter.onnx_support import onnx, run_exported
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
        return load_model_tests(kind="node")


def _array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def judge(case, *, free=False, exported=False):
    """The verdict and its reason, by the case's own expected outputs and tolerances."""
    inputs, expected = ([_array(x) for x in side] for side in case.data_sets[0])
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    feeds = []
    for index, (info, x) in enumerate(zip(proto.graph.input, inputs, strict=True)):
        if index and not free and isinstance(x, np.ndarray | np.generic):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), info.name))
        else:
            feeds.append(x)
    try:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "case.onnx")).write_bytes(proto.SerializeToString())
            model = load(path)
        actual = run_exported(model, *feeds) if exported else run_reference(model, *feeds)
    except Error as error:
        return Verdict.REFUSED, str(error).partition(": ")[2]
    except Exception as error:
        return Verdict.CRASHED, repr(error)
    try:
        for want, got in zip(map(np.asarray, expected), actual, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{got.dtype}{got.shape}, not {want.dtype}{want.shape}"
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, case.rtol, case.atol)
            else:
                np.testing.assert_array_equal(got, want)
    except AssertionError as error:
        return Verdict.WRONG, " ".join(str(error).split())[:300]
    return Verdict.RIGHT, ""
