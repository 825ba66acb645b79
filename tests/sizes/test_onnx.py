"""ONNX models whose sizes depend on data, against ONNX Runtime, and their exports in their own runtimes."""

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.runners import open_file
from pocketgraph.converter.targets import Format
from pocketgraph.schema import ops
from tests.converter.formats.onnx.support import floats, onnx, parse, run_exported, run_onnx
from tests.sizes.support import assert_gives, assert_same
from tests.support import need


def boxes(*shape):
    corners = np.abs(floats(*shape, 2)) * 3
    return np.concatenate([corners, corners + 1 + np.abs(floats(*shape, 2, seed=1))], -1)


def case(body, inputs, *samples, **weights):
    outputs = ", ".join(name for name in ("y", "z", "v", "w") if f"{name} =" in body or f"{name}," in body)
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", **weights), samples


X, NONE, ZERO, HALF = floats(3, 4), -np.ones((3, 4), np.float32), np.float32(0), np.float32([0.5])
ROUNDED = np.round(floats(9, 2))
ROIS = np.float32([[0.5, 1, 7, 5.5], [-3, -2, 2, 30], [2, 2, 2, 2], [4, 1, 5, 2]])
KEEP = "m = Greater(x, zero) "
CASES = {
    "non-zero": case(KEEP + "y = NonZero(m)", "float[N,4] x", [X], [NONE], [X[:1]], zero=ZERO),
    "compress": case(
        "s = ReduceSum<keepdims=0>(x, one) m = Greater(s, zero) c = Compress<axis=0>(x, m) y = Softmax<axis=0>(c)",
        *("float[3,4] x", [X], [NONE]),
        zero=ZERO,
        one=[1],
    ),
    "sum of none": case(
        KEEP + "p = NonZero(m) t = Transpose(p) g = GatherND(x, t) y = ReduceSum(g) z = ReduceMax(g)",
        *("float[3,4] x", [X], [NONE]),
        zero=ZERO,
    ),
    "unique": case("y, z, v, w = Unique(x)", "float[9,2] x", [ROUNDED + 0], [np.ones_like(ROUNDED)]),
    "unique rows": case("y, z, v, w = Unique<axis=0, sorted=0>(x)", "float[9,2] x", [ROUNDED + 0]),
    "top k": case("y, z = TopK(x, k)", "float[3,4] x, int64[1] k", [X, [3]], [X, [0]]),
    "slice": case(
        "y = Slice(x, a, e, one) z = Slice(x, e, a, one, back)",
        *("float[3,4] x, int64[1] a, int64[1] e", [X, [1], [3]], [X, [-3], [100]], [X, [3], [1]], [X, [-9], [-1]]),
        one=[1],
        back=[-2],
    ),
    "range": case(
        "y = Range(a, e, s)",
        "float a, float e, float s",
        *(np.float32(x) for x in ([1, 4, 0.7], [3, 1, -1], [3, 1, 1])),
    ),
    "reshape": case("y = Reshape(x, s)", "float[3,4] x, int64[2] s", [X, [2, -1]], [X, [0, 4]]),
    "tile": case("y = Tile(x, s)", "float[3,4] x, int64[2] s", [X, [2, 1]], [X, [1, 3]]),
    "pad": case("y = Pad(x, s)", "float[3,4] x, int64[4] s", [X, [1, -1, 0, 2]]),
    "many counts joined": case(
        " ".join(f"m{i} = Greater(x, t{i}) p{i} = NonZero(m{i})" for i in range(6))
        + " y = Concat<axis=1>(p0, p1, p2, p3, p4, p5)",
        *("float[3,4] x", [X], [NONE - 9]),
        **{f"t{i}": np.float32(i / 3 - 1) for i in range(6)},
    ),
    "branches of two sizes": case(
        """y = If(c) <then_branch = a () => (int64[2,N] p) { m = Greater(x, zero) p = NonZero(m) },
                      else_branch = b () => (int64[2,1] q) { q = Identity(other) }>""",
        *("float[3,4] x, bool c", [X, True], [X, False], [NONE, True]),
        zero=ZERO,
        other=[[7], [8]],
    ),
    "suppression": case(
        "y = NonMaxSuppression(x, s, most, half, half)",
        *("float[1,30,4] x, float[1,1,30] s", [boxes(1, 30), floats(1, 1, 30)], [boxes(1, 30), floats(1, 1, 30) - 9]),
        most=[100],
        half=HALF,
    ),
    "batched suppression": case(
        "y = NonMaxSuppression<center_point_box=1>(x, s, most, half, least)",
        "float[B,20,4] x, float[B,3,20] s, float[1] least",
        [boxes(2, 20), floats(2, 3, 20), HALF],
        [boxes(1, 20), floats(1, 3, 20), HALF * 20],
        most=[4],
        half=HALF / 2,
    ),
    **{
        f"roi align {settings}": case(
            f"y = RoiAlign<output_height=2, output_width=3, {settings}>(x, r, i)",
            *("float[2,5,6,8] x", [floats(2, 5, 6, 8)]),
            r=ROIS,
            i=[1, 0, 0, 1],
        )
        for settings in ("spatial_scale=0.8", 'sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"')
    },
}


def saved(proto, tmp_path):
    onnx.save(proto, path := tmp_path / "model.onnx")
    return path


def imported(proto, tmp_path, sample, **options):
    examples = {port.name: np.asarray(x) for port, x in zip(proto.graph.input, sample, strict=True)}
    return pg.convert(saved(proto, tmp_path), examples, **options)


@pytest.mark.filterwarnings("error::pocketgraph.converter.check.findings.Damage")
@pytest.mark.parametrize("name", CASES)
def test_the_import_and_its_export_agree_with_onnx_runtime(name, tmp_path):
    proto, samples = CASES[name]
    model = imported(proto, tmp_path, samples[0])
    for sample in samples:
        assert_gives(model, sample, expected := run_onnx(proto, *sample))
        assert_same(run_exported(model._model, *sample), expected)


@pytest.mark.parametrize("name", ["non-zero", "unique", "top k", "slice", "range", "suppression"])
def test_the_tflite_export_and_its_import_agree_with_onnx_runtime(name, tmp_path):
    need("ai_edge_litert")
    proto, samples = CASES[name]
    imported(proto, tmp_path, samples[0], to="tflite").save(path := tmp_path / "model.tflite")
    runner, again = open_file(Format.TFLITE, path), pg.convert(path, tuple(map(np.asarray, samples[0])))
    for sample in samples:
        assert_same(runner.run([np.asarray(x) for x in sample]), expected := run_onnx(proto, *sample))
        assert_gives(again, sample, expected)


@pytest.mark.parametrize("format", ["c", "coreml"])
def test_a_format_of_fixed_memory_refuses_by_name(format, tmp_path):
    with pytest.raises(pg.Error, match=f'--to {format} needs sizes that are known .*"y" computes one'):
        pg.convert(saved(CASES["non-zero"][0], tmp_path), to=format)


@pytest.mark.parametrize("delegate", ["cpu", "reference"])
def test_a_size_past_its_limit_is_an_error_and_the_next_run_works(delegate, tmp_path, monkeypatch):
    proto, _ = case("y = ConstantOfShape(s)", "int64[1] s")
    run = pg.Interpreter(imported(proto, tmp_path, [[3]]), [delegate]).run
    with pytest.raises(pg.Error, match=r'"y".* over the limit of 1,?048,?576; .*POCKETGRAPH_MAX_DATA_SIZE'):
        run([1 << 50])
    with pytest.raises(pg.Error, match="a size of -2"):
        run([-2])
    assert run([5])["y"].shape == (5,)
    monkeypatch.setenv("POCKETGRAPH_MAX_DATA_SIZE", str(1 << 21))
    assert pg.Interpreter(imported(proto, tmp_path, [[3]]), [delegate]).run([1 << 21])["y"].shape == (1 << 21,)


def test_suppression_stops_where_its_result_is_cut(tmp_path):
    body = "a = NonMaxSuppression(x, s, most, half) k = Gather<axis=1>(a, two) y = Slice(k, start, end)"
    sample, weights = [boxes(1, 30), floats(1, 1, 30)], {"most": [99], "half": HALF, "two": 2, "start": [0], "end": [3]}
    for more, limit in ("", 3), (" z = Shape(k)", 30), (" z = ReduceSum(k)", 30):
        proto, _ = case(body + more, "float[1,30,4] x, float[1,1,30] s", **weights)
        model = imported(proto, tmp_path, sample)
        assert [n.op.limit for n in model._model.graph.nodes if isinstance(n.op, ops.NonMaxSuppression)] == [limit]
        assert_gives(model, sample, run_onnx(proto, *sample))


@pytest.mark.filterwarnings("error::pocketgraph.converter.check.findings.Damage", "error::RuntimeWarning")
@pytest.mark.parametrize("options", [{}, {"device": "phone"}, {"min_sqnr": 20, "effort": "best"}], ids=str)
def test_layers_on_both_sides_of_a_selection_are_quantized(options, tmp_path):
    body = """a = Conv(x, k) r = Relu(a) f = Flatten<axis=3>(r) m = Greater(score, zero) c = Compress<axis=0>(f, m)
              y = Gemm(c, weight)"""
    weights = {"k": floats(8, 4, 3, 3), "weight": floats(16, 32), "zero": ZERO}
    proto, _ = case(body, "float[1,4,6,18] x, float[32] score", **weights)
    samples = [{"x": floats(1, 4, 6, 18, seed=i), "score": floats(32, seed=i) - 9 * (i == 2)} for i in range(8)]
    model = pg.convert(saved(proto, tmp_path), quantize="int8", calibration=samples, **options)
    layers = [node for node in model._model.graph.nodes if isinstance(node.op, ops.Weighted)]
    assert [str(node.inputs[1].dtype) for node in layers] == ["int8", "int8"]
    model.save(path := tmp_path / "model.pocket")
    interpreter = pg.Interpreter(path, ["npu"] if "device" in options else None)
    for sample in samples[:3]:
        (expected,) = run_onnx(proto, *sample.values())
        np.testing.assert_allclose(interpreter.run(sample)["y"], expected, atol=0.04 * np.abs(expected).max(initial=0))
