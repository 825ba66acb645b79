"""What an app sees of a package, the faults that other converters have had, and refusals."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter import passes
from pocketgraph.converter.formats import coreml
from pocketgraph.converter.formats.coreml.mil import coremltools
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
    n, x = b.input("n", (2,), DType.INT32), b.input("x", (dims.symbol("length", 1, 9),))
    with b.named("hash"):
        mixed = b(ops.Binary(ops.BinaryKind.XOR), b(ops.Binary(ops.BinaryKind.XOR), n, n), n)
    with pytest.raises(pg.Error, match=r'xor on the bits of integers \(2x, first at "hash"\), rfft .* --input-shape'):
        coreml.save(Model.of(b.graph(mixed, b(ops.Rfft(), x))), tmp_path / "model.mlpackage")
    b = Builder()
    with pytest.raises(pg.Error, match=r'"x" has shape \(2, 2, 2, 2, 2, 2\), but Core ML has five axes at most'):
        exported(b.graph(b(ops.RELU, b.input("x", (2,) * 6))), tmp_path)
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


def test_coremltools_without_its_native_libraries_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "coremltools.libmilstoragepython", None)
    coremltools.cache_clear()
    for use in lambda: exported(classifier(), tmp_path), lambda: CoremlRunner(tmp_path / "model.mlpackage"):
        with pytest.raises(pg.Error, match=r"^coremltools \S+ lacks its native libraries for Python 3"):
            use()


def ranges_of(folder):
    arrays = (feature.type.multiArrayType for feature in spec_of(folder).description.input)
    return [[(span.lowerBound, span.upperBound) for span in array.shapeRange.sizeRanges] for array in arrays]


def test_ranges_hold_the_examples_keep_given_bounds_and_are_enforced(tmp_path):
    b, long = Builder(), dims.symbol("long", 0, 600_000)
    sound, ids = b.input("sound", (dims.symbol("batch"), dims.symbol("n"))), b.input("ids", (long,), DType.INT64)
    model = Model.of(b.graph(b(ops.RELU, sound), b(ops.RELU, ids)))
    with pytest.warns(Notice, match='takes "batch" up to 4096, "n" up to 32000; give other bounds with --input-shape'):
        model = coreml.with_bounded_sizes(model, [{"sound": (1, 16000), "ids": (3,)}, {"sound": (1, 50)}])
    runner = exported(model, tmp_path)
    told = [[dims.bounds(size) for size in x.shape] for x in model.graph.inputs]
    assert ranges_of(tmp_path) == told == [[(1, 4096), (1, 32000)], [(1, 600_000)]]
    assert runner.run([normal(1, 32000), np.array([2**31 - 1])])[1] == 2**31 - 1
    with pytest.raises(pg.Error, match=r"has shape \(1, 32001\), but the package takes \(1..4096, 1..32000\)"):
        runner.run([normal(1, 32001), np.array([1])])
    with pytest.raises(pg.Error, match='input "ids" has integers beyond 32 bits'):
        runner.run([normal(1, 2), np.array([2**31])])


def test_the_emulator_narrows_as_the_program_says(tmp_path):
    """coremltools' own default for float16 gathers integers as int16, and halves a norm with its squares."""
    from coremltools.converters.mil import Builder as mb
    from coremltools.converters.mil.mil import types

    @mb.program([mb.TensorSpec((2,), types.int32), mb.TensorSpec((1, 2))], opset_version=ct.target.iOS17)
    def program(ids, x):
        return mb.gather(x=ids, indices=[1]), mb.layer_norm(x=x, axes=[1])

    path = tmp_path / "other.mlpackage"
    ct.convert(program, minimum_deployment_target=ct.target.iOS17, skip_model_load=True).save(str(path))
    if sys.platform != "darwin":
        token, normalized = CoremlRunner(path).run([np.array([0, 40000]), np.float32([[-300, 300]])])
        assert (token.tolist(), normalized.tolist()) == ([40000 - 65536], [[0, 0]])


def test_a_size_in_steps_is_left_to_the_app(tmp_path):
    b, steps = Builder(), dims.symbol("steps", 1, 9)
    graph = b.graph(b(ops.Broadcast((steps, 4 * steps + 1)), b.input("x", (4 * steps + 1,))))
    with pytest.warns(Notice, match=r'the app must keep "x" to \(4\*steps \+ 1,\)'):
        runner = exported(graph, tmp_path)
    assert runner.run([normal(13)])[0].shape == (3, 13)
    assert ranges_of(tmp_path) == [[(5, 37)]]
