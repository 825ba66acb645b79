"""Imports of small files, against LiteRT."""

import io
import math
import struct
import zipfile
from dataclasses import replace
from functools import partial

import flatbuffers
import numpy as np
import pytest

from pocketgraph.converter.formats.tflite.reader import from_bytes
from pocketgraph.converter.formats.tflite.runner import TfliteRunner
from pocketgraph.converter.formats.tflite.sparse import Level, densify
from pocketgraph.converter.formats.tflite.writer import export
from pocketgraph.runtime.interpreter import Interpreter
from pocketgraph.schema import dims
from pocketgraph.schema.errors import Error, Notice
from tests.converter.formats.tflite import recipes
from tests.converter.formats.tflite.files import sketched
from tests.support import run_reference

pytestmark = pytest.mark.filterwarnings("ignore:as in TFLite", "ignore:TFLite computes")


def imported(recipe):
    made = sketched(recipe)
    return run_reference(from_bytes(made.content), *made.inputs)


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_op_agrees_over_three_calls_and_so_does_its_export(name):
    made = sketched(recipes.RECIPES[name])
    model = from_bytes(made.content)
    theirs, ours, again = TfliteRunner(made.content), Interpreter(model, ["reference"]), TfliteRunner(export(model))
    for _ in range(3):
        expected = theirs.run(made.inputs)
        for outputs in ours.run(*made.inputs).values(), again.run(made.inputs):
            for a, b in zip(expected, outputs, strict=True):
                assert (a.dtype, a.shape) == (b.dtype, b.shape)
                np.testing.assert_allclose(b, a, rtol=2e-5, atol=1 if a.dtype == np.int8 else 5e-5)


def test_missing_detections_are_zeros():
    """LiteRT leaves these rows unwritten."""
    made = sketched(partial(recipes.detection, nms_score_threshold=0.98))
    *expected, (count,) = TfliteRunner(made.content).run(made.inputs)
    *actual, found = run_reference(from_bytes(made.content), *made.inputs)
    assert 0 < count == found < 9
    for a, b in zip(expected, actual, strict=True):
        np.testing.assert_allclose(b[0, : int(count)], a[0, : int(count)], atol=1e-6)
        assert not b[0, int(count) :].any()


def test_mediapipe_pooling_with_positions_and_its_inverse():
    def recipe(s):
        options = struct.pack("<6i", 1, 2, 2, 2, 2, 0)
        x = s.given(np.float32([[1, 2, 8, 3], [4, 3, 5, 6]]).reshape(1, 2, 4, 1))
        pooled, places = s("MaxPoolingWithArgmax2D", x, gives=[np.float32] * 2, custom=options)
        return pooled, places, s("MaxUnpooling2D", pooled, places, custom=options)

    assert [y.ravel().tolist() for y in imported(recipe)] == [[4, 8], [2, 0], [0, 0, 8, 0, 4, 0, 0, 0]]


def test_tensorflow_op_left_in_the_file():
    (y,) = imported(lambda s: s("FlexErf", s.given(np.float32([0.5])), custom=b""))
    assert y == pytest.approx(math.erf(0.5))


def test_block_sparse_weights():
    """Of a 2x2 grid of 1x2 blocks, the upper right and the lower left are stored."""
    levels = [Level(2), Level(0, np.array([0, 1, 2]), np.array([1, 0])), Level(2)]
    dense = densify(np.float32([1, 2, 3, 4]), (2, 4), levels, (0, 1, 2), (1,))
    assert dense.tolist() == [[0, 0, 1, 2], [3, 4, 0, 0]]


def test_one_error_lists_every_unsupported_op():
    def recipe(s):
        first, second = (s("HASHTABLE_SIZE", s.input(3), gives=[np.int64]) for _ in range(2))
        return first, second, s("Mine\x1b", s.input(3), custom=b""), *recipes.suppression(s, sigma=0.5)

    with pytest.raises(Error) as error:
        imported(recipe)
    for part in (
        'HASHTABLE_SIZE (2x, first at "t1")',
        "Mine\\x1b (1x",
        "NON_MAX_SUPPRESSION_V5 with soft suppression (1x",
    ):
        assert part in str(error.value)


def with_free_batch(recipe):
    made = sketched(recipe)
    graph = made.file.subgraphs[0]
    tensors = (replace(graph.tensors[0], signature=(-1, *graph.tensors[0].shape[1:])), *graph.tensors[1:])
    return replace(made, file=replace(made.file, subgraphs=(replace(graph, tensors=tensors),))).content


def test_a_squeeze_whose_rank_hangs_on_a_free_size_is_refused():
    content = with_free_batch(lambda s: s("SQUEEZE", s.input(1, 4, 1), squeeze_dims=()))
    with pytest.raises(Error, match=r"SQUEEZE.*batch may be 1.*--input-shape"):
        from_bytes(content)
    assert from_bytes(content, {"t0": (1, 4, 1)}).graph.outputs[0].shape == (4,)
    assert from_bytes(content, {"t0": (several := dims.symbol("n", 2), 4, 1)}).graph.outputs[0].shape == (several, 4)


@pytest.mark.parametrize(
    "recipe",
    [
        lambda s: s("UNPACK", s.input(2, 4), gives=[np.float32] * 2, axis=0, num=2),
        lambda s: s("SPLIT_V", s.input(2, 4), [1, 1], np.int32(0), gives=[np.float32] * 2, num_splits=2),
    ],
)
def test_parts_must_cover_a_free_axis(recipe):
    interpreter = Interpreter(from_bytes(with_free_batch(recipe)), ["reference"])
    assert len(interpreter.run(np.zeros((2, 4), np.float32))) == 2
    with pytest.raises(Error, match="cannot become"):
        interpreter.run(np.zeros((3, 4), np.float32))


def test_outputs_that_repeat_a_tensor_or_an_input():
    def recipe(s):
        y = s("NEG", x := s.given(np.float32([3])))
        return y, y, x

    assert [y.item() for y in imported(recipe)] == [-3, -3, 3]


def test_bilinear_resize_of_plain_bytes():
    def recipe(s):
        pixels = s.given(np.uint8([0, 200]).reshape(1, 1, 2, 1))
        return s("RESIZE_BILINEAR", pixels, [1, 4], gives=[np.uint8], half_pixel_centers=True)

    made = sketched(recipe)
    for (y,) in imported(recipe), TfliteRunner(export(from_bytes(made.content))).run(made.inputs):
        assert (y.dtype, y.ravel().tolist()) == (np.uint8, [0, 50, 150, 200])


def test_free_batch_and_asked_shapes():
    made = sketched(recipe := lambda s: s("RESHAPE", s.input(1, 2, 3), [-1, 6]))
    content = with_free_batch(recipe)
    assert run_reference(from_bytes(content), np.zeros((3, 2, 3), np.float32))[0].shape == (3, 6)
    assert from_bytes(made.content, {"t0": (4, 2, 3)}).graph.outputs[0].shape == (4, 6)
    with pytest.raises(Error, match='names "x", but the model\'s inputs are: "t0"'):
        from_bytes(content, {"x": (1, 2, 3)})


def test_kept_state_is_announced_and_can_be_reset():
    made = sketched(recipes.lstm)
    with pytest.warns(Notice, match="keep their state"):
        interpreter = Interpreter(from_bytes(made.content), ["reference"])
    first, second = (interpreter.run(*made.inputs).popitem()[1] for _ in range(2))
    interpreter.reset()
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(interpreter.run(*made.inputs).popitem()[1], first)


def test_normalization_and_labels_come_from_the_metadata():
    b = flatbuffers.Builder()

    def table(fields, byte=(7, 0)):
        b.StartObject(8)
        for slot, offset in fields.items():
            b.PrependUOffsetTRelativeSlot(slot, offset, 0)
        b.PrependUint8Slot(*byte, 0)
        return b.EndObject()

    def listed(offset):
        b.StartVector(4, 1, 4)
        b.PrependUOffsetTRelative(offset)
        return b.EndVector()

    options = table({slot: b.CreateNumpyVector(np.float32([pixel])) for slot, pixel in enumerate((127.5, 63.75))})
    image = table({4: listed(table({1: options}, byte=(0, 1)))})
    scores = table({6: listed(table({0: b.CreateString("names.txt")}, byte=(2, 2)))})
    b.Finish(table({3: listed(table({2: listed(image), 3: listed(scores)}))}))
    made = sketched(lambda s: s("MEAN", s.input(1, 4, 4, 3), [1, 2], keep_dims=False))
    content = replace(made, file=replace(made.file, metadata={"TFLITE_METADATA": bytes(b.Output())})).content
    with zipfile.ZipFile(packed := io.BytesIO(content), "a") as archive:
        archive.writestr("names.txt", "red\ngreen\nblue\n")
    model = from_bytes(packed.getvalue())
    assert (model.preprocessing.mean, model.preprocessing.std) == ((0.5,), (0.25,))
    assert model.labels == ("red", "green", "blue")
    with pytest.warns(Notice, match="metadata cannot be read"):
        assert from_bytes(content).labels == ()
