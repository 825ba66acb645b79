"""The whole conformance suite. The NPU passes every case on quantized activations but those named here."""

import pytest

from pocketgraph.delegates.npu import NpuDelegate
from pocketgraph.runtime.conformance import Verdict, check
from pocketgraph.runtime.delegate import Options
from pocketgraph.schema.types import Rounding

QUANTIZED = "int8", "uint8", "int16x8"
DECLINED = {
    "one image at a time": [
        "conv 3x3 of three channels",
        *("conv grouped", "conv depthwise", "conv depthwise twice", "max_pool of negatives", "average_pool"),
        *("chain with two branches", "chain down a column", "chain with a gate"),
        *("resize nearest half_pixel", "resize nearest asymmetric", "resize nearest align_corners"),
        *("resize linear half_pixel", "resize linear asymmetric", "resize linear align_corners"),
    ],
    "the NPU has no": [
        *("conv_transpose", "conv_transpose depthwise", "argmax", "cumsum", "log_softmax", "dequantize"),
        *("gather_nd", "gather_nd by an input"),
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "where"),
        *("prod over (1, 2)", "prod over (3,)", "prod over (2, 0)"),
    ],
    "three dimensions": [
        *("add", "sub", "mul", "transpose heads", "broadcast", "pad constant"),
        *("sum over (2, 0)", "mean over (2, 0)", "max over (2, 0)", "min over (2, 0)"),
    ],
    "only as a table": ["div", "floor_div", "trunc_div", "mod", "fmod", "pow", "maximum", "minimum", "atan2", "prelu"],
    "cannot change the scale": ["max over (1, 2)", "max over (3,)", "min over (1, 2)", "min over (3,)"],
    "only around an image": ["pad reflect", "pad symmetric", "pad edge", "pad wrap"],
    "not cubic": ["resize cubic half_pixel", "resize cubic asymmetric", "resize cubic align_corners"],
    "takes quantized 8- and 16-bit tensors": ["quantize", "reinterpret"],
    "over this NPU's limit": ["conv with stride 4"],
    "all of the batch or none": ["matmul broadcast"],
}


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize("storage", QUANTIZED)
def test_quantized_cases(storage, rounding):
    results = check(NpuDelegate(Options(rounding=rounding)), [f"{storage}/*"])
    others = {result.case: result for result in results if result.verdict is not Verdict.PASSED}
    reasons = {f"{storage}/{name}": reason for reason, names in DECLINED.items() for name in names}
    assert others.keys() == reasons.keys()
    for name, result in others.items():
        assert (result.verdict, reasons[name] in result.detail) == (Verdict.DECLINED, True), result


def test_it_declines_floats_and_plain_integers():
    results = check(NpuDelegate(), ["float*", "dynamic/*", "int4/*", "int32/*", "int64/*", "bool/*"])
    assert {result.verdict for result in results} == {Verdict.DECLINED}
