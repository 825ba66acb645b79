"""ONNX's own node cases, with all inputs after the first made constants."""

import numpy as np
import pytest

from tests.converter.formats.onnx.cases import Verdict, judge, node_cases
from tests.converter.formats.onnx.support import imported
from tests.support import run_reference

NOISY = "test_dft_inverse", "test_dft_inverse_opset19"
"""Where the transform is exactly 0, these expect float32's rounding noise of 1.9e-7, to within 1e-7."""


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in node_cases()}


def test_each_case_is_right_or_refused(cases):
    verdicts = {name: judge(case) for name, case in cases.items() if name not in NOISY}
    assert {name: reason for name, (verdict, reason) in verdicts.items() if verdict.is_fault} == {}
    assert sum(verdict is Verdict.RIGHT for verdict, _ in verdicts.values()) >= 0.78 * len(verdicts) >= 1000


def test_the_noisy_cases_match_a_transform_in_float64(cases):
    case = cases["test_dft_inverse_opset19"]
    (x,), _ = case.data_sets[0]
    exact = np.fft.ifft(x[..., 0].astype(np.float64) + 1j * x[..., 1], axis=1)
    (y,) = run_reference(imported(case.model), x)
    np.testing.assert_allclose(y, np.stack([exact.real, exact.imag], axis=-1), case.rtol, case.atol)
