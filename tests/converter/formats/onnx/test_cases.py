"""ONNX's own node cases, with all inputs after the first made constants."""

from fnmatch import fnmatchcase

import numpy as np
import pytest

from tests.converter.formats.onnx.cases import Verdict, judge, node_cases
from tests.converter.formats.onnx.support import imported
from tests.support import run_reference

NOISY = "test_dft_inverse", "test_dft_inverse_opset19"
"""Where the transform is exactly 0, these expect float32's rounding noise of 1.9e-7, to within 1e-7."""

REFUSED = {
    "types": """
        *_bf16* *_bfloat16* *BFLOAT16* cast*FLOAT8* cast*FLOAT4* cast*INT2* cast*INT4* equal_string*
        *quantizelinear_e?m?* *quantizelinear_float4e2m1 *quantizelinear_*int2 *quantizelinear_*int4""",
    "sequences or optionals as inputs, outputs or results of a branch": """
        identity_sequence identity_opt if_opt if_seq loop13_seq loop16_seq_none optional_get_element_optional_*
        optional_get_element_sequence optional_has_element_tensor_input optional_has_element_optional_input
        optional_has_element_empty_optional_input sequence_map_* sequence_insert_* split_to_sequence_*""",
    "training": """
        training_dropout training_dropout_default* training_dropout_mask batchnorm_*_training_mode
        adagrad* adam* momentum* nesterov_momentum""",
    "ops that we lack": """
        ai_onnx_ml_* det_* image_decoder_* dequantizepacked_*
        *pack_uint32_axis *pack_ternary *pack_3bit *pack_rows_5bit *pack_empty *pack_empty_rows
        regex_full_match_* string_* strnormalizer_* tfidfvectorizer_*
        flexattention flexattention_scaled flexattention_gqa flexattention_diff_head_sizes flexattention_score_mod
        flexattention_prob_mod flexattention_fp16 flexattention_double flexattention_causal_mask
        flexattention_soft_cap flexattention_relative_positional""",
    "forms that we lack": """
        loop11 scan_sum constant_pad_negative_pads""",
    "forms on which runtimes disagree": """
        resize_downsample_scales_*_align_corners maxunpool_export_with_output_shape
        averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True""",
}
"""Patterns for the names of exactly the cases that are refused, by the reason."""


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in node_cases()}


def test_each_case_is_right_or_a_listed_refusal(cases):
    verdicts = {name: judge(case) for name, case in cases.items() if name not in NOISY}
    assert {name: reason for name, (verdict, reason) in verdicts.items() if verdict.is_fault} == {}
    patterns = [f"test_{pattern}" for group in REFUSED.values() for pattern in group.split()]
    listed = {name for name in cases if any(fnmatchcase(name, pattern) for pattern in patterns)}
    assert {name for name, (verdict, _) in verdicts.items() if verdict is Verdict.REFUSED} == listed


def test_the_noisy_cases_match_a_transform_in_float64(cases):
    case = cases["test_dft_inverse_opset19"]
    (x,), _ = case.data_sets[0]
    exact = np.fft.ifft(x[..., 0].astype(np.float64) + 1j * x[..., 1], axis=1)
    (y,) = run_reference(imported(case.model), x)
    np.testing.assert_allclose(y, np.stack([exact.real, exact.imag], axis=-1), case.rtol, case.atol)
