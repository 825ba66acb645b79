"""What an app sees of a package, the faults that other converters have had, and refusals."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter import passes
from pocketgraph.converter.formats import coreml
from pocketgraph.converter.formats.coreml.runner import CoremlRunner
from pocketgraph.schema import dims, ops
from pocketgraph.schema.builder import Builder
from pocketgraph.schema.errors import Notice
from pocketgraph.schema.graph import constant
from pocketgraph.schema.model import Entry, Model, Preprocessing
from pocketgraph.schema.types import DType
from tests.converter.formats.coreml.support import ct, exported, normal, op_types, spec_of
from tests.support import run_reference, sqnr


def classifier(batch=1):
    b = Builder()
    x = b(ops.TO_NHWC, b.input("image", (batch, 3, 8, 8)))
    for i, depth in enumerate((3, 4, 4)):
        y = b(ops.Conv(padding=(1, 1, 1, 1), clamp=(0, np.inf)), x, b.constant(normal(4, 3, 3, depth, seed=i) / 4))
        x = b(ops.ADD, x, y) if i else y
    return Model.of(b.graph(b(ops.Linear(), b(ops.Reduce(ops.ReduceKind.MEAN, (1, 2)), x), b.constant(normal(3, 4)))))


def test_a_classifier_takes_an_image_and_names_its_class(tmp_path):
    steps = Preprocessing((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
    model = replace(classifier(dims.symbol("batch")), preprocessing=steps, labels=("crane", "cat", "crane"))
    runner, x = exported(passes.channels_last(model), tmp_path), normal(1, 3, 8, 8)
    assert ("emulated" in runner.runtime) == (sys.platform != "darwin")
    assert sqnr(run_reference(model, x)[0], runner.run([x.transpose(0, 2, 3, 1)])[0]) > 110
    spec = spec_of(tmp_path)
    assert (spec.description.input[0].type.imageType.width, spec.description.predictedFeatureName) == (8, "classLabel")
    assert [output.name for output in spec.description.output] == ["classLabel", "classLabel_probs", "output"]
    assert "crane (2)" in str(spec.mlProgram)
    assert "transpose" not in op_types(tmp_path)


def test_int8_keeps_its_weights_and_activations_quantized_with_no_transpose_between_layers(tmp_path):
    samples = normal(8, 3, 8, 8)
    converted = pg.convert(classifier(), to="coreml", quantize="int8", calibration=samples)
    converted.save(tmp_path / "model.mlpackage")
    types = op_types(tmp_path)
    assert types.count("constexpr_affine_dequantize") == 4
    assert types.count("quantize") >= 6
    assert "transpose" not in types
    (found,) = CoremlRunner(tmp_path / "model.mlpackage").run([samples[:1]])
    assert sqnr(run_reference(classifier(), samples[:1])[0], found) > 30


def test_float16_overflows_neither_a_sum_nor_a_mask(tmp_path):
    b = Builder()
    x, hidden = b.input("x", (1, 112, 112, 1)), b.input("hidden", (3,))
    tens = b(ops.Conv(), x, b.constant(np.full((1, 1, 1, 1), 10, np.float16)))
    scores = b(ops.MUL, hidden, b.constant(np.float32(-3.4e38)))
    sums = (b(ops.Reduce(kind, (0, 1, 2, 3)), tens) for kind in (ops.ReduceKind.MEAN, ops.ReduceKind.SUM))
    runner = exported(b.graph(*sums, b(ops.Softmax(0), scores), tens), tmp_path)
    mean, total, weights, _ = runner.run([np.ones((1, 112, 112, 1), np.float32), np.float32([0, 0, 1])])
    assert (mean, total, weights.tolist()) == (10, 125440, [0.5, 0.5, 0])
    assert runner.run([np.full((1, 112, 112, 1), 1.0001, np.float32), np.zeros(3)])[3].max() == 10  # It is halved.


def test_spatial_traps(tmp_path):
    b = Builder()

    def image(rows):
        return np.float32(rows)[None, :, :, None]

    inputs = [
        image(np.arange(1, 17).reshape(4, 4)),
        image(-np.ones((5, 5))),
        image([[0, 1]]),
        image([[1, 2, 3]]),
        image(np.ones((1, 40))),
    ]
    ramp, negative, step, short, long = (b.input(f"x{i}", x.shape) for i, x in enumerate(inputs))
    graph = b.graph(
        b(ops.AveragePool((3, 3), (2, 2), (1, 2, 1, 2), (1, 1, 1, 1)), ramp),
        b(ops.MaxPool((3, 3), (3, 3), (1, 0, 1, 0)), negative),
        *(b(ops.Resize((1, 4), ops.Interpolation.LINEAR, coordinates), step) for coordinates in ops.Coordinates),
        b(ops.ConvTranspose((1, 2), (0, 0, 1, 1)), short, b.constant(np.ones((1, 1, 3, 1), np.float32))),
        b(ops.Conv(padding=(0, 0, *ops.same_padding(40, 8))), long, b.constant(np.ones((1, 1, 8, 1), np.float32))),
    )
    last_rows = [
        *([4.5, 7.5, 4], [-1, -1], [0, 1 / 4, 3 / 4, 1], [0, 1 / 2, 1, 1], [0, 1 / 3, 2 / 3, 1], [1, 3, 2, 5, 3]),
        [5, 6, 7, *[8] * 33, 7, 6, 5, 4],
    ]
    for found, right in zip(exported(graph, tmp_path).run(inputs), last_rows, strict=True):
        np.testing.assert_allclose(found[0, -1, :, 0], right, rtol=1e-6)


def test_outputs_keep_their_order_names_and_types(tmp_path):
    b = Builder()
    n, flag = b.input("input:0", (), DType.INT64), b.input("bool", (2,), DType.BOOL)
    sums = [b(ops.ADD, n, b.constant(i)) for i in range(12, 0, -1)]
    outputs = *sums, sums[0], n, flag, b(ops.Binary(ops.BinaryKind.FLOOR_DIV), n, b.constant(2))
    names = (*(f"{i}/sum" for i in range(12)), "again", "input:0", "a b", "a_b")
    runner = exported(Model.of(b.graph(*outputs), names), tmp_path)
    found = runner.run([np.array(-7), np.array([True, False])])
    assert [port.name for port in (*runner.inputs, *runner.outputs)] == ["input:0", "bool", *names]
    assert [x.tolist() for x in found] == [*range(5, -7, -1), 5, -7, [True, False], -4]
    assert {x.dtype for x in found} == {np.dtype(np.int64), np.dtype(bool)}


def test_state_is_passed_from_call_to_call(tmp_path):
    b = Builder()
    total = b(ops.ADD, b.input("x", (2,)), b.input("total", (2,)))
    entry = Entry("main", b.graph(total, total), ("x",), ("y",), ("total",), ("total",))
    runner = exported(Model((entry,), {"total": constant(np.float32([1, 2]))}), tmp_path)
    assert [runner.run([np.float32([1, 1])])[0].tolist() for _ in range(2)] == [[2, 3], [3, 4]]
    assert [output.name for output in spec_of(tmp_path).description.output] == ["y", "total_next"]


def test_one_error_lists_what_core_ml_cannot_say_and_nothing_is_written(tmp_path, capsys):
    b = Builder()
    n, x = b.input("n", (2,), DType.INT32), b.input("x", (dims.symbol("length"),))
    with b.named("hash"):
        mixed = b(ops.Binary(ops.BinaryKind.XOR), b(ops.Binary(ops.BinaryKind.XOR), n, n), n)
    with pytest.raises(pg.Error, match=r'xor on the bits of integers \(2x, first at "hash"\), rfft of a free length'):
        coreml.save(Model.of(b.graph(mixed, b(ops.Rfft(), x))), tmp_path / "model.mlpackage")
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr() == ("", "")


def test_a_package_from_elsewhere_runs_and_a_broken_one_is_refused(tmp_path):
    from coremltools.converters.mil import Builder as mb

    @mb.program([mb.TensorSpec((1, 2, 5))], opset_version=ct.target.iOS16)
    def program(x):
        return mb.max_pool(x=x, kernel_sizes=[2], strides=[2], pad_type="same")

    path = tmp_path / "other.mlpackage"
    ct.convert(program, minimum_deployment_target=ct.target.iOS16, skip_model_load=True).save(str(path))
    assert CoremlRunner(path).run([-np.arange(10.0).reshape(1, 2, 5)])[0].tolist() == [[[0, -2, -4], [-5, -7, -9]]]
    (path / "Manifest.json").write_text("{")
    with pytest.raises(pg.Error, match="coremltools cannot read it"):
        CoremlRunner(path)


def test_a_size_in_steps_is_left_to_the_app(tmp_path):
    b, steps = Builder(), dims.symbol("steps", 1, 9)
    graph = b.graph(b(ops.Broadcast((steps, 4 * steps + 1)), b.input("x", (4 * steps + 1,))))
    with pytest.warns(Notice, match=r'the app must keep "x" to \(4\*steps \+ 1,\)'):
        runner = exported(graph, tmp_path)
    assert runner.run([normal(13)])[0].shape == (3, 13)
    (span,) = spec_of(tmp_path).description.input[0].type.multiArrayType.shapeRange.sizeRanges
    assert (span.lowerBound, span.upperBound) == (5, 37)
